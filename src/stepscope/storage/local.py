"""A folder on this machine as a store."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepscope.errors import NotFoundError, StorageError
from stepscope.storage.store import Entry


class LocalStore:
    def __init__(self, root: Path) -> None:
        self.uri = str(root)
        self.root = root.absolute()  # the process may change its working folder later

    def scan(self) -> dict[str, Entry]:
        try:
            return dict(_walk(str(self.root), "", frozenset()))
        except FileNotFoundError:
            raise NotFoundError(f"Cannot open {self.uri}: there is no such folder.") from None
        except NotADirectoryError:
            raise StorageError(
                f"Cannot open {self.uri}: it is a file. Name the folder that holds the run."
            ) from None
        except OSError as error:
            raise StorageError(f"Cannot open {self.uri}: {reason(error)}.") from None

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        try:
            with (self.root / path).open("rb") as file:
                file.seek(start)
                return file.read(-1 if end is None else end - start)
        except OSError as error:
            raise StorageError(f"Cannot read {self.uri}/{path}: {reason(error)}.") from None


def reason(error: OSError) -> str:
    """The system's words for an error, fit for the middle of a sentence."""
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]


def _walk(folder: str, prefix: str, parents: frozenset[str]) -> Iterator[tuple[str, Entry]]:
    real = os.path.realpath(folder)
    if real in parents:  # a link that leads back up the tree
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            # Anything below the root may vanish, dangle or be private, and costs only itself.
            with suppress(OSError):
                if entry.is_dir():
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", parents | {real})
                elif entry.is_file():
                    stat = entry.stat()
                    stamp = f"{stat.st_ino}-{stat.st_mtime_ns}"
                    yield prefix + entry.name, Entry(stat.st_size, stamp)

"""The local folder that one writer fills."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stepscope.storage.local import replace_file
from stepscope.storage.segments import Stream

MAX_UNWRITTEN = 32 << 20
"""Bytes kept for a disk that is refusing them."""

MAX_MESSAGE = 4096

_SLACK = 4096


class Outbox:
    """For a local run this is the run's own folder. ``MirroredOutbox`` ships it elsewhere."""

    heartbeat_interval = 5.0
    """How often readers may expect to see a status file change, in seconds."""

    def __init__(self, uri: str, root: Path) -> None:
        self.uri, self.root = uri, root
        self.streams: list[Stream] = []
        self._status_files: set[Path] = set()

    def stream(self, name: Callable[[int], str], header: Callable[[], bytes] = bytes) -> Stream:
        self.streams.append(Stream(self.root, name, header))
        return self.streams[-1]

    @property
    def unwritten(self) -> int:
        return sum(len(stream.unwritten) for stream in self.streams)

    def write(self) -> None:
        """Write every stream that can be written, and then raise for any that could not."""
        failures = []
        for stream in self.streams:
            try:
                stream.write()
            except OSError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def put(self, path: str, *chunks: bytes | memoryview) -> None:
        """Create or replace a whole file, in one move."""
        replace_file(self.root / path, chunks)

    def put_status(self, path: str, data: bytes, *, routine: bool) -> None:
        """``put`` for JSON that must be written even on a full disk, for which it is padded.

        A ``routine`` change is only a sign of life, which need not travel at once.
        """
        self._status_files.add(target := self.root / path)
        try:
            replace_file(target, [data + b" " * _SLACK])
        except OSError:
            room = target.stat().st_size if target.exists() else 0
            if len(data) > room:
                raise
            with target.open("r+b") as file:
                file.write(data.ljust(room))

    def listen(self, path: str) -> Callable[[], bytes | None]:
        """A way to see a small file that someone else may put in the run. It never waits long."""

        def look() -> bytes | None:
            with suppress(OSError), (self.root / path).open("rb") as file:
                return file.read(MAX_MESSAGE)
            return None

        return look

    def start(self) -> None:
        """Write the first files. Raises if they cannot reach their place."""
        try:
            self.write()
        except OSError:
            # Left behind, they would count as an attempt, and hide the steps of the one before.
            self.seal()
            segments = (self.root / each.path for s in self.streams for each in s.segments)
            for file in *self._status_files, *segments:
                with suppress(OSError):
                    file.unlink()
            raise

    def flush(self) -> None:
        for stream in self.streams:
            stream.sync()

    def close(self) -> None:
        """Nothing more will be written. Wait, for a bounded time, until it is where it belongs."""

    def seal(self) -> None:
        for stream in self.streams:
            stream.seal(for_good=True)

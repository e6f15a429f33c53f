"""Which code a process runs: its command, its script, and the repository that holds them."""

import json
import multiprocessing
import os
import site
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from stepscope.formats.plain import text
from stepscope.record.exit_status import is_interactive
from stepscope.record.provenance.git import UNANSWERED, Repository, version_of
from stepscope.secrets import mask, mask_config, remember

_MOST_ARGUMENTS, _LONGEST_ARGUMENT = 1000, 4096


def command() -> list[str]:
    """As it was typed, even if the script has changed ``sys.argv``. Secrets are masked."""
    words = sys.orig_argv or sys.argv
    if multiprocessing.parent_process() and "--multiprocessing-fork" in words:
        words = [words[0], *sys.argv]  # a spawned rank is given those of its parent
    words = [text(each) for each in words]
    remember(words)
    masked = [each[:_LONGEST_ARGUMENT] for each in mask_config(words[:_MOST_ARGUMENTS])]
    return masked + [f"... and {len(words) - len(masked):,} more"] * (len(words) > len(masked))


class Code:
    """Where this process's code is, as of the call of ``start``."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        with suppress(OSError):  # it may have been deleted
            self.folder = Path.cwd()
        self.script = _script()
        self._sent = self._job_folder()
        self.repository = None if self._sent else self._find_repository()
        if self.repository and self.script:
            self.repository.runs_tests = self.script.is_relative_to(self.repository.root / "tests")

    def describe(self) -> dict[str, str | None]:
        digest = None
        if self.script and self.script.suffix != ".ipynb":  # whose outputs change as it runs
            with suppress(OSError):
                digest = sha256(self.script.read_bytes()).hexdigest()
        paths = {"executable": sys.executable, "folder": self.folder, "script": self.script}
        named = {name: mask(text(path)) if path else None for name, path in paths.items()}
        return named | {"script_sha256": digest}

    def head(self) -> dict[str, Any] | None:
        """What is known of the repository at once. A job that was sent is told by its submitter."""
        if self._sent:
            with suppress(OSError, ValueError):
                told = json.loads((self._sent / "job.json").read_bytes()).get("git")
                return dict(told) if told else None
        unknown: dict[str, Any] = {"diff": None, "left_out": {}, "problem": UNANSWERED}
        return self.repository.head() | unknown if self.repository else None

    def _job_folder(self) -> Path | None:
        home = os.environ.get("STEPSCOPE_JOB")
        is_inside = home and self.folder and self.folder.is_relative_to(Path(home).resolve())
        return Path(home) if home and is_inside else None

    def _find_repository(self) -> Repository | None:
        """The script's. That of the working folder counts if the job can import from it."""
        is_own = self.script is not None and not _is_installed(self.script)
        if self.script and is_own and (found := Repository.around(self.script.parent)):
            return found
        if (here := self.folder and Repository.around(self.folder)) and is_own:
            paths = (Path(each).absolute() for each in sys.path if isinstance(each, str))
            imported = (each for each in paths if not _is_installed(each))
            return here if any(each.is_relative_to(here.root) for each in imported) else None
        return here or None


@dataclass
class _Seen:
    """A repository's changes, and the dates of its files just before they were taken."""

    changes: dict[str, Any]
    files: list[str] | None = None
    versions: object = None


_seen: dict[Path, _Seen] = {}


def prepare(repository: Repository) -> None:
    """While ``start`` still has the job's thread, if git is sure to be needed."""
    if repository.root not in _seen:
        with suppress(OSError):  # it is tried again, and then reported
            repository.prepare()


def changes_of(repository: Repository) -> dict[str, Any]:
    """A process that starts many runs, as a sweep does, asks git again only after an edit."""

    def versions(files: list[str] | None) -> object:
        return files and (repository.head(), [*map(version_of, files)])

    last = _seen.get(repository.root)
    if last and last.files and last.versions == versions(last.files):
        repository.close()
        return last.changes
    files = repository.source_files() if last else None
    before, changes = versions(files), repository.changes()
    if not changes["problem"]:
        _seen[repository.root] = _Seen(changes, files, before)
    return changes


def _script() -> Path | None:
    """The file that Python was started with, or the notebook of a kernel."""
    main = vars(sys.modules.get("__main__") or sys)
    names = [main.get("__file__"), main.get("__vsc_ipynb_file__")]
    if is_interactive():
        names += map(os.environ.get, ("JPY_SESSION_NAME", "STEPSCOPE_ENTRY"))
    with suppress(OSError):
        paths = (Path(name) for name in names if isinstance(name, str))
        return next((path.resolve() for path in paths if path.is_file()), None)
    return None


def _is_installed(path: Path) -> bool:
    """As ``pytest`` and ``llamafactory-cli`` are. Python itself may be in a repository: pyenv's."""
    folders = [*map(sysconfig.get_path, ("stdlib", "scripts")), f"{site.getuserbase()}/bin"]
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or any(
        path.is_relative_to(os.path.realpath(each)) for each in folders
    )

"""Finding the runs below a logdir, and keeping up with them."""

import time
from collections import defaultdict

from stepscope.errors import NotFoundError, StepscopeError
from stepscope.formats import layout
from stepscope.formats.layout import RunFile
from stepscope.read.contents import RunContents
from stepscope.read.status import LOST_AFTER
from stepscope.storage.store import Entry, Store


class Logdir:
    def __init__(self, store: Store, *, only_root: bool = False) -> None:
        self.uri = store.uri
        self.runs: dict[str, RunContents] = {}
        self.unreadable: dict[str, StepscopeError] = {}
        self.names: list[str] = []
        """Every run that the last listing showed, whether or not it was opened."""
        self._store, self._only_root = store, only_root

    def refresh(self) -> None:
        before = {name: run.status for name, run in self.runs.items()}
        self._list()
        # A run that ended between the listing and the reading of its manifest has more to list.
        if any(_just_ended(run) and run.status != before.get(n) for n, run in self.runs.items()):
            self._list()

    def require_runs(self) -> list[RunContents]:
        """Every run, or an error if there is none or one cannot be opened."""
        for error in self.unreadable.values():
            raise error
        if not self.runs:
            raise NotFoundError(f"Cannot open {self.uri}: there are no runs in it.")
        return list(self.runs.values())

    def _list(self) -> None:
        found: dict[str, dict[str, tuple[RunFile, Entry]]] = defaultdict(dict)
        for path, entry in self._store.scan().items():
            if file := layout.identify(path):
                found[file.run][path] = (file, entry)
        self.names = sorted(found)
        known, self.runs, self.unreadable = self.runs, {}, {}
        for name in self.names:
            if name == "." or not self._only_root:
                run = known.get(name) or RunContents(self._store, name)
                try:
                    run.update(found[name])
                    self.runs[name] = run
                except StepscopeError as error:
                    self.unreadable[name] = error


def _just_ended(run: RunContents) -> bool:
    ended = run.status in ("finished", "failed", "lost")
    return ended and run.latest is not None and time.time() - run.latest.heartbeat < LOST_AFTER

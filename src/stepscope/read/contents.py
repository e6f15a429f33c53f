"""Everything that one run holds, with restarts resolved."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from stepscope.formats.layout import RunFile
from stepscope.formats.manifest import Manifest
from stepscope.formats.tfevents import ScalarDecoder
from stepscope.formats.updates import UpdateBlock
from stepscope.read import history as histories
from stepscope.read.history import History
from stepscope.read.series import Series
from stepscope.read.source import Source
from stepscope.read.status import Status, status_of
from stepscope.records import Finding, Gap, NonFinite, TensorStats
from stepscope.storage.store import Entry, Store

Row = TypeVar("Row", TensorStats, NonFinite, Finding)
Listing = Mapping[str, tuple[RunFile, Entry]]


class RunContents:
    """A run as of the last listing. It is not safe to share between threads without a lock."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self.uri = store.uri if name == "." else f"{store.uri.rstrip('/')}/{name}"
        self.status: Status = "unknown"
        self.sources: list[Source] = []
        """Other tools' files by name, then our writers by attempt."""
        self.revision = 0
        """Goes up whenever there is something new to read."""
        self._store = store
        self._sizes: dict[str, int] = {}
        self._sources: dict[str, Source] = {}
        self._decoder = ScalarDecoder()

    def update(self, files: Listing) -> None:
        sizes = {path: e.size for path, (file, e) in files.items() if file.kind != "manifest"}
        if any(sizes.get(path, -1) < size for path, size in self._sizes.items()):
            self._sources, self._decoder = {}, ScalarDecoder()  # files were deleted or replaced
        for path, (file, entry) in sorted(files.items()):
            key = file.writer or path
            if key not in self._sources:
                self._sources[key] = Source(self._store, file.writer, self._decoder)
            self._sources[key].add_file(path, file, entry, self.uri)
        order = sorted(self._sources.items(), key=lambda each: (_attempt(each[1]), each[0]))
        self.sources = [source for _, source in order]
        status = status_of(self.sources[-1].manifest)
        self.revision += (sizes, status) != (self._sizes, self.status)
        self._sizes, self.status = sizes, status

    @property
    def manifests(self) -> list[Manifest]:
        return [source.manifest for source in self.sources if source.manifest]

    @property
    def latest(self) -> Manifest | None:
        return self.sources[-1].manifest

    @property
    def config(self) -> dict[str, Any]:
        """That of the latest attempt which gave one."""
        return next((each.config for each in reversed(self.manifests) if each.config), {})

    @property
    def last_step(self) -> int | None:
        """The last step that is not superseded. Another tool's run has no record of it."""
        steps = [
            int(min(source.manifest.last_step, self.cutoff(source) - 1))
            for source in self.sources
            if source.manifest and source.manifest.last_step is not None
        ]
        return max((step for step in steps if step >= 0), default=None)

    def cutoff(self, source: Source, history: History = "latest") -> float:
        return histories.cutoff(source, self.sources, history)

    def tags(self) -> list[str]:
        return list(dict.fromkeys(tag for source in self.sources for tag in source.scalars()))

    def series(self, tag: str, history: History = "latest") -> Series:
        return histories.series(tag, self.sources, history)

    def updates(self, history: History = "latest") -> Iterator[list[UpdateBlock]]:
        """Runs of blocks, each in the order it was written."""
        for source in self.sources:
            limit = self.cutoff(source, history)
            for blocks in source.updates():
                kept = (block.select(block.steps < limit) for block in blocks)
                yield [block for block in kept if len(block.steps)]

    def rows(self, kind: type[Row], history: History = "latest") -> Iterator[Row]:
        for source in self.sources:
            limit = self.cutoff(source, history)
            # A finding with no step is about its attempt as a whole.
            first = source.manifest.first_step if source.manifest else 0
            for row in source.rows():
                if isinstance(row, kind) and (first if row.step is None else row.step) < limit:
                    yield row

    def gaps(self) -> list[Gap]:
        return [
            gap
            for source in self.sources
            for gap in (source.manifest.gaps if source.manifest else ())
            if gap.step < self.cutoff(source)
        ]

    def damage(self) -> list[str]:
        return [note for source in self.sources for note in source.damage()]


def _attempt(source: Source) -> float:
    return -math.inf if source.attempt is None else source.attempt

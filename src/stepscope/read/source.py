"""What one writer has stored in a run."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

from stepscope.errors import FormatError, NewerFormatError
from stepscope.formats import framing, layout, manifest, tables, tensors
from stepscope.formats.framing import Span
from stepscope.formats.layout import RunFile
from stepscope.formats.manifest import Manifest
from stepscope.formats.phases import PhaseBlock
from stepscope.formats.scanning import Events, EventScanner
from stepscope.formats.system import SystemBlock
from stepscope.formats.updates import UpdateBlock
from stepscope.read.media import StoredMedia
from stepscope.read.series import Series
from stepscope.read.tail import Tail
from stepscope.records import Capture, Finding, Metric, ModeStep, Parameter, Record
from stepscope.storage.store import Entry, Store

Part = TypeVar("Part", Series, UpdateBlock, PhaseBlock, SystemBlock)

_LARGE_PART = 1 << 18


class Source:
    """One of our writers, or one event file of another tool. Its run decides when it is read."""

    def __init__(self, store: Store, writer: str | None, *, is_trial: bool) -> None:
        self.attempt = layout.attempt_of(writer)
        self.rank = layout.rank_of(writer)
        self.prefix = layout.rank_prefix(self.rank)
        """What its tags are made to begin with, to keep them apart from other ranks'."""
        self.is_trial = is_trial
        """It holds only the results that ``add_hparams`` put in a folder of their own."""
        self.manifest: Manifest | None = None
        self.tails: dict[str, dict[str, Tail]] = {"events": {}, "tables": {}}

        self.scalars: dict[str, list[Series]] = defaultdict(list)
        self.media: dict[str, list[StoredMedia]] = defaultdict(list)
        self.hparams: dict[str, Any] = {}
        self.restart_step: int | None = None
        self.first_time, self.last_time = math.inf, -math.inf

        self.updates: dict[tuple[Parameter, ...], list[UpdateBlock]] = defaultdict(list)
        self.phases: list[PhaseBlock] = []
        self.system: dict[tuple[Metric, ...], list[SystemBlock]] = defaultdict(list)
        self.rows: list[Record | ModeStep | Finding] = []
        self.captures: dict[str, list[Capture]] = defaultdict(list)
        self.tensor_files: dict[str, str] = {}
        """The path of each one that was listed, by its name."""

        self._store = store
        self._manifest_entry: Entry | None = None
        self._manifest_damage: list[str] = []

    @property
    def host(self) -> str:
        return str(self.manifest.process.get("host", "")) if self.manifest else ""

    def add_file(self, path: str, file: RunFile, entry: Entry, where: str) -> None:
        if file.kind == "tensors":
            self.tensor_files[path.rpartition("/")[2]] = path
        elif file.kind != "manifest":
            self.tails[file.kind].setdefault(path, Tail(self._store, path, entry)).listed = entry
        elif entry != self._manifest_entry:
            try:
                self.manifest = manifest.decode(self._store.read(path), where)
                self._manifest_damage = []
            except NewerFormatError:
                raise
            except FormatError as error:
                self._manifest_damage = [f"{path} could not be read: {error}"]
            self._manifest_entry = entry

    def counts_apart(self, tag: str) -> bool:
        """Whether a tag's steps are something other than the run's, such as epochs."""
        return bool(self.manifest and tag.removeprefix(self.prefix) in self.manifest.own_counters)

    def catch_up(self, kind: str) -> None:
        """Read what is new in files that are not streams, as some of another tool's are not."""

    def read_events(self, tail: Tail, scanner: EventScanner) -> None:
        def take(data: bytes, start: int, offset: int) -> tuple[int, list[Span]]:
            events = scanner.scan(data, start)
            self.add_events(events, tail.path, offset)
            return events.consumed, events.damage

        tail.read(take)

    def read_tables(self, tail: Tail) -> None:
        tail.read(self._take_tables)

    def read_tensor(self, row: Capture, path: str) -> NDArray[Any]:
        start = row.offset or 0
        data = self._store.read(path, start, start + tensors.size_of(row.dtype, row.shape))
        return tensors.decode(data, row.dtype, row.shape, row.checksum or 0)

    def damage(self) -> list[str]:
        """What was unreadable in the streams that have been read so far."""
        notes = list(self._manifest_damage)
        for tail in (*self.tails["events"].values(), *self.tails["tables"].values()):
            if spans := tail.damage:
                size = sum(span.end - span.start for span in spans)
                more = f" and in {len(spans) - 1} more places" if len(spans) > 1 else ""
                notes.append(
                    f"{tail.path} has {size} damaged bytes, at byte {spans[0].start}{more}"
                )
        return notes

    def add_events(self, events: Events, path: str, offset: int) -> None:
        """Take in what was scanned of a file, in bytes that begin at ``offset``."""
        for tag, points in events.scalars.items():
            series = Series(points.steps, points.wall_times, points.values)
            _append(self.scalars[self.prefix + tag], series, lambda part: len(part.steps))
        for name, kind, step, wall_time, payload, position in events.media:
            tag = self.prefix + name
            record = framing.record_around(payload).shifted(offset)
            stored = StoredMedia(tag, kind, step, wall_time, self._store, path, record, position)
            self.media[tag].append(stored)
        self.hparams |= events.hparams
        if self.restart_step is None:
            self.restart_step = events.restart_step
        if self.first_time == math.inf:
            self.first_time = events.first_time
        self.last_time = max(self.last_time, events.last_time)

    def _take_tables(self, data: bytes, start: int, offset: int) -> tuple[int, list[Span]]:
        payloads, damage, consumed = framing.scan(data, start)
        for payload in payloads:
            try:
                rows = tables.decode(data[payload.start : payload.end])
            except FormatError:
                damage.append(framing.record_around(payload))
                continue
            for row in rows:
                if isinstance(row, UpdateBlock):
                    _append(self.updates[row.parameters], row, lambda part: part.flags.size)
                elif isinstance(row, PhaseBlock):
                    _append(self.phases, row, lambda part: part.codes.size)
                elif isinstance(row, SystemBlock):
                    _append(self.system[row.metrics], row, lambda part: part.values.size)
                elif isinstance(row, Capture):
                    self.captures[row.name].append(row)
                else:
                    self.rows.append(row)
        return consumed, damage


def _append(parts: list[Part], part: Part, size: Callable[[Part], int]) -> None:
    """A long run has a part for every second. Merge like sizes, so that few are left."""
    while parts and size(parts[-1]) <= min(2 * size(part), _LARGE_PART):
        part = part.join([parts.pop(), part])
    parts.append(part)

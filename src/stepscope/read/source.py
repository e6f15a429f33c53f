"""What one writer has stored in a run."""

from collections import defaultdict
from collections.abc import Callable

from stepscope.errors import FormatError, NewerFormatError
from stepscope.formats import layout, manifest, tables
from stepscope.formats.layout import RunFile
from stepscope.formats.manifest import Manifest
from stepscope.formats.tfevents import ScalarDecoder
from stepscope.formats.updates import UpdateBlock
from stepscope.read.series import GrowingSeries
from stepscope.read.tail import Tail
from stepscope.records import Finding, NonFinite, Parameter, TensorStats
from stepscope.storage.store import Entry, Store

_BLOCK_CELLS = 1 << 18


class Source:
    """One of our writers, or one event file of another tool. Streams are read when asked for."""

    def __init__(self, store: Store, writer: str | None, decoder: ScalarDecoder) -> None:
        self.attempt = None if writer is None else layout.attempt_of(writer)
        self.manifest: Manifest | None = None
        self._store, self._decoder = store, decoder
        self._manifest_entry: Entry | None = None
        self._manifest_damage: list[str] = []
        self._sizes: dict[str, dict[str, int]] = {"events": {}, "tables": {}}
        self._tails: dict[str, Tail] = {}
        self._scalars: dict[str, GrowingSeries] = defaultdict(GrowingSeries)
        self._blocks: dict[tuple[Parameter, ...], list[UpdateBlock]] = defaultdict(list)
        self._rows: list[TensorStats | NonFinite | Finding] = []

    def add_file(self, path: str, file: RunFile, entry: Entry, where: str) -> None:
        if file.kind != "manifest":
            self._sizes[file.kind][path] = entry.size
        elif entry != self._manifest_entry:
            try:
                self.manifest = manifest.decode(self._store.read(path), where)
                self._manifest_entry, self._manifest_damage = entry, []
            except NewerFormatError:
                raise
            except FormatError as error:
                self._manifest_damage = [f"{path} could not be read: {error}"]

    def scalars(self) -> dict[str, GrowingSeries]:
        self._catch_up("events", self._take_event)
        return self._scalars

    def updates(self) -> list[list[UpdateBlock]]:
        """For each set of parameters, its blocks in the order they were written."""
        self._catch_up("tables", self._take_batch)
        return list(self._blocks.values())

    def rows(self) -> list[TensorStats | NonFinite | Finding]:
        self._catch_up("tables", self._take_batch)
        return self._rows

    def damage(self) -> list[str]:
        """What was unreadable in the streams that have been read so far."""
        notes = list(self._manifest_damage)
        for tail in self._tails.values():
            if spans := tail.damage:
                size = sum(span.end - span.start for span in spans)
                more = f" and in {len(spans) - 1} more places" if len(spans) > 1 else ""
                notes.append(
                    f"{tail.path} has {size} damaged bytes, at byte {spans[0].start}{more}"
                )
        return notes

    def _catch_up(self, kind: str, take: Callable[[bytes], None]) -> None:
        for path, size in sorted(self._sizes[kind].items()):
            if path not in self._tails:
                self._tails[path] = Tail(self._store, path)
            self._tails[path].read(size, take)

    def _take_event(self, payload: bytes) -> None:
        for scalar in self._decoder.decode(payload):
            self._scalars[scalar.tag].append(scalar)

    def _take_batch(self, payload: bytes) -> None:
        for row in tables.decode(payload):
            if isinstance(row, UpdateBlock):
                _append(self._blocks[row.parameters], row)
            else:
                self._rows.append(row)


def _append(blocks: list[UpdateBlock], block: UpdateBlock) -> None:
    """A long run has a batch for every second. Merge like sizes, so that few blocks are left."""
    while blocks and blocks[-1].flags.size <= min(block.flags.size, _BLOCK_CELLS):
        block = UpdateBlock.join([blocks.pop(), block])
    blocks.append(block)

"""The object that ``stepscope.read_traces`` returns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from os.path import realpath

from stepscope.errors import FormatError, StorageError
from stepscope.formats.traces import encode
from stepscope.read.traces import collectives
from stepscope.read.traces.collectives import Wait
from stepscope.read.traces.contents import TraceContents
from stepscope.read.traces.merging import merged
from stepscope.read.traces.trace import Trace
from stepscope.storage.store import Store
from stepscope.storage.uris import Uri, open_parent

_SHARE_OF_TIME = 0.05
_TIMES_THE_REST = 3


class Traces:
    """The traces of one job, in order of rank. A rank may have several, from different windows."""

    def __init__(self, traces: Iterable[TraceContents], notes: Iterable[str] = ()) -> None:
        in_order = sorted(traces, key=lambda each: (each.rank is None, each.rank, each.uri))
        self._traces = list(map(Trace, in_order))
        self._sources: dict[str, list[TraceContents]] = defaultdict(list)
        for trace in in_order:
            self._sources[trace.source].append(trace)
        self.notes = list(notes)
        """The files that could not be read. Each trace has notes of its own."""

    def __len__(self) -> int:
        return len(self._traces)

    def __iter__(self) -> Iterator[Trace]:
        return iter(self._traces)

    def __getitem__(self, index: int) -> Trace:
        return self._traces[index]

    def waits(self) -> list[Wait]:
        """For each rank that shares a collective with another, the wait it caused. Worst first."""
        found = collectives.waits(list(self._sources.values()))
        return sorted(found, key=lambda wait: -wait.caused_us)

    def straggler(self) -> Wait | None:
        """The rank that holds the others up, if one stands out from the jitter of an even job."""
        if not (waits := self.waits()):
            return None

        def recurring_us(wait: Wait) -> float:
            """One wait proves nothing: profilers themselves take unequal times to start."""
            return wait.caused_us - wait.longest_us

        worst, *rest = sorted(waits, key=recurring_us, reverse=True)
        traced_us = sum(each.spans.times.extent() for each in self._sources[worst.source]) / 1000
        typical_us = recurring_us(rest[len(rest) // 2])
        least_us = max(_SHARE_OF_TIME * traced_us, _TIMES_THE_REST * typical_us)
        return worst if recurring_us(worst) > least_us else None

    def merge(self, dest: Uri) -> None:
        """Write all as one timeline for Perfetto, gzipped if the name ends in ``.gz``."""
        store, name = open_parent(dest)
        if realpath(f"{store.uri}/{name}") in (realpath(trace.uri) for trace in self):
            raise StorageError(f"Cannot write {dest}: it is one of the traces. Name a new file.")
        events, origin_ns = merged(list(self._sources.values()))
        store.write(name, encode(events, origin_ns, compress=name.endswith(".gz")))

    def __repr__(self) -> str:
        return f"<Traces: {len(self)} from {', '.join(self._sources)}>"


def traces_in(store: Store, paths: Iterable[str]) -> Traces:
    """A file that cannot be read costs only a note."""
    traces, notes = [], []
    for path in paths:
        try:
            traces.append(TraceContents(store, path))
        except FormatError as error:
            notes.append(str(error))
    return Traces(traces, notes)

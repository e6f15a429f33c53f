"""The object that ``stepscope.read_trace`` returns."""

import pandas as pd

from stepscope.read.traces import summaries
from stepscope.read.traces.contents import TraceContents
from stepscope.read.traces.summaries import Breakdown


class Trace:
    """One profiler trace. The names and times of its spans are held; the rest stays in the file."""

    def __init__(self, contents: TraceContents) -> None:
        self._contents, self._spans = contents, contents.spans
        self.uri = contents.uri
        self.rank = contents.rank
        """From the trace, or else from a ``rank-<n>`` in its name."""
        self.notes = contents.notes
        """What was repaired or skipped."""

    def breakdown(self) -> Breakdown:
        """The GPU's time as idle, compute and communication."""
        return summaries.breakdown(self._spans)

    def kernels(self) -> pd.DataFrame:
        """GPU kernels, the costliest first: ``name``, ``count``, ``total_us``, ``self_us``."""
        return summaries.kernels(self._spans)

    def operators(self) -> pd.DataFrame:
        """The same for the framework's operators. Self time leaves out those that each calls."""
        return summaries.operators(self._spans)

    def spans(self, *, args: bool = False) -> pd.DataFrame:
        """Every span, in order of start. ``args`` reads the file again, to add each one's dict.

        The columns are ``name``, ``category``, ``kind``, ``pid``, ``tid``, ``process``, ``thread``,
        ``start_us`` and ``duration_us``. Starts count from the epoch if the trace says when it was.
        """
        held = self._contents
        contents = TraceContents(held.store, held.path, keep_args=True) if args else held
        return contents.spans.frame()

    def __repr__(self) -> str:
        return f"<Trace {self.uri!r} of {len(self._spans.times):,} spans>"

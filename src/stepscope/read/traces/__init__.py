"""Where the time in profiler traces went."""

from stepscope.read.traces.collectives import Wait
from stepscope.read.traces.contents import TraceContents
from stepscope.read.traces.files import find_traces
from stepscope.read.traces.group import Traces, traces_in
from stepscope.read.traces.summaries import Breakdown
from stepscope.read.traces.trace import Trace

__all__ = ["Breakdown", "Trace", "TraceContents", "Traces", "Wait", "find_traces", "traces_in"]

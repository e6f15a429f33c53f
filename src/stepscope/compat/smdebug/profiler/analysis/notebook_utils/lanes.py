"""A job's events, arranged in the rows of a timeline."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from stepscope.charts.timeline import Lane
from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import (
    TraceEvent,
)
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.chart import (
    colour_of,
)
from stepscope.compat.smdebug.profiler.tracks import in_order
from stepscope.read.smdebug_timelines import Track

Bars: TypeAlias = dict[str, list[list[float]]]
"""For each event, its start and its end in Unix milliseconds, and its row."""

_MOST_LANES = 40


def is_loading(event: TraceEvent) -> bool:
    has_marks = event.event_args.keys() & {"bytes_fetched", "worker_id"}
    return bool(has_marks) or event.event_phase.startswith("DataLoader")


def bars_of(
    events: Iterable[TraceEvent],
    begin: float,
    end: float,
    place: Callable[[TraceEvent], tuple[str, object]],
) -> Bars:
    bars, rows = defaultdict(list), dict[object, int]()
    for event in events:
        if event.start_time <= end * 1e6 and event.end_time >= begin * 1e6:
            name, row = place(event)
            times = [event.start_time / 1000, event.end_time / 1000]
            bars[name].append([*times, rows.setdefault(row, len(rows))])
    return dict(bars)


def lanes_of(tracks: list[Track]) -> list[Lane]:
    """Those of the first few processes."""
    groups = defaultdict(list)
    for track in in_order(tracks):
        groups[track.node, track.lane].append(track)
    is_one = len({node for node, _ in groups}) == 1
    return [
        Lane(
            lane if is_one else f"{node} {lane}",
            colour_of(lane),
            np.concatenate([each.starts for each in own]) / 1e6,
            np.concatenate([each.seconds for each in own]),
            np.repeat(np.array([each.name for each in own], object), [len(x.starts) for x in own]),
        )
        for (node, lane), own in [*groups.items()][:_MOST_LANES]
    ]

"""A stored run's records, in the order in which the live rules saw them."""

import heapq
from collections.abc import Iterator
from itertools import chain

import numpy as np

from stepscope.formats.layout import rank_prefix
from stepscope.read.contents import RunContents
from stepscope.read.series import Series
from stepscope.read.shards import Pooled
from stepscope.records import (
    Batch,
    Heartbeat,
    Input,
    Loader,
    NonFinite,
    Record,
    Scalar,
    Span,
    Startup,
    Units,
)

_BATCH = 1 << 16
_ROWS = (NonFinite, Batch, Input, Units, Heartbeat, Span, Startup, Loader)


def records(run: RunContents, rank: int, measured: list[Pooled]) -> Iterator[Record]:
    # A writer's clock always advances. Within one moment, merge keeps the order given here.
    streams: list[Iterator[Record]] = [
        *(_rows(measured, kind) for kind in _ROWS),
        *(chain.from_iterable(blocks) for each in measured for blocks in each.updates()),
        chain.from_iterable(each.stats() for each in measured),
        _scalars(run, rank),
        chain.from_iterable(block for each in measured for block in each.own.phases()),
        *(chain.from_iterable(blocks) for each in measured for blocks in each.own.system()),
    ]
    return heapq.merge(*streams, key=lambda record: record.wall_time)


def _rows(measured: list[Pooled], kind: type[Record]) -> Iterator[Record]:
    return chain.from_iterable(each.own.rows(kind) for each in measured)


def _scalars(run: RunContents, rank: int) -> Iterator[Scalar]:
    tags = run.tags(rank)
    parts = [run.series(tag) for tag in tags]
    tags = [tag.removeprefix(rank_prefix(rank)) for tag in tags]
    for other in run.held_out:
        tags += [f"{other.name.rpartition('/')[2]}/{tag}" for tag in other.tags()]
        parts += map(other.series, other.tags())
    if not parts:
        return
    points = Series.join(parts)
    owners = np.repeat(np.arange(len(tags)), [len(part.steps) for part in parts])
    # Other tools' clocks may go back, which must not reorder one tag's points.
    times = np.concatenate([np.fmax.accumulate(part.wall_times) for part in parts])
    order = np.lexsort([points.steps, times] if run.held_out else [times])
    for start in range(0, len(order), _BATCH):
        rows = order[start : start + _BATCH]
        steps, wall_times, values = (column.tolist() for column in points.select(rows))
        yield from map(Scalar, steps, wall_times, (tags[i] for i in owners[rows].tolist()), values)

"""Which rank the others wait for.

A collective ends at about the same moment on every rank that takes part. So its spans are paired
by their ends, and the rank with the shortest one came last. The waits come from durations alone,
and do not depend on how well the hosts' clocks agree.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepscope.read.traces import kinds
from stepscope.read.traces.contents import TraceContents
from stepscope.read.traces.intervals import Intervals

Source: TypeAlias = Sequence[TraceContents]
"""The traces of one rank."""
Collectives: TypeAlias = dict[tuple[str, str], Intervals]
"""One rank's spans by name and process group, each in order of their ends."""

_CLOSE_ENOUGH_NS = 1_000_000
_FEWEST_TO_SET_A_CLOCK = 3


@dataclass(frozen=True)
class Wait:
    """One rank's part in the waiting at collectives."""

    rank: int | None
    source: str
    """``rank <n>``, or the name of a file that has no rank."""
    collectives: int
    """How many of its collectives were found on another rank too."""
    late: int
    """At how many of those it came last."""
    caused_us: float
    """How long each of its peers waited for it, on average."""
    longest_us: float
    """The same for the longest single wait."""
    waited_us: float
    """How long it waited for them."""


def waits(sources: Sequence[Source]) -> list[Wait]:
    shared: Counter[int] = Counter()
    late: Counter[int] = Counter()
    waiting: dict[tuple[int, int], list[Intervals]] = defaultdict(list)  # by waiter and culprit
    for members, starts, lengths in _matched(list(map(_collectives, sources))):
        present = lengths >= 0
        shortest = np.where(present, lengths, np.iinfo(np.int64).max)
        last, delays = shortest.argmin(axis=0), lengths - shortest.min(axis=0)
        shared.update(dict(zip(members, present.sum(axis=1).tolist(), strict=True)))
        late.update(members[row] for row in last[delays.max(axis=0) > 0])
        for row, waiter in enumerate(members):
            stretches = Intervals(starts[row], starts[row] + delays[row])
            for culprit in set(last[present[row]].tolist()) - {row}:
                held_up = present[row] & (last == culprit)
                waiting[waiter, members[culprit]].append(stretches[held_up])
    # Unions, because a rank that waits in several collectives at once loses that time once.
    caused: dict[int, list[NDArray[np.int64]]] = defaultdict(list)
    waited: dict[int, list[Intervals]] = defaultdict(list)
    for (waiter, culprit), parts in waiting.items():
        caused[culprit].append(Intervals.joined(parts).unbroken().lengths)
        waited[waiter] += parts
    return [
        Wait(
            rank=sources[each][0].rank,
            source=sources[each][0].source,
            collectives=shared[each],
            late=late[each],
            caused_us=_mean_us([peer.sum() for peer in caused[each]]),
            longest_us=_mean_us([peer.max() for peer in caused[each]]),
            waited_us=Intervals.joined(waited[each]).union() / 1000 if waited[each] else 0.0,
        )
        for each in sorted(+shared)
    ]


def clock_corrections(sources: Sequence[Source]) -> list[int]:
    """What to add to each rank's times. It is 0 unless its collectives show its clock to be off."""
    return _corrections(list(map(_collectives, sources)))


def _collectives(traces: Source) -> Collectives:
    parts = defaultdict(list)
    for spans in (trace.spans for trace in traces):
        for code, (name, category, kind, _, group) in enumerate(spans.labels):
            if kinds.is_collective(name, category, kind, group):
                parts[name, group].append(spans.times[spans.codes == code])
    joined = {key: Intervals.joined(each) for key, each in parts.items()}
    return {key: times[np.argsort(times.ends)] for key, times in joined.items()}


def _corrections(ranks: Sequence[Collectives]) -> list[int]:
    corrections = [0] * len(ranks)
    unplaced = list(range(len(ranks)))
    while unplaced:
        placed = [unplaced.pop(0)]
        for known in placed:  # it grows, to reach ranks that share a group only with a peer
            for other in [each for each in unplaced if ranks[each].keys() & ranks[known].keys()]:
                corrections[other] = corrections[known] + _correction(ranks[known], ranks[other])
                unplaced.remove(other)
                placed.append(other)
    return corrections


def _matched(
    ranks: Sequence[Collectives],
) -> Iterator[tuple[list[int], NDArray[np.int64], NDArray[np.int64]]]:
    """For each kind of collective, its ranks, and a row of starts and of lengths for each rank.

    A column is one collective that two or more took part in. The others' lengths are -1.
    """
    corrections = _corrections(ranks)
    for key in dict.fromkeys(key for rank in ranks for key in rank):
        members = [index for index, rank in enumerate(ranks) if key in rank]
        spans = [ranks[member][key].shifted(corrections[member]) for member in members]
        fullest = max(spans, key=len)
        starts = np.zeros((len(members), len(fullest)), np.int64)
        lengths = np.full_like(starts, -1)
        for row, own in enumerate(spans):
            columns, paired = _pair(fullest, own)
            starts[row, columns], lengths[row, columns] = paired.starts, paired.lengths
        met = (lengths >= 0).sum(axis=0) > 1
        yield members, starts[:, met], lengths[:, met]


def _pair(known: Intervals, other: Intervals) -> tuple[NDArray[np.intp], Intervals]:
    """The places in ``known`` of those of ``other`` that have a partner there, and those spans."""
    places = np.arange(len(known))
    if len(known) == len(other) and _overlap(known, other).all():
        return places, other
    nearest = _nearest(other.ends, known.ends)
    mutual = _nearest(known.ends, other.ends)[nearest] == places
    found = mutual & _overlap(known, other[nearest])
    return places[found], other[nearest[found]]


def _correction(known: Collectives, other: Collectives) -> int:
    """Try the clock as it is, and the two traces' collectives lined up from either end."""
    keys = known.keys() & other.keys()
    theirs, own = (np.sort(np.concatenate([each[k].ends for k in keys])) for each in (known, other))
    count = min(len(theirs), len(own))

    def miss(correction: int) -> float:
        ends = own + correction
        return float(np.sort(np.abs(theirs[_nearest(theirs, ends)] - ends))[(count - 1) // 2])

    if count < _FEWEST_TO_SET_A_CLOCK or miss(0) < _CLOSE_ENOUGH_NS:
        return 0
    lined_up = (theirs[:count] - own[:count], theirs[-count:] - own[-count:])
    best = min((int(np.sort(gaps)[count // 2]) for gaps in lined_up), key=miss)
    # Windows over different steps line up too, but only as closely as steps resemble each other.
    return best if miss(best) < min(miss(0) / 10, _CLOSE_ENOUGH_NS) else 0


def _mean_us(nanoseconds: Sequence[int]) -> float:
    return float(np.mean(nanoseconds)) / 1000 if nanoseconds else 0.0


def _overlap(one: Intervals, other: Intervals) -> NDArray[np.bool_]:
    return (one.starts <= other.ends) & (other.starts <= one.ends)


def _nearest(among: NDArray[np.int64], times: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each time, the place of the nearest in a sorted array."""
    midpoints = among[:-1] + np.diff(among) // 2
    return np.searchsorted(midpoints, times)

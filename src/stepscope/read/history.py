"""Which of a restarted run's records are superseded. ``docs/reading.md`` states the rules."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from stepscope.read.source import Source

History: TypeAlias = Literal["latest", "all"]
Steps: TypeAlias = NDArray[np.int64]


def require_history(history: str) -> None:
    if history not in get_args(History):
        raise ValueError(f'history must be "latest" or "all", not {history!r}.')


def cutoff(source: Source, sources: Sequence[Source], history: History = "latest") -> float:
    """The step from which later attempts supersede what ``source`` wrote."""
    later = (_first_step(other) for other in sources if _is_later_attempt(other, source))
    return math.inf if history == "all" else min(later, default=math.inf)


def _first_step(source: Source) -> float:
    """The events say it too, and unlike the manifest they have checksums."""
    if source.restart_step is not None and (source.manifest or source.damage()):
        return source.restart_step
    return source.manifest.first_step if source.manifest else math.inf


def last_step(sources: Sequence[Source]) -> int | None:
    steps = [
        int(min(source.manifest.last_step, cutoff(source, sources) - 1))
        for source in sources
        if source.manifest and source.manifest.last_step is not None
    ]
    return max((step for step in steps if step >= 0), default=None)


def standing(
    tag: str, written: Mapping[Source, Steps], sources: Sequence[Source]
) -> Iterator[NDArray[np.bool_]]:
    """For each source that wrote a tag, which of its points are not superseded."""
    several = written if len(written) > 1 else {}  # a source is compared only with the others
    lowest = {source: int(steps.min()) for source, steps in several.items()}
    for source, steps in written.items():
        if source.attempt is None:
            yield _standing_unrecorded(source, steps, lowest, sources)
        elif source.counts_apart(tag):
            # The restart's step says nothing about an epoch, so wait until it is written again.
            again = (step for other, step in lowest.items() if _is_later_attempt(other, source))
            yield steps < min(again, default=math.inf)
        else:
            yield steps < cutoff(source, sources)


def _standing_unrecorded(
    source: Source, steps: Steps, lowest: Mapping[Source, int], sources: Sequence[Source]
) -> NDArray[np.bool_]:
    """With no record of attempts, a step that goes backwards is the only sign of a restart."""
    keep = np.ones(len(steps), bool)
    if (backwards := steps[1:] < steps[:-1]).any():
        targets = np.where(backwards, steps[1:], np.iinfo(np.int64).max)
        keep[:-1] = steps[:-1] < np.minimum.accumulate(targets[::-1])[::-1]
    limits = [
        step for other, step in lowest.items() if step < steps[-1] and _follows(other, source)
    ]
    purges = [
        other.restart_step
        for other in sources
        if other.restart_step is not None and other.attempt is None and _follows(other, source)
    ]
    if purges and not _counts_something_else(steps, source):
        limits += purges
    return keep & (steps < min(limits)) if limits else keep


def _counts_something_else(steps: Steps, source: Source) -> bool:
    """Whether a tag runs far ahead of the writer's busiest one, as a count of tokens does."""
    busiest = max(
        source.scalars.values(), key=lambda parts: sum(len(p.steps) for p in parts), default=[]
    )
    return bool(busiest) and int(steps[-1]) > 2 * int(busiest[-1].steps[-1]) + 1


def _follows(later: Source, earlier: Source) -> bool:
    """Writers that were alive at once never supersede each other."""
    return later.first_time > earlier.last_time and not (later.is_trial or earlier.is_trial)


def _is_later_attempt(later: Source, earlier: Source) -> bool:
    if later.attempt is None or earlier.attempt is None:
        return False
    # Rank 0 speaks for the whole job. Any other can hide only what it wrote itself.
    return later.attempt > earlier.attempt and later.rank in (0, earlier.rank)

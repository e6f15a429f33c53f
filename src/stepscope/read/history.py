"""Which of a restarted run's records are superseded."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from stepscope.read.series import Series
from stepscope.read.source import Source

History: TypeAlias = Literal["latest", "all"]


def require_history(history: str) -> None:
    if history not in get_args(History):
        raise ValueError(f'history must be "latest" or "all", not {history!r}.')


def cutoff(source: Source, sources: Sequence[Source], history: History = "latest") -> float:
    """The step from which later attempts supersede what ``source`` wrote."""
    later = (other.manifest for other in sources if _follows(other, source) and history != "all")
    return min((manifest.first_step for manifest in later if manifest), default=math.inf)


def series(tag: str, sources: Sequence[Source], history: History) -> Series:
    """A tag's points from every source, in the order they were written."""
    parts = [(s, s.scalars()[tag].snapshot()) for s in sources if tag in s.scalars()]
    kept = []
    for source, part in parts:
        limit = cutoff(source, sources, history)
        if limit < math.inf and source.manifest and tag in source.manifest.own_counters:
            # The restart's step says nothing about an epoch, so wait until it is written again.
            again = (int(later.steps.min()) for other, later in parts if _follows(other, source))
            limit = min(again, default=math.inf)
        kept.append(part if limit == math.inf else part.select(part.steps < limit))
    return Series.join(kept)


def _follows(later: Source, earlier: Source) -> bool:
    return None not in (later.attempt, earlier.attempt) and (later.attempt or 0) > (
        earlier.attempt or 0
    )

"""Passing quickly over the long parts of a stored run in which nothing happens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import repeat
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding, Record, Scalar, StepTime, Update
from stepscope.rules.base import Rule
from stepscope.rules.stored import Updates

CHUNKED = (Scalar, Update, StepTime)
"""The records that come at every step."""

StepRows: TypeAlias = NDArray[Any]
"""``StepTime`` records as a structured array of the type ``STEP_ROW``."""
STEP_ROW = np.dtype([(each.name, str(each.type)) for each in fields(StepTime)])

Skimmed: TypeAlias = Iterable[Finding] | None


class Points(NamedTuple):
    """Scalars of one tag."""

    tag: str
    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    values: NDArray[np.float64]

    def scalars(self, start: int = 0) -> Iterator[Scalar]:
        columns = self.steps, self.wall_times, self.values
        steps, wall_times, values = (column[start:].tolist() for column in columns)
        return map(Scalar, steps, wall_times, repeat(self.tag), values)


@dataclass(frozen=True)
class Chunk:
    """Records in a row, as arrays. Each tag and each set of parameters has been seen before."""

    scalars: list[Points]
    updates: Sequence[Updates]
    """No two begin with the same parameter. The last one holds the last update."""
    step_times: StepRows
    kinds: frozenset[type]
    records: Callable[[tuple[type, ...]], list[Record]]
    """Those of some types, one by one."""


class Stream(Protocol):
    def __iter__(self) -> Iterator[Record]: ...

    def in_chunks(self) -> Iterator[Record | Chunk]: ...


class SkimmingRule(Rule):
    def _skim(self, chunk: Chunk) -> Skimmed:
        """Come to the very state and findings that ``observe`` would, or touch nothing.

        After ``None``, which is for a chunk where something may be wrong, it is shown the records.
        """
        raise NotImplementedError


def skims(rule: Rule) -> bool:
    """A user's subclass may observe in a way of its own, which its parent would skim past."""
    return isinstance(rule, SkimmingRule) and type(rule).__module__.startswith("stepscope.")

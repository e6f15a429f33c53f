"""Judging steady training a minute or two at a time, since one moment proves nothing."""

from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding, Record, StepTime, SystemSample
from stepscope.rules.base import Rule

R = TypeVar("R", StepTime, SystemSample)

_MOST_RECORDS = 20_000


class StretchRule(Rule, Generic[R]):
    """It says each thing once: it goes on after an ``info``, and is done after a warning."""

    kind: ClassVar[type]
    full: ClassVar[tuple[int, float]]
    """The records and the seconds that make a stretch."""
    fewest: ClassVar[int]
    """The records that are enough at the end of a run."""

    def __post_init__(self) -> None:
        self._stretch: list[R] = []
        self._said: set[str] = set()

    def judge(self, stretch: list[R]) -> Finding | None:
        raise NotImplementedError

    def observe(self, record: Record) -> Iterator[Finding]:
        taken: Any = record
        if isinstance(record, self.kind) and taken.is_steady and "warning" not in self._said:
            stretch, (count, seconds) = self._stretch, self.full
            stretch.append(taken)
            is_full = len(stretch) >= count and taken.wall_time - stretch[0].wall_time >= seconds
            if is_full or len(stretch) >= _MOST_RECORDS:
                yield from self.finish()

    def finish(self) -> Iterator[Finding]:
        stretch, self._stretch = self._stretch, []
        finding = self.judge(stretch) if len(stretch) >= self.fewest else None
        if finding and finding.severity not in self._said:
            self._said.add(finding.severity)
            yield finding


class StepsRule(StretchRule[StepTime]):
    kind, full, fewest = StepTime, (50, 60.0), 10
    observes: ClassVar[tuple[type, ...]] = (StepTime,)


class SamplesRule(StretchRule[SystemSample]):
    kind, full, fewest = SystemSample, (100, 120.0), 60
    observes = (SystemSample,)


def is_worth_telling(lost: float, steps: int) -> bool:
    """Whatever its share, a wait must come to half a second, and 5 ms a step or else 10 s."""
    return lost >= max(0.5, min(0.005 * steps, 10.0))


def seconds_in(steps: list[StepTime], *phases: str) -> NDArray[np.float64]:
    """For each step, the sum of these phases."""
    return np.asarray(np.sum([[getattr(step, each) for step in steps] for each in phases], axis=0))


def waits_for_data(steps: list[StepTime]) -> tuple[float, float]:
    """The seconds that went to data, and to the whole of training, with pauses left out.

    A wait that was only inferred may hold a checkpoint, so of those the median counts.
    """
    data = seconds_in(steps, "data")
    if (is_inferred := np.array([step.data_is_inferred for step in steps])).any():
        data[is_inferred] = np.median(data[is_inferred])
    other = len(steps) * np.median(seconds_in(steps, "other"))
    work = seconds_in(steps, "forward", "backward", "optimizer").sum()
    return float(data.sum()), float(data.sum() + work + other)

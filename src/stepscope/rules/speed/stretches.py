"""Judging steady training a minute or two at a time, since one moment proves nothing."""

from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Finding, Loader, Record, StepTime, SystemSample
from stepscope.rules.base import Rule
from stepscope.rules.skimming import STEP_ROW, Chunk, SkimmingRule, StepRows

S = TypeVar("S", StepRows, list[SystemSample])

FEWEST_SAMPLES = 60
_MOST_RECORDS = 20_000
_as_row = attrgetter(*STEP_ROW.names or ())


class StretchRule(Rule, Generic[S]):
    """It says each thing once: it goes on after an ``info``, and is done after a warning."""

    _kind: ClassVar[type]
    _full: ClassVar[tuple[int, float]]
    """The records and the seconds that make a stretch."""
    _fewest: ClassVar[int]
    """The records that are enough at the end of a run."""

    def __post_init__(self) -> None:
        self._count, self._began = 0, 0.0
        self._said: set[str] = set()

    def _judge(self, stretch: S) -> Finding | None:
        raise NotImplementedError

    def observe(self, record: Record) -> Iterator[Finding]:
        taken: Any = record
        if isinstance(record, self._kind) and taken.is_steady and "warning" not in self._said:
            self._keep(taken)
            self._began = self._began if self._count else taken.wall_time
            self._count += 1
            if self._is_full(self._count, taken.wall_time):
                yield from self.finish()

    def finish(self) -> Iterator[Finding]:
        stretch, self._count = self._hand_over(), 0
        finding = self._judge(stretch) if len(stretch) >= self._fewest else None
        if finding and finding.severity not in self._said:
            self._said.add(finding.severity)
            yield finding

    def _is_full(self, count: Any, wall_time: Any) -> Any:
        """With this many records, the last of them at this time. Both may be arrays."""
        enough, seconds = self._full
        return ((count >= enough) & (wall_time - self._began >= seconds)) | (count >= _MOST_RECORDS)

    def _keep(self, record: Any) -> None:
        raise NotImplementedError

    def _hand_over(self) -> S:
        raise NotImplementedError


class StepsRule(StretchRule[StepRows], SkimmingRule):
    _kind, _full, _fewest = StepTime, (50, 60.0), 10
    observes: ClassVar[tuple[type, ...]] = (StepTime,)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._parts: list[StepRows] = []
        self._loose: list[tuple[Any, ...]] = []

    def _skim(self, chunk: Chunk) -> Iterator[Finding]:
        rows = chunk.step_times
        rows = rows if rows["is_steady"].all() else rows[rows["is_steady"]]
        while len(rows) and "warning" not in self._said:
            self._began = self._began if self._count else rows["wall_time"][0]
            is_full = self._is_full(self._count + 1 + np.arange(len(rows)), rows["wall_time"])
            size = int(is_full.argmax()) + 1 if is_full.any() else len(rows)
            self._gather()
            self._parts.append(rows[:size])
            self._count, rows = self._count + size, rows[size:]
            if is_full.any():
                yield from self.finish()

    def _keep(self, record: StepTime) -> None:
        self._loose.append(_as_row(record))

    def _gather(self) -> None:
        if self._loose:
            self._parts.append(np.array(self._loose, STEP_ROW))
            self._loose = []

    def _hand_over(self) -> StepRows:
        self._gather()
        parts, self._parts = self._parts, []
        return np.frombuffer(b"".join(part.tobytes() for part in parts), STEP_ROW)


class LoadersRule(StepsRule):
    """It also knows of the latest passes over a data loader."""

    observes = (StepTime, Loader)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._loaders: deque[Loader] = deque(maxlen=_MOST_RECORDS)

    def observe(self, record: Record) -> Iterator[Finding]:
        if isinstance(record, Loader):
            self._loaders.append(record)
        return super().observe(record)


class SamplesRule(StretchRule[list[SystemSample]]):
    _kind, _full, _fewest = SystemSample, (100, 120.0), FEWEST_SAMPLES
    observes = (SystemSample,)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._samples: list[SystemSample] = []

    def _keep(self, record: SystemSample) -> None:
        self._samples.append(record)

    def _hand_over(self) -> list[SystemSample]:
        samples, self._samples = self._samples, []
        return samples


def is_worth_telling(lost: float, steps: int) -> bool:
    """Whatever its share, a wait must come to half a second, and 5 ms a step or else 10 s."""
    return lost >= max(0.5, min(0.005 * steps, 10.0))


def seconds_in(steps: StepRows, *phases: str) -> NDArray[np.float64]:
    """For each step, the sum of these phases."""
    return np.asarray(np.sum([steps[each] for each in phases], axis=0))


def waits_for_data(steps: StepRows) -> tuple[float, float]:
    """The seconds that went to data, and to the whole of training, with pauses left out.

    A wait that was only inferred may hold a checkpoint, so of those the median counts.
    """
    data = seconds_in(steps, "data")
    if (is_inferred := steps["data_is_inferred"]).any():
        data[is_inferred] = np.median(data[is_inferred])
    other = len(steps) * np.median(seconds_in(steps, "evaluation", "other"))
    work = seconds_in(steps, "forward", "backward", "optimizer").sum()
    return float(data.sum()), float(data.sum() + work + other)

"""The ``phases`` table: a row for each step, with the stretches that it was made of, in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stepscope.formats import arrow
from stepscope.formats.blocks import Block
from stepscope.records import STEP_PHASES, StepTime

TABLE = "phases"

DATA, FORWARD, BACKWARD, OPTIMIZER, EVALUATION, OTHER = range(len(STEP_PHASES))
WAITING: Final = 8
"""Added to a phase's code for a stretch of it that is spent on other ranks."""


@dataclass(frozen=True, slots=True, eq=False)
class PhaseBlock(Block):
    """``codes`` and ``seconds`` have ``counts`` values for each step. The others have one."""

    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    data_is_inferred: NDArray[np.bool_]
    is_steady: NDArray[np.bool_]
    counts: NDArray[np.int32]
    codes: NDArray[np.uint8]
    seconds: NDArray[np.float32]

    def take(self, rows: NDArray[Any]) -> Self:
        counts = self.counts[rows]
        moved_by = self.counts.cumsum()[rows] - counts.cumsum()
        stretches = np.arange(counts.sum()) + moved_by.repeat(counts)
        of_steps = self.steps, self.wall_times, self.data_is_inferred, self.is_steady, self.counts
        columns: list[Any] = [column[rows] for column in of_steps]
        columns += self.codes[stretches], self.seconds[stretches]
        return type(self)(*columns)

    def totals(self, *, only_waits: bool = False) -> NDArray[np.float64]:
        """Seconds, with a row for each step and a column for each phase."""
        size, width = len(self.steps), len(STEP_PHASES)
        cells = np.arange(size).repeat(self.counts) * width + self.codes % WAITING
        seconds = self.seconds * (self.codes >= WAITING) if only_waits else self.seconds
        return np.bincount(cells, seconds, size * width).reshape(size, width).astype(np.float64)

    def starts(self) -> NDArray[np.float64]:
        """The wall time at which each stretch began."""
        ends = self.seconds.cumsum(dtype=np.float64)
        offsets = self.wall_times - ends[self.counts.cumsum() - 1]
        starts: NDArray[np.float64] = offsets.repeat(self.counts) + ends - self.seconds
        return starts

    def as_fields(self) -> list[NDArray[Any]]:
        """A column for each field of ``StepTime``."""
        waits = self.totals(only_waits=True)[:, [FORWARD, BACKWARD]]
        marks = self.data_is_inferred, self.is_steady
        return [self.steps, self.wall_times, *self.totals().T, *waits.T, *marks]

    def __iter__(self) -> Iterator[StepTime]:
        return map(StepTime, *(each.tolist() for each in self.as_fields()))


def encode(block: PhaseBlock) -> bytes:
    columns = {
        "step": arrow.numbers(block.steps),
        "wall_time": arrow.numbers(block.wall_times),
        "data_is_inferred": arrow.truths(block.data_is_inferred),
        "is_steady": arrow.truths(block.is_steady),
        "codes": arrow.lists(block.counts, block.codes),
        "seconds": arrow.lists(block.counts, block.seconds),
    }
    return arrow.encode(columns, {"table": TABLE})


def decode(batch: pa.RecordBatch) -> PhaseBlock:
    counts, codes = arrow.from_lists(batch["codes"], np.uint8)
    lengths, seconds = arrow.from_lists(batch["seconds"], np.float32)
    if not counts.all() or not np.array_equal(counts, lengths):
        raise ValueError("its codes and seconds do not match")
    codes[codes % WAITING > OTHER] = OTHER  # a phase from a later release
    return PhaseBlock(
        arrow.to_numpy(batch["step"], np.int64),
        arrow.to_numpy(batch["wall_time"], np.float64),
        arrow.to_numpy(batch["data_is_inferred"], np.bool_),
        arrow.to_numpy(batch["is_steady"], np.bool_),
        counts,
        codes,
        seconds,
    )

"""The ``phases`` table: a row for each step, with the stretches that it was made of, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Final, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stepscope.formats import arrow
from stepscope.records import STEP_PHASES, StepTime

TABLE = "phases"

DATA, FORWARD, BACKWARD, OPTIMIZER, EVALUATION, OTHER = range(len(STEP_PHASES))
WAITING: Final = 8
"""Added to a phase's code for a stretch of it that is spent on other ranks."""


@dataclass(frozen=True, slots=True, eq=False)
class PhaseBlock:
    """``codes`` and ``seconds`` have ``counts`` values for each step. The others have one."""

    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    data_is_inferred: NDArray[np.bool_]
    is_steady: NDArray[np.bool_]
    counts: NDArray[np.int32]
    codes: NDArray[np.uint8]
    seconds: NDArray[np.float32]

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(each._columns() for each in blocks), strict=True)))

    def select(self, rows: NDArray[np.bool_]) -> Self:
        if rows.all():
            return self
        masks = [rows] * 5 + [rows.repeat(self.counts)] * 2
        return type(self)(*(each[mask] for each, mask in zip(self._columns(), masks, strict=True)))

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

    def _columns(self) -> list[NDArray[Any]]:
        return [getattr(self, field.name) for field in fields(self)]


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
    block = PhaseBlock(
        arrow.to_numpy(batch["step"], np.int64),
        arrow.to_numpy(batch["wall_time"], np.float64),
        arrow.to_numpy(batch["data_is_inferred"], np.bool_),
        arrow.to_numpy(batch["is_steady"], np.bool_),
        np.diff(arrow.to_numpy(batch["codes"].offsets, np.int32)),
        arrow.to_numpy(batch["codes"].flatten(), np.uint8),
        arrow.to_numpy(batch["seconds"].flatten(), np.float32),
    )
    if not block.counts.all() or not batch["seconds"].offsets.equals(batch["codes"].offsets):
        raise ValueError("its codes and seconds do not match")
    block.codes[block.codes % WAITING > OTHER] = OTHER  # a phase from a later release
    return block

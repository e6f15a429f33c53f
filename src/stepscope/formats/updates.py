"""The ``updates`` table: one row for each parameter at each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stepscope.formats import arrow
from stepscope.formats.blocks import Block
from stepscope.records import Outcome, Parameter, Update

TABLE = "updates"

_OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


@dataclass(frozen=True, slots=True, eq=False)
class UpdateBlock(Block):
    """Updates of the same parameters as arrays, with a row a step and a column a parameter."""

    parameters: tuple[Parameter, ...]
    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    outcomes: NDArray[np.int32]
    backward_passes: NDArray[np.int32]
    weight_norms: NDArray[np.float32]
    gradient_norms: NDArray[np.float32]
    flags: NDArray[np.uint8]

    @classmethod
    def of(cls, updates: Sequence[Update]) -> Self:
        return cls(
            updates[0].parameters,
            np.array([update.step for update in updates], np.int64),
            np.array([update.wall_time for update in updates], np.float64),
            np.array([_OUTCOMES.index(update.outcome) for update in updates], np.int32),
            np.array([update.backward_passes for update in updates], np.int32),
            np.array([update.weight_norms for update in updates], np.float32),
            np.array([update.gradient_norms for update in updates], np.float32),
            np.array([update.flags for update in updates], np.uint8),
        )

    @property
    def skipped(self) -> NDArray[np.bool_]:
        return self.ended_as("skipped")

    def ended_as(self, outcome: Outcome) -> NDArray[np.bool_]:
        return np.equal(self.outcomes, _OUTCOMES.index(outcome))

    def __iter__(self) -> Iterator[Update]:
        when = self.steps.tolist(), self.wall_times.tolist()
        arrays = self.weight_norms, self.gradient_norms, self.flags
        outcomes = map(_OUTCOMES.__getitem__, self.outcomes.tolist())
        passes = self.backward_passes.tolist()
        return map(Update, *when, repeat(self.parameters), *arrays, outcomes, passes)

    def last(self) -> Update:
        return next(iter(self.take(np.array([-1]))))


def encode(block: UpdateBlock) -> bytes:
    width = len(block.parameters)
    layers = {
        name: index for index, name in enumerate(dict.fromkeys(p.layer for p in block.parameters))
    }

    def each_step(values: Sequence[int]) -> NDArray[np.int32]:
        return np.tile(np.array(values, np.int32), len(block.steps))

    columns = {
        "step": arrow.numbers(block.steps.repeat(width)),
        "wall_time": arrow.numbers(block.wall_times.repeat(width)),
        "outcome": arrow.dictionary(block.outcomes.repeat(width), _OUTCOMES),
        "backward_passes": arrow.numbers(block.backward_passes.repeat(width)),
        "tag": arrow.dictionary(each_step(range(width)), [p.tag for p in block.parameters]),
        "layer": arrow.dictionary(
            each_step([layers[p.layer] for p in block.parameters]), [*layers]
        ),
        "weight_norm": arrow.numbers(block.weight_norms),
        "gradient_norm": arrow.numbers(block.gradient_norms),
        "flags": arrow.numbers(block.flags),
    }
    return arrow.encode(columns, {"table": TABLE})


def decode(batch: pa.RecordBatch) -> UpdateBlock:
    width = len(batch["tag"].dictionary)

    def matrix(column: pa.Array) -> NDArray[Any]:
        return np.from_dlpack(column).reshape(-1, width)

    def per_step(column: pa.Array) -> NDArray[Any]:
        return matrix(column)[:, 0].copy()

    tags, layers = (arrow.period(batch[name], width) for name in ("tag", "layer"))
    words = batch["outcome"].dictionary.to_pylist()  # a later release may have more
    outcomes = [_OUTCOMES.index(word if word in _OUTCOMES else "unknown") for word in words]
    return UpdateBlock(
        _parameters(tags, layers),
        per_step(batch["step"]),
        per_step(batch["wall_time"]),
        np.array(outcomes, np.int32)[per_step(batch["outcome"].indices)],
        per_step(batch["backward_passes"]),
        matrix(batch["weight_norm"]),
        matrix(batch["gradient_norm"]),
        matrix(batch["flags"]),
    )


@lru_cache(maxsize=64)
def _parameters(tags: tuple[str, ...], layers: tuple[str, ...]) -> tuple[Parameter, ...]:
    """Every batch repeats the names. Share them, or they outweigh the numbers."""
    return tuple(map(Parameter, tags, layers))

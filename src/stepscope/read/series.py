"""One tag's points, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Series(NamedTuple):
    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    values: NDArray[np.float64]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if not parts:
            return cls(np.empty(0, np.int64), np.empty(0), np.empty(0))
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return type(self)(self.steps[rows], self.wall_times[rows], self.values[rows])

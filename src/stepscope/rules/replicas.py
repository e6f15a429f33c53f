"""Comparing the norms that different ranks measured."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ROUNDING = 1e-4
"""How far two devices may disagree on the norm of the same values."""


def relative_gap(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        larger = np.maximum(np.maximum(first, second), np.finfo(np.float32).tiny)
        gap: NDArray[Any] = np.abs(first - second) / larger
    return gap

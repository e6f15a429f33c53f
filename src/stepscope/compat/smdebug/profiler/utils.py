"""The units in which times are given."""

import math
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

TIME_FORMAT: Final = "%Y-%m-%dT%H:%M:%S:%f"
EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)


class TimeUnits(Enum):
    SECONDS = 1
    MILLISECONDS = 2
    MICROSECONDS = 3
    NANOSECONDS = 4

    def _to_microseconds(self, time: float) -> float:
        """Rounded, as seconds in a float can fall just beside the event that they came from."""
        if self is TimeUnits.NANOSECONDS:
            return time / 1000
        return round(time * math.pow(1000, TimeUnits.MICROSECONDS.value - self.value), 0)


def us_since_epoch_to_human_readable_time(us_since_epoch: float) -> str:
    """In UTC."""
    return (EPOCH + timedelta(microseconds=int(us_since_epoch))).strftime(TIME_FORMAT)


def microseconds(seconds: NDArray[np.floating[Any]]) -> NDArray[np.int64]:
    return np.rint(seconds.astype(np.float64) * 1e6).astype(np.int64)

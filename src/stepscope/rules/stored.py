"""What ``Rule.review`` is shown. Nothing is read until a rule asks for it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from stepscope.formats.updates import UpdateBlock
from stepscope.records import Mode

R = TypeVar("R")


class SavedTensor(NamedTuple):
    """A tensor that a collection or ``save_tensor`` kept in full. ``load()`` reads its values."""

    name: str
    step: int
    mode: Mode
    call: int
    layer: str | None
    load: Callable[[], NDArray[Any]]


class StepTimes(NamedTuple):
    """A rank's ``StepTime`` records as arrays. ``seconds`` and ``waiting`` are by phase."""

    steps: NDArray[np.int64]
    seconds: NDArray[np.float64]
    waiting: NDArray[np.float64]
    data_is_inferred: NDArray[np.bool_]
    is_steady: NDArray[np.bool_]


class StoredRun(Protocol):
    @property
    def ranks(self) -> Sequence[int]:
        """Those that recorded anything, lowest first."""

    @property
    def is_running(self) -> bool: ...

    def records(self, kind: type[R], rank: int | None = None) -> Iterator[R]:
        """One rank's own records of a type, or by default the lowest's with shards made whole."""

    def update_blocks(self, rank: int) -> list[UpdateBlock]:
        """One rank's own ``Update`` records as arrays, writer by writer."""

    def step_times(self) -> dict[int, StepTimes]:
        """Those of each rank that timed its steps."""

    def tensors(self, pattern: str) -> list[SavedTensor]:
        """The lowest rank's whose names match a regular expression, in order of step."""

    def other(self, uri: str) -> "StoredRun":
        """Another run, to compare this one with, or this one if that is what ``uri`` names."""

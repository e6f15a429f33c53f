"""Why a parameter stands still, and for how long it has."""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Flag, Severity


class _Wording(NamedTuple):
    severity: Severity
    problem: str
    advice: str


class Cause(_Wording, Enum):
    LEFT_OUT = (
        "warning",
        "has had gradients but no update: the optimizer does not hold it",
        "Give it to the optimizer, or freeze it with requires_grad_(False).",
    )
    CUT_OFF = (
        "warning",
        "has had no gradient: it is cut off from the loss",
        "Look for detach(), .data, torch.no_grad() or an unused output after this layer.",
    )
    ZERO_GRADIENT = (
        "warning",
        "has had a gradient of exactly zero",
        "Look for dead units or a factor of zero after this layer, or for detach().",
    )
    UNMOVED = (
        "warning",
        "has had gradients, but its weights have not changed",
        "Check the optimizer and its learning rate. Updates may be too small for the dtype.",
    )
    ZERO_RATE = (
        "warning",
        "has had a learning rate of zero",
        "Check the learning rate schedule, and that it is stepped.",
    )
    UNUSED = (
        "info",
        "has not been called, and so has not been trained",
        "Call it, remove it, or freeze it with requires_grad_(False).",
    )


_ANSWERS = (None, *Cause)


@dataclass(slots=True)
class History:
    norm: float | None = None
    cause: Cause | None = None
    since: int = 0
    idle: int = 0
    longest_pause: int = 0
    has_learnt: bool = False
    reported: bool = False
    is_moving: bool = False
    """It changed at the last exact measurement."""

    def excused(self, cause: Cause | None) -> Cause | None:
        if cause is Cause.UNMOVED and self.is_moving:
            return None  # too slow for a 32-bit norm to show
        if cause in (Cause.UNUSED, Cause.ZERO_RATE) and self.has_learnt:
            return None  # a finished task's head, or the end of a schedule
        return cause

    def begin(self, cause: Cause | None, step: int) -> None:
        if self.cause:
            self.longest_pause = max(self.longest_pause, self.idle)
        self.cause, self.since, self.idle = cause, step, 0

    def is_due(self, patience: int) -> bool:
        """A layer that has paused and come back, such as a rare task's head, may pause longer."""
        return not self.reported and self.idle >= max(patience, 4 * self.longest_pause)


def cause_of(flags: int, gradient: float, moved: bool, optimizer_known: bool) -> Cause | None:
    if not flags & Flag.TRAINABLE:
        return None
    left_out = optimizer_known and not flags & Flag.OPTIMIZED
    if gradient:
        if moved:
            return None
        if left_out:
            return Cause.LEFT_OUT
        return Cause.ZERO_RATE if flags & Flag.ZERO_RATE else Cause.UNMOVED
    if left_out:
        return None  # neither held nor reached: a teacher, or a backbone under no_grad()
    if flags & Flag.HAS_GRADIENT and flags & Flag.CALLED:
        return Cause.ZERO_GRADIENT  # weight decay moves it, and teaches it nothing
    if moved:
        return None  # an average of other weights, or another optimizer's
    return Cause.CUT_OFF if flags & Flag.CALLED else Cause.UNUSED


def causes_of(
    flags: NDArray[np.uint8],
    gradients: NDArray[np.float32],
    moved: NDArray[np.bool_],
    optimizer_known: bool,
) -> list[list[Cause | None]]:
    """For each parameter, every answer of ``cause_of`` over many steps, which are the rows."""
    bits = _cause_bits(optimizer_known)[flags, (gradients != 0).view(np.int8), moved.view(np.int8)]
    return [*map(_causes_in, np.bitwise_or.reduce(bits).tolist())]


@cache
def _cause_bits(optimizer_known: bool) -> NDArray[np.uint8]:
    """``cause_of`` as a table by flags, gradient and movement, with a bit for each answer."""
    cases = product(range(256), (0.0, 1.0), (False, True))
    bits = [1 << _ANSWERS.index(cause_of(*case, optimizer_known)) for case in cases]
    return np.array(bits, np.uint8).reshape(256, 2, 2)


@cache
def _causes_in(bits: int) -> list[Cause | None]:
    return [cause for place, cause in enumerate(_ANSWERS) if bits >> place & 1]

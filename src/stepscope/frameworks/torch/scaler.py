"""Noticing the steps that a ``GradScaler`` skips."""

from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer


class SkipDetector:
    """A plain optimizer is not called at all in a skipped step, so none of its hooks fire.

    The scaler's own notes show that it was asked to step, and can be read without waiting for
    the device. It starts new notes at each ``update()``, so those of a step are kept here.
    """

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = scaler
        self._notes: dict[int, dict[str, Any]] = {}

    def backward_began(self) -> None:
        self._notes = getattr(self._scaler, "_per_optimizer_states", {})  # absent when disabled

    def scale(self) -> Tensor | None:
        return getattr(self._scaler, "_scale", None)

    def stepped(self) -> None:
        self._notes = {}

    def was_skipped(self, optimizer: Optimizer) -> bool:
        return self._notes.get(id(optimizer), {}).get("stage") is OptState.STEPPED

"""Keeps a failure in capture away from the job."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stepscope.errors import describe
from stepscope.record.gaps import Gaps

T = TypeVar("T")


class Guard:
    """One part of capture. The first exception in it is reported, and switches it off."""

    def __init__(self, what: str, gaps: Gaps) -> None:
        self.on = True
        self._what, self._gaps = what, gaps

    def run(self, action: Callable[..., T], *args: Any) -> T | None:
        if self.on:
            try:
                return action(*args)
            except Exception as error:
                self.fail(error)
        return None

    def fail(self, error: Exception) -> None:
        self.on = False
        self._gaps.report(self._what, describe(error))


def is_eager() -> bool:
    """False while torch is tracing or transforming code, where a hook must add nothing."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )

"""Comparing the norms that different ranks measured."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepscope.records import Parameter
from stepscope.rules.stored import StoredRun, Updates

Norms: TypeAlias = NDArray[np.float32]

ROUNDING = 1e-4
"""How far two devices may disagree on the norm of the same values."""
_NEVER = np.iinfo(np.int64).max


class Replicas:
    """Some ranks' norms side by side, as arrays by step, rank and parameter.

    The ``steps`` are those that every rank finished, from the first at which one was applied.
    """

    def __init__(self, run: StoredRun, parameters: tuple[Parameter, ...], ranks: list[int]) -> None:
        self.parameters, self.ranks = parameters, ranks
        self._blocks = [_last_of_each_step(run._update_blocks(rank), parameters) for rank in ranks]
        begun = min(block.steps[~block.skipped].min(initial=_NEVER) for block in self._blocks)
        finished = (
            # Weights that are not finite are for non_finite to tell of.
            block.steps[~block.ended_as("unfinished") & np.isfinite(block.weight_norms).all(1)]
            for block in self._blocks
        )
        steps = reduce(partial(np.intersect1d, assume_unique=True), finished)
        self.steps = steps[steps >= begun]

    def weights(self, span: slice, places: Sequence[int] = ()) -> Norms:
        """At a span of ``steps``, for the ranks at some places in ``ranks``, or else for all."""
        return self._gather("weight_norms", span, places)

    def gradients(self, span: slice, places: Sequence[int] = ()) -> Norms:
        """Those that are not finite count as none."""
        norms = self._gather("gradient_norms", span, places)
        norms[~np.isfinite(norms)] = 0
        return norms

    def flags(self, span: slice) -> NDArray[np.uint8]:
        return self._gather("flags", span, ())

    def _gather(self, field: str, span: slice, places: Sequence[int]) -> NDArray[Any]:
        blocks = [self._blocks[place] for place in places] or self._blocks
        steps = self.steps[span]
        return np.stack([getattr(b, field)[b.steps.searchsorted(steps)] for b in blocks], 1)


def relative_gap(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        larger = np.maximum(np.maximum(first, second), np.finfo(np.float32).tiny)
        gap: NDArray[Any] = np.abs(first - second) / larger
    return gap


def _last_of_each_step(blocks: Sequence[Updates], parameters: tuple[Parameter, ...]) -> Updates:
    own = [block for block in blocks if block.parameters == parameters]
    block = own[0].join(own) if own[1:] else own[0]
    if (np.diff(block.steps) > 0).all():
        return block
    _, from_end = np.unique(block.steps[::-1], return_index=True)
    return block.take(len(block.steps) - 1 - from_end)

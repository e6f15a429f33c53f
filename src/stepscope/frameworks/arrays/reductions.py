"""Norms and statistics as array code that a compiler can trace."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from stepscope.frameworks.arrays.backend import Operations
from stepscope.record.summary import Summary
from stepscope.records import BINS

_SHRINK = 2.0**-80


def norms(ops: Operations, arrays: Sequence[Any]) -> Any:
    """One float32 vector. It is infinite only where a value is, though its square may overflow."""
    xp = ops.xp

    def lengths(vectors: Sequence[Any]) -> Any:
        return xp.sqrt(xp.stack([xp.sum(xp.square(each)) for each in vectors]))

    def rescaled() -> Any:
        shrunk = lengths([each * _SHRINK for each in wide])
        return xp.where(xp.isinf(plain), shrunk / _SHRINK, plain)

    wide = [ops.cast(each, "float32") for each in arrays]
    plain = lengths(wide)
    return ops.cond(xp.any(xp.isinf(plain)), rescaled, lambda: plain)


def statistics(ops: Operations, array: Any) -> tuple[Any, Any]:
    """Four moments, and counts of NaN, infinities, zeros and each bin. ``summary`` reads them."""
    xp, values = ops.xp, ops.xp.ravel(ops.cast(array, "float32"))
    finite = xp.isfinite(values)

    def count(mask: Any) -> Any:
        return xp.sum(ops.cast(mask, "int32"))

    def average(terms: Any) -> Any:
        return xp.sum(xp.where(finite, terms, 0.0)) / ops.cast(count(finite), "float32")

    low = xp.min(xp.where(finite, values, float("inf")))
    high = xp.max(xp.where(finite, values, float("-inf")))
    # In units of the range, from its low end, nothing overflows or cancels.
    half_range = xp.where(high > low, high / 2 - low / 2, 1.0)
    places = xp.where(finite, (values / 2 - low / 2) / half_range, 0.0)
    unit = xp.maximum(xp.maximum(high, -low), 1e-30)
    spread = xp.sqrt(average(xp.square(places - average(places)))) * half_range * 2
    moments = xp.stack([low, high, average(values / unit) * unit, spread])
    bins = xp.clip(ops.cast(places * BINS, "int32"), 0, BINS - 1)
    histogram = ops.segment_sum(ops.cast(finite, "int32"), bins, BINS)
    kinds = [count(mask) for mask in (xp.isnan(values), xp.isinf(values), xp.equal(values, 0))]
    return moments, xp.concatenate(
        [ops.cast(each, "int32") for each in (xp.stack(kinds), histogram)]
    )


def summary(moments: NDArray[Any], counts: NDArray[Any]) -> Summary:
    return Summary.assembled(moments.tolist(), counts.tolist())

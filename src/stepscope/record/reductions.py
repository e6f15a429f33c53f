"""The numbers that a collection can keep in place of a tensor."""

import math
from collections.abc import Callable, Set

from stepscope.record.summary import Summary


def _finite(summary: Summary) -> int:
    return summary.size - summary.nans - summary.infinities


def _sum(summary: Summary) -> float:
    return summary.mean * _finite(summary) if _finite(summary) else 0.0


def _unless_broken(summary: Summary, norm: float) -> float:
    """A norm covers every value, as those of each step do."""
    return math.nan if summary.nans else math.inf if summary.infinities else norm


def _norm(summary: Summary) -> float:
    size = math.hypot(summary.mean, summary.std) if summary.size else 0.0
    return _unless_broken(summary, math.sqrt(summary.size) * size)


_OF_VALUES: dict[str, Callable[[Summary], float]] = {
    "mean": lambda summary: summary.mean,
    "std": lambda summary: summary.std,
    "min": lambda summary: summary.low,
    "max": lambda summary: summary.high,
    "sum": _sum,
    "norm": _norm,
    "zero_share": lambda summary: summary.zeros / summary.size if summary.size else math.nan,
}
_OF_MAGNITUDES: dict[str, Callable[[Summary], float]] = {
    **{f"abs_{name}": _OF_VALUES[name] for name in ("mean", "std", "min", "max")},
    "l1_norm": lambda summary: _unless_broken(summary, _sum(summary)),
}

REDUCTIONS = (*_OF_VALUES, *_OF_MAGNITUDES)


def needs_values(forms: Set[str]) -> bool:
    return "histogram" in forms or not forms.isdisjoint(_OF_VALUES)


def needs_magnitudes(forms: Set[str]) -> bool:
    return not forms.isdisjoint(_OF_MAGNITUDES)


def poolable(forms: frozenset[str]) -> frozenset[str]:
    """With all that a reader needs to pool these over shards: a deviation needs its mean."""
    return forms | {name.replace("std", "mean") for name in forms}


def reduce(forms: Set[str], values: Summary | None, magnitudes: Summary | None) -> dict[str, float]:
    """The reductions among ``forms``. Most leave NaN out, so its count always comes with them."""
    forms = forms | {"min", "max"} if "histogram" in forms else forms  # its edges
    results: dict[str, float] = {}
    for summary, table in (values, _OF_VALUES), (magnitudes, _OF_MAGNITUDES):
        if summary:
            results |= {
                name: reduction(summary) for name, reduction in table.items() if name in forms
            }
            results |= {"nan_count": summary.nans, "inf_count": summary.infinities}
    return results

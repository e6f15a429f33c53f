"""The statistics of a whole tensor, from those of its parts."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from stepscope.records import BINS, TensorStats

Part = Mapping[str, float]


def reductions(parts: Sequence[Part]) -> dict[str, float]:
    """Each part has its ``count``, ``nan_count`` and ``inf_count``, and a mean with each std."""
    with np.errstate(all="ignore"):
        return {name: _pool(name, parts) for name in parts[0]}


def _pool(name: str, parts: Sequence[Part]) -> float:
    operation = name.removeprefix("abs_")
    if operation in ("count", "nan_count", "inf_count", "sum", "l1_norm"):
        return sum(part[name] for part in parts)
    if operation == "norm":
        return math.sqrt(sum(part[name] * part[name] for part in parts))
    sizes = np.array([part["count"] if name == "zero_share" else _finite(part) for part in parts])
    values, weights = np.array([part[name] for part in parts])[sizes > 0], sizes[sizes > 0]
    if not values.size:
        return math.nan
    if operation in ("min", "max"):
        return float(getattr(values, operation)())
    if operation == "std":
        means = np.array([part[name.replace("std", "mean")] for part in parts])[sizes > 0]
        between = means - np.average(means, weights=weights)
        return math.sqrt(np.average(values**2 + between**2, weights=weights))
    return float(np.average(values, weights=weights))


def _finite(part: Part) -> float:
    return part["count"] - part["nan_count"] - part["inf_count"]


def histogram(parts: Sequence[Part], histograms: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Parts have bins of their own, so a value may land one bin away from where it belongs."""
    filled = [(part, counts) for part, counts in zip(parts, histograms, strict=True) if counts]
    if not filled:
        return ()
    low, high = min(part["min"] for part, _ in filled), max(part["max"] for part, _ in filled)
    edges = np.linspace(low, high, (BINS if low < high else 1) + 1)
    below = np.zeros(len(edges))
    for part, counts in filled:
        own_edges = np.linspace(part["min"], part["max"], len(counts) + 1)
        below += np.interp(edges, own_edges, np.cumsum([0, *counts]))
    below[0] = 0
    return tuple(np.diff(below.round()).astype(int).tolist())


def update_ratio(parts: Sequence[TensorStats]) -> float | None:
    """Each part counts by its norm after the update, which stands in for the one before it."""
    known = [(p.update_ratio, p) for p in parts if p.update_ratio is not None and p.count]
    if not known:
        return None
    norms = [math.sqrt(part.count) * math.hypot(part.mean, part.std) for _, part in known]
    changes = [ratio * norm for (ratio, _), norm in zip(known, norms, strict=True) if norm]
    return math.hypot(*changes) / math.hypot(*norms) if changes else max(r for r, _ in known)

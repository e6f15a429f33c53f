"""smdebug's reductions, in terms of those that the recorder keeps."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.compat.smdebug.core.reduction_config import ALLOWED_NORMS, ALLOWED_REDUCTIONS

KEYS = [prefix + name for prefix in ("", "abs_") for name in ALLOWED_REDUCTIONS + ALLOWED_NORMS]
PRODUCTS = frozenset({"prod", "abs_prod"})
"""The recorder has no such reduction, so each is saved as a tensor of its own."""

_FORMS = {
    "variance": "std",
    "abs_variance": "abs_std",
    **dict.fromkeys(["l1", "abs_l1", "abs_sum"], "l1_norm"),
    **dict.fromkeys(["l2", "abs_l2"], "norm"),
}
_UNBOUNDED = frozenset({"abs_max", "abs_mean", "l1_norm", "norm"})


def form_of(key: str) -> str:
    """What to ask the recorder for."""
    return _FORMS.get(key, key)


def stored(key: str, kept: Mapping[str, float]) -> float | None:
    """A reduction, from what smdebug or the recorder kept. ``None`` if it is not there."""
    form = form_of(key)
    if "nan_count" not in kept or key in PRODUCTS:
        return kept.get(key)
    if form not in kept:
        return None
    # The recorder leaves out what is not finite, which smdebug's users look for in the result.
    if kept["nan_count"] or (kept["inf_count"] and form != "abs_min"):
        return math.inf if form in _UNBOUNDED and not kept["nan_count"] else math.nan
    return kept[form] * kept[form] if key.endswith("variance") else kept[form]


def compute(key: str, values: NDArray[Any]) -> Any:
    """Norms are of the flattened values, and deviations divide by their number."""
    name = key.removeprefix("abs_")
    flat = values.ravel() if values.itemsize >= 4 else values.ravel().astype(np.float32)
    flat = flat if name == key else np.abs(flat)
    if name in ALLOWED_NORMS:
        return np.linalg.norm(flat, int(name[1]))
    return getattr(np, "var" if name == "variance" else name)(flat)

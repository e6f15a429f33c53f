"""A gradient that fades on its way to the first layers."""

from dataclasses import dataclass, field
from itertools import pairwise
from math import log10

import numpy as np

from stepscope.records import Finding, Record, Update
from stepscope.rules.once import OnceRule
from stepscope.rules.settings import Share
from stepscope.rules.skimming import Chunk

_INTERVAL = 5
_FEWEST_LAYERS = 4


@dataclass
class _Looks:
    updates: int = 0
    faded: list[tuple[int, float]] = field(default_factory=list)
    """Each look in a row at which it had faded: the step, and the ratio."""


@dataclass(kw_only=True)
class VanishingGradient(OnceRule):
    """The first layer's gradient is a tiny share of the largest, having shrunk layer by layer.

    One sudden drop is left alone, since that is what a layer that begins at zero makes.
    """

    observes = (Update,)
    ratio: Share = 1e-3
    patience: int = 20
    """For how many steps."""

    def __post_init__(self) -> None:
        self._looks: dict[str, _Looks] = {}

    def _look(self, record: Record) -> Finding | None:
        if not isinstance(record, Update) or record.outcome == "skipped":
            return None
        key = record.parameters[0].tag if record.parameters else ""
        looks = self._looks.get(key) or self._looks.setdefault(key, _Looks())
        looks.updates += 1
        if looks.updates % _INTERVAL != 1:
            return None
        norms: dict[str, float] = {}
        for parameter, norm in zip(record.parameters, record.gradient_norms.tolist(), strict=True):
            if 0 < norm < float("inf"):
                norms[parameter.layer] = max(norm, norms.get(parameter.layer, 0))
        if not self._fades([*norms.values()]):
            looks.faded.clear()
            return None
        first, largest = next(iter(norms)), max(norms, key=norms.__getitem__)
        looks.faded.append((record.step, norms[first] / norms[largest]))
        if (len(looks.faded) - 1) * _INTERVAL >= self.patience:
            step, ratio = looks.faded[0]
            return Finding(
                rule=self.name,
                step=step,
                layer=first,
                message=f"The gradient shrinks from layer to layer, until that of {first} is "
                f"{ratio:.1e} times that of {largest}.",
                advice="Add residual connections or normalisation, replace sigmoids with ReLU or "
                "GELU, or initialise for the activation that you use.",
                evidence={"ratio": ratio, "largest": largest},
            )
        return None

    def _passes_over(self, chunk: Chunk) -> bool:
        counted = []
        for block in chunk.updates:
            if (looks := self._looks.get(block.parameters[0].tag)) is None:
                return False
            norms = block.gradient_norms[~block.skipped]
            seen = norms[-looks.updates % _INTERVAL :: _INTERVAL].astype(float)
            if len({each.layer for each in block.parameters}) >= _FEWEST_LAYERS:
                # The first layer's norm is at least that of the first parameter which has one.
                first = seen[np.arange(len(seen)), (seen > 0).argmax(1)]
                if not (np.isfinite(seen).all() and (first > self.ratio * seen.max(1)).all()):
                    return False
            counted.append((looks, len(norms), len(seen)))
        for looks, updates, seen_count in counted:
            looks.updates += updates
            if seen_count:
                looks.faded.clear()
        return True

    def _fades(self, norms: list[float]) -> bool:
        if len(norms) < _FEWEST_LAYERS or norms[0] > self.ratio * max(norms):
            return False
        rises = [log10(b / a) for a, b in pairwise(norms[: norms.index(max(norms)) + 1])]
        gradual = sum(rises) - max(rises)
        return gradual > -log10(self.ratio) / 2 and gradual > sum(map(abs, rises)) / 3

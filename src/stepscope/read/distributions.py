"""Histograms from any writer, in one form."""

from typing import NamedTuple, Self

import numpy as np

from stepscope.read.downsample import Floats
from stepscope.records import HistogramData


class Distribution(NamedTuple):
    """A histogram at one step. It has one more edge than it has counts."""

    step: int
    edges: Floats
    counts: Floats

    @classmethod
    def of(cls, step: int, data: HistogramData) -> Self | None:
        """``None`` if it holds no finite value. Outer buckets end at the values in them."""
        size = min(len(data.limits), len(data.counts))
        edges = np.array([data.min, *data.limits[:size]], float).clip(data.min, data.max)
        counts = np.array(data.counts[:size], float)
        is_sound = np.isfinite(edges).all() and np.isfinite(counts).all() and counts.sum() > 0
        return cls(step, edges, counts) if is_sound else None

    def shares(self, edges: Floats) -> Floats:
        """The share of the values in each of other buckets, if they lie evenly in their own."""
        below = np.interp(edges, self.edges, np.cumsum([0, *self.counts]))
        if edges[0] <= self.edges[0]:
            below[0] = 0  # values that are all equal to the first edge
        shares: Floats = np.diff(below) / max(float(self.counts.sum()), 1e-300)
        return shares

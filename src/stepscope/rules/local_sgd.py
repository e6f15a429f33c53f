"""Telling ranks that average their weights at intervals from ranks that drift apart."""

import math

import numpy as np

from stepscope.rules.replicas import Norms

_ENOUGH = 20
_FORGOTTEN, _MOSTLY_KEPT = 0.4, 0.8
_UNLIKELY = math.log(0.05)


def is_averaged(differences: Norms) -> bool:
    """Whether, at regular steps, the difference between two ranks forgets what it was.

    Weights are measured before they are averaged, so it is never seen to vanish.
    """
    scales = np.linalg.norm(differences.astype(float), axis=0)
    even = differences[:, scales > 0] / scales[scales > 0]  # so that every parameter has a say
    before, after = even[:-1], even[1:]
    sizes = (before * before + after * after).sum(1)
    # 1 where the difference stays as it was, and about 0 where it begins afresh.
    kept = 2 * (before * after).sum(1) / np.maximum(sizes, np.finfo(float).tiny)
    if len(kept) >= _ENOUGH and kept.mean() < _FORGOTTEN:  # they average at every step
        return True
    # Copies that chase one optimum also forget at times, so the rhythm must be beyond chance.
    forgot = kept < _MOSTLY_KEPT
    for period in range(2, len(kept) // 3 + 1):
        phases = np.arange(len(kept)) % period
        hits, tries = np.bincount(phases, forgot), np.bincount(phases)
        best = np.argmax(hits / tries)
        if (rate := hits[best] / tries[best]) >= 0.7:
            chance = (forgot.sum() - hits[best] + 1) / (len(kept) - tries[best] + 2)
            ways = period * math.comb(tries[best], int(hits[best]))
            if rate > chance and math.log(ways) + hits[best] * math.log(chance) < _UNLIKELY:
                return True
    return False

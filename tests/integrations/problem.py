"""One small regression, trained by plain gradient descent, worked out by NumPy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

RATE, BATCH = 0.05, 16
_RANDOM = np.random.default_rng(0)
INITIAL = [_RANDOM.normal(0, 0.5, s).astype("f4") for s in [(4, 6), (6,), (6, 1), (1,)]]
_INPUTS = _RANDOM.normal(size=(40, BATCH, 4)).astype("f4")


class Step(NamedTuple):
    loss: float
    gradients: list
    weights: list
    """As the step left them."""


@dataclass
class Problem:
    steps: int = 8
    nan_at: int | None = None

    def batches(self):
        inputs = _INPUTS[: self.steps].copy()
        targets = np.sin(inputs).sum(-1, keepdims=True)
        if self.nan_at is not None:
            targets[self.nan_at, 0] = np.nan
        return list(zip(inputs, targets, strict=True))

    def rows(self):
        return [np.concatenate(each) for each in zip(*self.batches(), strict=True)]

    def solution(self):
        weights, steps = [each.astype(float) for each in INITIAL], []
        for inputs, targets in self.batches():
            w1, b1, w2, b2 = weights
            hidden = np.tanh(inputs @ w1 + b1)
            error = hidden @ w2 + b2 - targets
            out = 2 * error / BATCH
            inner = out @ w2.T * (1 - hidden**2)
            gradients = [inputs.T @ inner, inner.sum(0), hidden.T @ out, out.sum(0)]
            weights = [w - RATE * g for w, g in zip(weights, gradients, strict=True)]
            steps.append(Step(np.mean(error**2), gradients, weights))
        return steps

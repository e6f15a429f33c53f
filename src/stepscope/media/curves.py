"""Precision and recall at evenly spaced thresholds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepscope.media.arrays import as_array
from stepscope.records import PrCurveData

MAX_THRESHOLDS = 127  # as in torch


def pr_curve(labels: Any, predictions: Any, thresholds: int, weights: Any) -> PrCurveData:
    truth, scores = as_array(labels).astype(float).ravel(), as_array(predictions).ravel()
    if truth.size != scores.size:
        raise ValueError(f"there are {truth.size} labels and {scores.size} predictions")
    thresholds = min(thresholds, MAX_THRESHOLDS)
    weight = 1.0 if weights is None else as_array(weights).ravel()
    buckets = np.floor(scores * (thresholds - 1))
    valid = (buckets >= 0) & (buckets < thresholds)

    def at_or_above(amounts: Any) -> Any:
        counts = np.bincount(buckets[valid].astype(int), amounts[valid], thresholds)
        return counts[::-1].cumsum()[::-1]

    hits, false_alarms = at_or_above(truth * weight), at_or_above((1 - truth) * weight)
    precision = hits / np.maximum(hits + false_alarms, 1e-7)
    recall = hits / max(hits[0], 1e-7)
    rejections, misses = false_alarms[0] - false_alarms, hits[0] - hits
    return from_rows([hits, false_alarms, rejections, misses, precision, recall])


def from_rows(rows: Sequence[Any]) -> PrCurveData:
    table = np.stack([as_array(row).astype(float).ravel() for row in rows])
    return PrCurveData(*map(tuple, table.tolist()))

"""What a booster has learnt, under smdebug's names."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from stepscope.frameworks import xgboost as boosters

Named: TypeAlias = Iterator[tuple[str, Any]]


def metrics(history: Mapping[str, Mapping[str, Any]]) -> Named:
    for data, by_metric in history.items():
        for metric, values in by_metric.items():
            last = values[-1]  # cross-validation gives a mean and a deviation
            yield f"{data}-{metric}", last[0] if isinstance(last, tuple) else last


def hyperparameters(booster: Any, given: Mapping[str, Any]) -> Named:
    for key, value in given.items():
        yield f"hyperparameters/{key}", value if np.isscalar(value) else str(value)


def importances(booster: Any) -> Named:
    """Each kind adds up to 1. A feature that no tree has used is left out."""
    features = boosters.feature_names(booster)
    for kind, scores in boosters.importances(booster):
        for feature, score in zip(features, scores, strict=True):
            if np.any(score):
                yield f"{kind}/{feature}", score / scores.sum()


def trees(booster: Any) -> Named:
    if boosters.has_trees(booster):
        for column, values in booster.trees_to_dataframe().items():
            array = values.to_numpy()
            yield (
                f"trees/{column}",
                array if array.dtype.kind in "fiu" else np.array([*map(str, array)]),
            )


def shap(booster: Any, data: Any) -> Named:
    """The last column of the contributions is the bias, which is no feature's."""
    values = booster.copy().predict(data, pred_contribs=True)
    for position, feature in enumerate(boosters.feature_names(booster)):
        yield f"full_shap/{feature}", values[..., position]
        yield f"average_shap/{feature}", values[..., position].mean(axis=0)

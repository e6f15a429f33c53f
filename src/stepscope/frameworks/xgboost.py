"""What a booster has learnt, as arrays."""

import json
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import xgboost
from numpy.typing import NDArray

Arrays: TypeAlias = Iterator[tuple[str, NDArray[Any]]]

SHAP_ROWS = 500

_IMPORTANCES = ("weight", "gain", "cover", "total_gain", "total_cover")
_NODE_COLUMNS = {
    "left": "left_children",
    "right": "right_children",
    "feature": "split_indices",
    "value": "split_conditions",
    "missing_goes_left": "default_left",
    "gain": "loss_changes",
    "cover": "sum_hessian",
}


def as_matrix(data: Any) -> Any:
    if isinstance(data, xgboost.DMatrix):
        return data
    features, labels = data if isinstance(data, tuple) else (data, None)
    return xgboost.DMatrix(features, labels, enable_categorical=True)


def settings(booster: Any) -> dict[str, Any]:
    learner = json.loads(booster.save_config())["learner"]
    tree = learner["gradient_booster"].get("gbtree", learner["gradient_booster"])
    return {**learner["learner_train_param"], **tree.get("tree_train_param", {})}


def has_trees(booster: Any) -> bool:
    return bool(settings(booster)["booster"] != "gblinear")


def feature_names(booster: Any) -> list[str]:
    return list(booster.feature_names or (f"f{n}" for n in range(booster.num_features())))


def importances(booster: Any) -> Arrays:
    names = feature_names(booster)
    for kind in _IMPORTANCES if has_trees(booster) else _IMPORTANCES[:1]:
        scores = booster.get_score(importance_type=kind)
        yield f"feature_importance/{kind}", np.array([scores.get(name, 0.0) for name in names])


def trees(booster: Any, first_round: int) -> Arrays:
    """A column for each fact about the nodes of the trees from that round on."""
    if not has_trees(booster):
        return
    model = json.loads(booster[first_round:].save_raw("json"))["learner"]["gradient_booster"]
    grown = model.get("gbtree", model)["model"]["trees"]
    first_tree = len(grown) // (booster.num_boosted_rounds() - first_round) * first_round
    sizes = [len(tree["left_children"]) for tree in grown]
    yield "trees/tree", np.repeat(first_tree + np.arange(len(grown)), sizes)
    yield "trees/node", np.concatenate([np.arange(size) for size in sizes])
    for name, key in _NODE_COLUMNS.items():
        yield f"trees/{name}", np.concatenate([tree[key] for tree in grown])


def predictions(booster: Any, data: Any) -> Arrays:
    # A copy, since the booster's own caches its predictions, and training reads that cache.
    yield "predictions", booster.copy().predict(data)
    if len(labels := data.get_label()):
        yield (
            "labels",
            labels.reshape(data.num_row(), -1) if len(labels) > data.num_row() else labels,
        )


def shap(booster: Any, data: Any) -> Arrays:
    if (rows := data.num_row()) > SHAP_ROWS:
        data = data.slice(np.arange(SHAP_ROWS) * rows // SHAP_ROWS, allow_groups=True)
    values = booster.copy().predict(data, pred_contribs=True)
    yield "shap/values", values
    yield "shap/mean", values.mean(axis=0)
    yield "shap/mean_abs", np.abs(values).mean(axis=0)

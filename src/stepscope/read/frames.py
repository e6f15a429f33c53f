"""Runs as pandas frames."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from stepscope.formats.updates import UpdateBlock
from stepscope.read.contents import RunContents
from stepscope.read.history import History
from stepscope.read.series import Series
from stepscope.records import Flag, TensorStats

_KEY = ["step", "wall_time", "role", "tag", "layer"]
_STATS = [field.name for field in fields(TensorStats)]
_DTYPES = (
    dict.fromkeys([*_STATS, "norm"], "float64")
    | dict.fromkeys(["role", "tag", "layer", "histogram"], "object")
    | {"step": "int64", "skipped": "bool"}
)


def scalars(runs: Sequence[RunContents], history: History) -> pd.DataFrame:
    found = {(run.name, tag): run.series(tag, history) for run in runs for tag in run.tags()}
    found = {key: series for key, series in found.items() if len(series.steps)}
    names, tags, parts = [key[0] for key in found], [key[1] for key in found], [*found.values()]
    lengths = [len(part.steps) for part in parts]
    points = Series.join(parts)
    return pd.DataFrame(
        {
            "run": pd.Categorical(names).repeat(lengths),
            "tag": pd.Categorical(tags).repeat(lengths),
            "step": points.steps,
            "wall_time": points.wall_times,
            "value": points.values,
        },
        copy=False,
    )


def stats(run: RunContents, layer: str | None, history: History) -> pd.DataFrame:
    blocks = [block for blocks in run.updates(history) for block in blocks]
    norms = _frame([_norms(block, role, layer) for block in blocks for role in _ROLES], _NORMS)
    rows = [row for row in run.rows(TensorStats, history) if _within(row.layer, layer)]
    scheduled = _frame([{name: [getattr(row, name) for row in rows] for name in _STATS}], _STATS)
    # An outer merge would sort by name, and lose the model's order.
    is_output = scheduled["role"] == "output"
    parameters = norms.merge(scheduled[~is_output], on=_KEY, how="left")
    outputs = scheduled[is_output]
    outputs = outputs.assign(
        norm=np.sqrt(outputs["count"]) * np.hypot(outputs["mean"], outputs["std"]),
        skipped=outputs["wall_time"].isin(norms.loc[norms["skipped"], "wall_time"]),
    )
    outputs["norm"] = outputs["norm"].mask(outputs["inf_count"] > 0, np.inf)
    outputs["norm"] = outputs["norm"].mask(outputs["nan_count"] > 0, np.nan)
    frame = pd.concat([parameters, outputs]) if len(outputs) else parameters
    return frame.sort_values("wall_time", kind="stable", ignore_index=True)


_ROLES = ("weight", "gradient")
_NORMS = [*_KEY, "skipped", "norm"]


def _norms(block: UpdateBlock, role: str, layer: str | None) -> dict[str, Any]:
    wanted = np.array([_within(parameter.layer, layer) for parameter in block.parameters])
    present = (block.flags & Flag.HAS_GRADIENT > 0) | (role == "weight")
    rows, columns = np.nonzero(present & wanted)
    tags, layers = np.array(block.parameters, dtype=object).T
    return {
        "step": block.steps[rows],
        "wall_time": block.wall_times[rows],
        "role": np.full(len(rows), role, dtype=object),
        "tag": tags[columns],
        "layer": layers[columns],
        "skipped": block.skipped[rows],
        "norm": (block.weight_norms if role == "weight" else block.gradient_norms)[rows, columns],
    }


def _frame(parts: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    frames = [
        pd.DataFrame({name: pd.Series(part[name], dtype=_DTYPES[name]) for name in columns})
        for part in parts or [{name: [] for name in columns}]
    ]
    return pd.concat(frames, ignore_index=True)


def _within(layer: str, ancestor: str | None) -> bool:
    return not ancestor or layer == ancestor or layer.startswith(f"{ancestor}.")

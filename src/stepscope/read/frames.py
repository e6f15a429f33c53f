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
    # Filled a series at a time, so that no third copy of the points is ever held.
    room = sum(run.count_points() for run in runs)
    columns = Series(np.empty(room, np.int64), np.empty(room), np.empty(room))
    names, tags, lengths, end = [], [], [], 0
    for run in runs:
        for tag in run.tags():
            series = run.series(tag, history)
            if length := len(series.steps):
                for column, values in zip(columns, series, strict=True):
                    column[end : end + length] = values
                names.append(run.name)
                tags.append(tag)
                lengths.append(length)
                end += length
    return pd.DataFrame(
        {
            "run": pd.Categorical(names).repeat(lengths),
            "tag": pd.Categorical(tags).repeat(lengths),
            "step": columns.steps[:end],
            "wall_time": columns.wall_times[:end],
            "value": columns.values[:end],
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

"""Every layer's gradient norm over a run."""

import math
from collections.abc import Iterable

import numpy as np

from stepscope.charts.figure import ALARM, Figure, finding_lines, label, numbers
from stepscope.read.downsample import LayerGrid
from stepscope.records import Finding

_ROW_PIXELS = 16
_AXIS_PIXELS = 60
_MAX_PIXELS = 1200


def gradient_heatmap(grid: LayerGrid, findings: Iterable[Finding]) -> Figure:
    """Colour is the norm on a logarithmic scale, red is not finite, and blank is no gradient."""
    with np.errstate(divide="ignore"):
        exponents = np.log10(grid.norms)
    positive = exponents[np.isfinite(exponents)]
    # The last steps before a divergence would otherwise squeeze the run into one colour.
    low, high = np.percentile(positive, [0.5, 99.5]) if positive.size else (-1.0, 0.0)
    low, high = math.floor(low), max(math.ceil(high), math.floor(low) + 1)
    ticks = list(range(low, high + 1, max(1, (high - low) // 6)))
    axes = {
        "type": "heatmap",
        "x": grid.steps.tolist(),
        "y": [label(layer or "(model)") for layer in grid.layers],
        "hoverongaps": False,
    }
    data = [
        axes
        | {
            "z": numbers(np.clip(exponents, low, high).round(3)),
            "customdata": numbers(grid.norms),
            "zmin": low,
            "zmax": high,
            "colorscale": "Viridis",
            "colorbar": {
                "tickvals": ticks,
                "ticktext": [f"{10.0**tick:g}" for tick in ticks],
                "thickness": 10,
                "outlinewidth": 0,
                "len": 1,
            },
            "hovertemplate": "%{y}<br>step %{x}: %{customdata:.4~g}<extra></extra>",
        }
    ]
    if grid.non_finite.any():
        data.append(
            axes
            | {
                "z": numbers(np.where(grid.non_finite, 1.0, np.nan)),
                "colorscale": [[0, ALARM], [1, ALARM]],
                "opacity": 0.6,
                "showscale": False,
                "hovertemplate": "%{y}<br>step %{x}: not finite<extra></extra>",
            }
        )
    layout = {
        "height": min(_MAX_PIXELS, max(180, _AXIS_PIXELS + _ROW_PIXELS * len(grid.layers))),
        "xaxis": {"title": {"text": "step"}, "showgrid": False},
        "yaxis": {"type": "category", "autorange": "reversed", "showgrid": False},
        "shapes": finding_lines(findings),
    }
    return {"data": data, "layout": layout}

"""One tag's curve in several runs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stepscope.charts.figure import ALARM, Figure, finding_lines, label, numbers
from stepscope.read.downsample import envelope
from stepscope.read.series import Series
from stepscope.records import Finding

_FEW_POINTS = 30


class Curve(NamedTuple):
    run: str
    colour: str
    series: Series


def scalar_figure(curves: Iterable[Curve], findings: Iterable[Finding], width: int) -> Figure:
    """Lines that keep every extreme, with a cross along the top for what is not finite."""
    lines, crosses = [], []
    for run, colour, series in curves:
        shown = envelope(series, width)
        lines.append(
            {
                "type": "scatter",
                "mode": "lines+markers" if len(shown.steps) <= _FEW_POINTS else "lines",
                "name": label(run),
                "x": shown.steps.tolist(),
                "y": numbers(shown.values),
                "line": {"color": colour, "width": 1.5},
                "marker": {"size": 5},
                "hovertemplate": "%{y:.6~g}",
            }
        )
        bad = shown.select(~np.isfinite(shown.values))
        if len(bad.steps):
            bad = bad.select(np.arange(0, len(bad.steps), -(-len(bad.steps) // _FEW_POINTS)))
            crosses.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": label(run),
                    "x": bad.steps.tolist(),
                    "y": [0.98] * len(bad.steps),
                    "yaxis": "y2",
                    "text": ["NaN" if np.isnan(value) else str(value) for value in bad.values],
                    "marker": {
                        "symbol": "x-thin",
                        "size": 6,
                        "line": {"color": ALARM, "width": 1.5},
                    },
                    "hovertemplate": "%{text}",
                }
            )
    layout = {
        "showlegend": False,
        "hovermode": "x unified",
        "hoverlabel": {"namelength": -1},
        "xaxis": {"title": {"text": "step"}},
        "yaxis": {"exponentformat": "e"},
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
        "shapes": finding_lines(findings),
    }
    return {"data": lines + crosses, "layout": layout}

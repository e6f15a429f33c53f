import json
import math

import numpy as np
import plotly.graph_objects as go

from stepscope import Finding
from stepscope.charts.layers import gradient_heatmap
from stepscope.charts.scalars import Curve, scalar_figure
from stepscope.read.downsample import LayerGrid
from stepscope.read.series import Series

FINDINGS = [Finding(rule="a", message="", step=1), Finding(rule="b", message="", severity="info")]


def validated(figure):
    """Through strict JSON, and through Plotly's own schema."""
    return go.Figure(json.loads(json.dumps(figure, allow_nan=False)))


def test_non_finite_points_are_gaps_with_a_mark():
    series = Series(np.arange(4), np.zeros(4), np.array([1, math.nan, math.inf, 2]))
    figure = validated(scalar_figure([Curve("<b>a</b>", "blue", series)], FINDINGS, 100))
    line, marks = figure.data
    assert (line.y, marks.x, marks.text) == ((1, None, None, 2), (1, 2), ("NaN", "inf"))
    assert line.name == "&lt;b&gt;a&lt;/b&gt;"
    assert [shape.x0 for shape in figure.layout.shapes] == [1]


def test_the_heatmap_tells_zero_from_missing_from_non_finite():
    norms = np.array([[0.01, 0.0], [math.nan, 100.0]])
    bad = np.array([[False, False], [False, True]])
    values, alarms = validated(
        gradient_heatmap(LayerGrid(["", "0"], np.arange(2), norms, bad), [])
    ).data
    assert values.y == ("(model)", "0")
    assert list(values.z) == [[-2, -2], [None, 2]]
    assert list(alarms.z) == [[None, None], [None, 1]]

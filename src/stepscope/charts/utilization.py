"""How busy each device was, over time."""

from collections.abc import Mapping

import numpy as np

from stepscope.charts.figure import Figure, label, numbers
from stepscope.charts.panels import axis
from stepscope.read.series import Series

TIME_TITLE = "seconds since the start"

_ROW_PIXELS, _AXIS_PIXELS, _MAX_PIXELS = 18, 60, 1200


def utilization_heatmap(rows: Mapping[str, Series], origin: float, width: int) -> Figure:
    """Percentages, with a row for each device. A cell is the mean of its samples, or blank."""
    times = [series.wall_times - origin for series in rows.values()]
    first, last = min(each.min() for each in times), max(each.max() for each in times)
    usual = max((float(np.median(np.diff(each))) for each in times if len(each) > 1), default=1.0)
    # With a column for each sample, the jitter of their times would leave some empty.
    seconds = max((last - first) / max(width // 3, 1), usual, 1e-3)
    count = round((last - first) / seconds) + 1
    cells = np.full((len(rows), count), np.nan)
    for row, (when, series) in enumerate(zip(times, rows.values(), strict=True)):
        is_known = np.isfinite(series.values)
        columns = np.rint((when[is_known] - first) / seconds).astype(int)
        sums, counts = (np.bincount(columns, x, count) for x in (series.values[is_known], None))
        np.divide(sums, counts, out=cells[row], where=counts > 0)
        holes = np.flatnonzero((counts[1:-1] == 0) & (counts[:-2] > 0) & (counts[2:] > 0)) + 1
        cells[row, holes] = cells[row, holes + 1]  # a sample covers the time before it
    heatmap = {
        "type": "heatmap",
        "x": (first + seconds * np.arange(count)).round(3).tolist(),
        "y": [*map(label, rows)],
        "z": numbers(cells.round(1)),
        "zmin": 0,
        "zmax": 100,
        "ygap": 1 if len(rows) * _ROW_PIXELS < _MAX_PIXELS else 0,
        "colorscale": "Viridis",
        "colorbar": {"ticksuffix": "%", "tickvals": [0, 50, 100], "thickness": 10, "len": 1}
        | {"outlinewidth": 0, "ypad": 0},
        "hoverongaps": False,
        "hovertemplate": "%{y} at %{x} s: %{z}%<extra></extra>",
    }
    layout = {
        "height": min(_AXIS_PIXELS + _ROW_PIXELS * max(len(rows), 4), _MAX_PIXELS),
        "xaxis": axis(TIME_TITLE, showgrid=False),
        "yaxis": {"type": "category", "autorange": "reversed", "showgrid": False},
    }
    return {"data": [heatmap], "layout": layout}

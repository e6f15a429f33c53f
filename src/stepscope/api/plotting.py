"""``stepscope.plot``."""

from typing import Any

import plotly.graph_objects as go

from stepscope.api.reading import load
from stepscope.charts import performance
from stepscope.charts.page import TEMPLATE
from stepscope.errors import ConfigError, NotFoundError
from stepscope.read.run import Run
from stepscope.read.timing import timing_of
from stepscope.rules.settings import hint
from stepscope.storage.uris import Uri


def plot(
    run: Run | Uri,
    chart: str = "timeline",
    *,
    rank: int | None = None,
    during: tuple[float, float] | None = None,
) -> Any:
    """A Plotly figure of where a run's time went. It shows in Jupyter, and has ``write_html``.

    Args:
        run: A loaded run, or where it is.
        chart: ``timeline``, ``ranks``, ``phases``, ``step_time``, ``step_histograms``,
            ``utilization`` or ``metric_histograms``.
        rank: Draw only this rank's steps and spans.
        during: For the timeline, the first and last second to draw, counted from the run's start.
    """
    if chart not in performance.FIGURES:
        raise ConfigError(f"There is no chart named {chart!r}. {hint(chart, performance.FIGURES)}")
    if during and not (chart == "timeline" and during[0] < during[1]):
        raise ConfigError("during is for the timeline, and must be a first second and a later one.")
    run = run if isinstance(run, Run) else load(run)
    timing = timing_of(run._contents)
    timing = timing if rank is None else timing.of_rank(rank)
    figure = performance.timeline(timing, during) if during else performance.FIGURES[chart](timing)
    if figure is None:
        who = run.uri if rank is None else f"rank {rank} of {run.uri}"
        raise NotFoundError(f"Cannot draw {chart}: {who} has recorded nothing for it.")
    return go.Figure(figure["data"], {"template": TEMPLATE, "height": 320, **figure["layout"]})

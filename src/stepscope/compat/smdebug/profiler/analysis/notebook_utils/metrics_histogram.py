"""How the samples of each system metric are spread."""

from collections.abc import Iterable, Sequence

from stepscope.charts.figure import Figure
from stepscope.charts.histograms import Sample, histograms
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.system_chart import (
    SystemChart,
    SystemMetrics,
)
from stepscope.compat.smdebug.profiler.system_metrics_reader import (
    SystemMetricsReader,
    SystemProfilerEvent,
)


class MetricsHistogram(SystemChart):
    """One histogram for each dimension, host and device. Times are in microseconds."""

    def __init__(self, metrics_reader: SystemMetricsReader) -> None:
        super().__init__(metrics_reader)
        self.metrics_reader = metrics_reader

    def plot(
        self,
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Sequence[str] = [".*"],
        select_events: Sequence[str] = [".*"],
        show_workers: bool = True,
    ) -> None:
        self._select(starttime, select_dimensions, select_events, show_workers)
        self._load(endtime)
        self.create_plot()

    def clear(self) -> None:
        """Forget the samples so far, so that ``update_data`` draws only later ones."""
        ends = (points[-1, 0] * 1e6 + 1 for points in self._points())
        self._start, self.system_metrics = max(ends, default=self._start), {}

    def preprocess_system_metrics(
        self,
        all_events: Iterable[SystemProfilerEvent] = [],
        system_metrics: SystemMetrics = {},  # noqa: B006 (it is only read)
    ) -> SystemMetrics:
        return super().preprocess_system_metrics(all_events, system_metrics)

    def _figure(self) -> Figure | None:
        samples = [Sample(line.title, line.unit, line.points[:, 1]) for line in self._lines()]
        return histograms(samples, "samples") if samples else None

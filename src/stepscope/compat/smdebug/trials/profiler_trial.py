"""What ``create_trial(profiler=True)`` returns."""

import os

from stepscope.compat.smdebug.exceptions import NoMoreProfilerData
from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import TraceEvent
from stepscope.compat.smdebug.profiler.job import ProfiledJob
from stepscope.compat.smdebug.profiler.system_metrics_reader import SystemProfilerEvent
from stepscope.storage.uris import Uri


class ProfilerTrial:
    """A job's system metrics and timelines. Times are in microseconds since the epoch."""

    def __init__(
        self,
        name: str,
        trial_dir: Uri,
        output_dir: str = "/opt/ml/processing/outputs/",
        *,
        patience: float | None = None,
    ) -> None:
        self.name, self.path, self.output_dir = name, os.fspath(trial_dir), output_dir
        self._job = ProfiledJob([trial_dir], patience).require_run()
        self.system_metrics_reader = self._job.system
        self.framework_metrics_reader = self._job.framework

    @property
    def first_timestamp(self) -> int:
        """0 until something has been recorded."""
        if not self._job.first_timestamp:
            self._job.refresh()
        return self._job.first_timestamp

    def get_latest_timestamp(self) -> int:
        """How far both kinds of metrics have come, or the one that there is."""
        self._job.refresh()
        return min(self._latest(), default=0)

    def job_finished(self) -> bool:
        """Whether the job is over, however it ended."""
        self._job.refresh()
        return self._job.is_over

    def wait_for_data(self, end_time: float, start_time: float) -> None:
        """Wait for the metrics to reach a time. Raises if the job is over before ``start_time``."""
        if not self._job.wait_until(lambda: min(self._latest(), default=0) >= end_time):
            last = self._job.system._channels(start_time, float("inf"))
            if not last and start_time >= max(self._latest(), default=0):
                raise NoMoreProfilerData(end_time)

    def get_system_metrics(self, start_time: float, end_time: float) -> list[SystemProfilerEvent]:
        return self.system_metrics_reader.get_events(start_time, end_time)

    def get_framework_metrics(self, start_time: float, end_time: float) -> list[TraceEvent]:
        return self.framework_metrics_reader.get_events(start_time, end_time)

    def __repr__(self) -> str:
        return f"<ProfilerTrial {self.name!r} at {self.path!r}>"

    def _latest(self) -> list[int]:
        readers = self._job.system, self._job.framework
        return [*filter(None, (each.get_timestamp_of_latest_available_file() for each in readers))]

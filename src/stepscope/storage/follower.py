"""Passing over a growing logdir again and again, in the background."""

import threading
from collections.abc import Callable

from stepscope.errors import NotFoundError, StepscopeError, describe
from stepscope.notices import notify
from stepscope.storage import settings


class Follower(threading.Thread):
    """Calls ``make_pass(last)`` until ``stopping`` is set, and once more. It outlasts failures."""

    def __init__(self, task: str, make_pass: Callable[[bool], None], interval: float) -> None:
        super().__init__(name=f"stepscope-{task}", daemon=True)
        self.stopping = threading.Event()
        self.error: Exception | None = None
        """Why the latest pass failed, if it did."""
        self._task, self._make_pass = task, make_pass
        self._longest = settings.upload_interval()
        self._interval = min(interval, self._longest)

    def run(self) -> None:
        pause, last = 0.0, False
        while not last:
            last = self.stopping.wait(pause)
            try:
                self._make_pass(last)
                pause, self.error = self._interval, None
            except NotFoundError as error:
                pause = self._interval  # the job has not written anything yet
                if last:
                    self.error = error
                    notify(error)
            except Exception as error:
                if last or not self.error:
                    why = str(error) if isinstance(error, StepscopeError) else describe(error)
                    notify(f"{why} {f'Run {self._task} again to finish.' if last else 'Retrying.'}")
                pause, self.error = min(max(2 * pause, self._interval), self._longest), error

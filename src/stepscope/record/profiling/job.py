"""The processes of this job on this host."""

import multiprocessing
import os
import time
from contextlib import suppress

import psutil

from stepscope.record.profiling.cgroups import Container, allowed_cores

# Finding children means reading every process of the machine, so it is done seldom, and on a
# crowded one more seldom still: after this many times as long as it took.
_CENSUS_INTERVAL, _USUAL_REST, _SHORT_REST = 5.0, 1000, 100


class JobProcesses:
    """The ranks' launcher, or else this process, and all that descend from it."""

    def __init__(self, *, has_ranks: bool) -> None:
        is_launched = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process()
        self._root = psutil.Process(os.getppid() if has_ranks and is_launched else os.getpid())
        self._processes: dict[int, psutil.Process] = {}
        self._cpu_seconds: dict[int, float] = {}
        self._due = self._due_if_changed = 0.0
        self.cores: list[int] = []
        """Those that any of them may run on."""

    @property
    def pids(self) -> set[int]:
        return set(self._processes)

    def count(self) -> bool:
        """Look for new ones, if it is time to."""
        if (now := time.monotonic()) < self._due:
            return False
        began, found = time.thread_time(), [psutil.Process()]
        with suppress(psutil.Error):
            found += [self._root, *self._root.children(recursive=True)]
        self._processes = {each.pid: each for each in found}
        self.cores = sorted({core for each in found for core in allowed_cores(each)})
        cost = time.thread_time() - began
        self._due = now + max(_CENSUS_INTERVAL, _USUAL_REST * cost)
        self._due_if_changed = now + _SHORT_REST * cost
        return True

    def read(self) -> tuple[float, float]:
        """The CPU seconds used since the last call, and the resident bytes that are in no file."""
        before, self._cpu_seconds, memory = self._cpu_seconds, {}, 0
        for pid, process in list(self._processes.items()):
            try:
                self._cpu_seconds[pid] = sum(process.cpu_times()[:2])
                held = process.memory_info()
                memory += held.rss - getattr(held, "shared", 0)  # mapped data can be dropped
            except psutil.Error:
                del self._processes[pid]
                self._due = self._due_if_changed  # a loader's workers are replaced at each epoch
        return sum(now - before.get(pid, now) for pid, now in self._cpu_seconds.items()), memory


def cores_of_this_rank() -> float:
    """Its share of those that the host's ranks have between them."""
    allowed, everything = len(allowed_cores(psutil.Process())), os.cpu_count() or 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    sharing = max(int(ranks), 1) if ranks.isdecimal() else 1
    return min(Container().cores(everything) / sharing, allowed)

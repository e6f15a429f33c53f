"""Deep windows: the framework's profiler and Python's, over a few steps."""

import cProfile
import gzip
import marshal
import shutil
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, TypeAlias

from stepscope.errors import StepscopeError, describe
from stepscope.formats import layout, profiles
from stepscope.formats.profiles import Function, Request, Window
from stepscope.notices import notify
from stepscope.storage.outbox import Outbox

StartTrace: TypeAlias = Callable[[Path], Callable[[], dict[str, Path]]]
"""Starts a framework's profiler on a folder. What it returns stops it, and gives its files by the
suffix that each should have."""

_FUNCTIONS_KEPT = 50


class _Taking:
    """One window, from when it begins until it is stored."""

    def __init__(self, request: Request, rank: int, step: int, start_trace: StartTrace) -> None:
        self.request, self.thread = request, threading.get_ident()
        self._folder = Path(tempfile.mkdtemp(prefix="stepscope-profile-"))
        self._stop_trace: Callable[[], dict[str, Path]] = dict
        self._traces: dict[str, Path] = {}
        self._python: cProfile.Profile | None = None
        self.window = Window(
            name=request.name, rank=rank, first_step=step, last_step=step, start=0, end=0
        )
        if request.framework:
            with self._noting("the framework's trace"):
                self._stop_trace = start_trace(self._folder)
        if request.python:
            with self._noting("the Python profile"):
                self._python = _start_python()
        self.window.start = time.time()  # a profiler may take seconds to start

    def is_over(self, next_step: int) -> bool:
        steps, seconds = next_step - self.window.first_step, time.time() - self.window.start
        return steps >= self.request.steps or seconds >= self.request.seconds

    def stop(self, next_step: int) -> None:
        self.window.end = time.time()
        self.window.last_step = max(next_step - 1, self.window.first_step)
        if self._python:
            self._python.disable()
        with self._noting("the framework's trace"):
            self._traces = self._stop_trace()

    def store(self, outbox: Outbox, writer: str) -> None:
        """The index goes last, so that it lists only what has arrived."""
        window = self.window

        def put(path: str, data: bytes | memoryview) -> None:
            outbox.put(path, data)
            window.files.append(path)

        for suffix, file in self._traces.items():
            with self._noting("the framework's trace"):
                name = f"step-{window.first_step}.{suffix}"  # two may begin in one second
                put(layout.trace_path(writer, window.start, name), _contents(file, suffix))
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._python:
            with self._noting("the Python profile"):
                self._python.snapshot_stats()
                window.functions = _costliest(self._python.stats)
                path = layout.window_path(writer, window.name, "pstats")
                put(path, marshal.dumps(self._python.stats))
        outbox.put(layout.window_path(writer, window.name, "json"), profiles.encode(window))

    @contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = str(error) if isinstance(error, StepscopeError) else describe(error)
            self.window.notes.append(f"Could not take {what}: {why.rstrip('.')}.")
            notify(f"could not take {what}: {why.rstrip('.')}. Training goes on.")


class Windows:
    """Takes one window at a time. A profiler starts and stops on the training thread."""

    def __init__(
        self, requests: Iterable[Request], outbox: Outbox, writer: str, start_trace: StartTrace
    ) -> None:
        self.waiting = list(requests)
        self._outbox, self._writer, self._start_trace = outbox, writer, start_trace
        self.open: _Taking | None = None
        self._unstored: deque[Callable[[], None]] = deque()

    def between_steps(self, next_step: int) -> bool:
        """Whether the next step is slowed by a window, or by the end of one."""
        if not self.open:
            return self._begin(next_step)
        if self.open.thread == threading.get_ident() and self.open.is_over(next_step):
            # No other may begin here. This is inside the optimizer's own range, and torch writes
            # to freed memory when a range begins under one profiler and ends under the next.
            self.close(next_step)
        return True

    def exchange(self, old: Sequence[Request], new: Sequence[Request]) -> None:
        for request in filter(self.waiting.__contains__, old):
            self.waiting.remove(request)
        self.waiting += new
        if self.open and self.open.request in old:
            self.open.request = replace(self.open.request, steps=1)

    def close(self, next_step: int) -> None:
        if taking := self.open:
            self.open = None
            taking.stop(next_step)
            self._unstored.append(partial(taking.store, self._outbox, self._writer))

    def store(self) -> None:
        """On the background thread."""
        while self._unstored:
            self._unstored.popleft()()

    def _begin(self, step: int) -> bool:
        now = time.time()
        for request in self.waiting:
            if step >= request.first_step and now >= request.not_before:
                self.waiting.remove(request)
                rank = layout.rank_of(self._writer)
                self.open = _Taking(request, rank, step, self._start_trace)
                return True
        return False


def _start_python() -> cProfile.Profile:
    if sys.getprofile():
        raise StepscopeError("the job is running a profiler of its own")
    profile = cProfile.Profile()
    profile.enable()
    return profile


def _contents(file: Path, suffix: str) -> bytes | memoryview:
    if file.suffix == ".gz" or not suffix.endswith(".gz"):
        return file.read_bytes()
    packed = BytesIO()
    with file.open("rb") as plain, gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=3) as out:
        shutil.copyfileobj(plain, out)
    return packed.getbuffer()


def _costliest(stats: dict[tuple[str, int, str], Any]) -> list[Function]:
    functions = (
        Function(f"{name} ({file}:{line})" if line else name, calls, own, total)
        for (file, line, name), (_, calls, own, total, _) in stats.items()
    )
    return sorted(functions, key=lambda each: -each.own_seconds)[:_FUNCTIONS_KEPT]

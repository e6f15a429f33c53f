"""A training loop that logs known values, and brings on the faults that belong to its steps."""

import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager, suppress

import stepscope
from benchmarks.faults.journal import TENSOR_INTERVAL, tensor_of
from benchmarks.faults.world import Bucket
from stepscope.errors import StorageError

CHILD_STEPS = 30


class PlannedError(Exception):
    pass


def fork(action, *args):
    """Returns the child's id. It exits with 1 if anything that was not planned is raised."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        with suppress(SystemExit, PlannedError):
            action(*args)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


class Job:
    def __init__(self, attempt, journal, children, disk, curtain, is_working):
        """An idle child waits to read ``curtain``. All others hold ``is_working`` open."""
        self._attempt, self._journal, self._children = attempt, journal, iter(children)
        self._disk, self._curtain, self._is_working = disk, curtain, is_working

    def run(self, uri, restart):
        attempt, journal = self._attempt, self._journal
        if attempt.room is not None:
            self._fill(attempt.room)
        try:
            with self._timed("longest_wait"):
                self._recorder = recorder = stepscope.start(uri, config={"lr": 0.1}, **restart)
        except StorageError:
            journal.was_refused = True
            return
        journal.first_step, journal.has_started = recorder._writer.clock.step, True
        if attempt.ending == "sigterm_exit":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        elif attempt.ending == "sigterm_close":
            signal.signal(signal.SIGTERM, self._close_and_leave)
        try:
            self._train()
        except (SystemExit, PlannedError) as error:
            self._close(error)
        else:
            self._close(None)

    def _train(self):
        for index in range(self._attempt.steps):
            for event in self._attempt.events:
                if event.index == index:
                    self._act(event)
            self._step("count", index, None)
            time.sleep(self._attempt.pause)
        if self._attempt.ending == "exception":
            raise PlannedError

    def _step(self, tag, index, step):
        journal, value = self._journal, self._journal.value(index)
        journal.begun = index + 1
        with self._timed("longest_log"):
            self._recorder.log({tag: value}, step)
            if tag == "count" and index % TENSOR_INTERVAL == 0:
                self._recorder.save_tensor("tensor", tensor_of(value))
        journal.times[index], journal.logged = time.monotonic(), index + 1

    def _act(self, event):
        if event.kind == "flush":
            with self._making_safe():
                self._recorder.flush()
        elif event.kind == "weather":
            Bucket.set_weather(event.detail)
        elif event.kind == "disk":
            self._fill(event.detail)
        else:
            fork(self._be_child, event.detail, next(self._children))

    def _be_child(self, role, journal):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if role == "idles":
            os.close(self._is_working)
            os.read(self._curtain, 1)
            return
        journal.first_step = self._journal.first_step + max(self._journal.logged - 1, 0)
        self._journal = journal
        for index in range(CHILD_STEPS):
            self._step(f"child/{journal.number}", index, journal.first_step + index)
            if index == CHILD_STEPS // 2:
                with self._making_safe():
                    self._recorder.flush()
        if role == "is_killed":
            os.kill(os.getpid(), signal.SIGKILL)
        self._close(None)

    def _fill(self, room):
        if room is not None:
            self._journal.filled_at = self._journal.filled_at or time.monotonic()
            self._journal.is_disk_full = True
        self._disk.leave(room)
        self._journal.is_disk_full = room is not None

    def _close(self, error):
        with self._making_safe():
            self._recorder.__exit__(type(error), error, None)
        self._journal.has_closed = True

    def _close_and_leave(self, *_):
        self._close(None)
        os._exit(0)

    @contextmanager
    def _making_safe(self):
        logged = self._journal.logged
        with self._timed("longest_wait"):
            yield
        if not self._journal.is_disk_full:
            self._journal.safe = logged

    @contextmanager
    def _timed(self, field):
        began = time.monotonic()
        yield
        setattr(self._journal, field, max(getattr(self._journal, field), time.monotonic() - began))

"""Recording a PyTorch script that does not mention stepscope, as ``stepscope run`` does.

A job's ``sitecustomize`` calls this when the script makes an optimizer or a TensorBoard writer.
"""

import linecache
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path, PurePosixPath
from typing import Any

from stepscope.api.job_run import LEFT_TO_SCRIPT, claim, job_output
from stepscope.api.summary_writer import SummaryWriter
from stepscope.errors import describe
from stepscope.formats.framing import frame
from stepscope.formats.layout import rank_prefix
from stepscope.frameworks.ranks import this_rank
from stepscope.frameworks.torch.discovery import Discovery, steps_taken
from stepscope.notices import could_not
from stepscope.record.recorder import Recorder
from stepscope.storage.uris import is_remote


class AutologSession:
    """The run that records an unchanged script.

    It starts with the first model, as only then is the rank known.
    """

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.last_opened = 0.0
        """When an event file was last begun without the recorder."""
        self.lent: Recorder | None = None
        """The recorder of a callback that the script did not ask for, while it is training."""
        self.is_logged: Callable[[str], bool] = lambda tag: False
        """Whether that callback records a tag itself."""
        self._later: Recorder | None = None
        """The run of a model that trains after the first, as in a sweep."""
        self._discovery: Discovery | None = None
        self._has_callbacks = False

    def hand_over_to_callbacks(self) -> bool:
        """False if the script is being recorded already, by itself or from here."""
        if not self._has_callbacks and "stepscope.api.recording" not in sys.modules:
            self._has_callbacks = True
            self._give_way()
        return self._has_callbacks

    def wait_for_next_second(self) -> None:
        """TensorBoard follows only a folder's last file, and names tell the time in seconds."""
        time.sleep(max(int(self.last_opened) + 1 - time.time(), 0))

    def optimizer_made(self, optimizer: Any) -> None:
        self._discovery = self._discovery or Discovery(self)
        self._discovery.add(optimizer)

    def watch(self, model: object, optimizer: Any) -> None:
        if self.recorder is None and _records_itself():
            claim(LEFT_TO_SCRIPT)
            self._give_way()
            return
        self.recorder = self.recorder or self._start(steps_taken(optimizer))
        self.recorder.watch(model, optimizer)

    def watch_later(self, model: object, optimizer: Any, *, is_next: bool) -> None:
        if is_next or not self._later:
            self._close_later()
            self._later = self._start(steps_taken(optimizer))
        self._later.watch(model, optimizer)

    def miss(self, what: str, why: str) -> None:
        if writer := self.recorder and self.recorder._open_writer():
            writer.gaps.report(what, why)
        else:
            could_not(f"record {what}", why)

    def _start(self, step: int | None) -> Recorder:
        from stepscope.api.recording import start

        @wraps(start)
        def start_in_its_place(*args: Any, **options: Any) -> Recorder:
            self._give_way()
            return start(*args, **options)

        vars(sys.modules["stepscope"])["start"] = start_in_its_place
        self.wait_for_next_second()
        return start(step=step, ranks="all")

    def _give_way(self) -> None:
        """The script records for itself."""
        if self._discovery:
            self._discovery.close()
        self._close_later()
        if recorder := self.recorder:
            self.recorder = None
            recorder.close()

    def _close_later(self) -> None:
        if recorder := self._later:
            self._later = None
            recorder.close()


session = cache(AutologSession)


def _records_itself() -> bool:
    """Whether the script has called ``start``, or will, as after a warm-up or a checkpoint.

    A run that was begun for it meanwhile would take its place, and hide an earlier attempt.
    """
    if "stepscope.api.recording" in sys.modules:
        return True
    calls = {
        (frame.f_code.co_filename, f"{name}.start(")
        for frame, _ in traceback.walk_stack(None)
        for name, value in [*frame.f_globals.items()]
        if value is sys.modules["stepscope"]
    }
    return any(
        call in line.partition("#")[0] for file, call in calls for line in linecache.getlines(file)
    )


class Tee:
    """Stands in for TensorBoard's ``EventFileWriter``, and copies its events to the job's run.

    All above it is still torch's own, so a script's subclass of ``SummaryWriter`` works as ever.
    """

    def __init__(self, original: Callable[..., Any], logdir: str, *args: Any, **options: Any):
        self._logdir, self._output = logdir, job_output() or ""
        self._copy: SummaryWriter | None = None
        self._rank, self._is_on = this_rank().number, True
        inside = _relative(logdir, self._output)
        self._folder = _folder_for(logdir, self._rank) if inside is None else inside
        mirrored = os.environ.get("STEPSCOPE_MIRRORED")
        self._open_own = partial(original, logdir, *args, **options)
        if inside is None and not (mirrored and _relative(logdir, mirrored) is not None):
            self._own = self._open_own()
        else:  # its own file would reach the run as well, and show each point twice
            self._own = None
            if not is_remote(logdir):
                Path(logdir).mkdir(parents=True, exist_ok=True)

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: Any) -> None:
        if self._own:
            self._own.add_event(event)
        if self._is_on:
            try:
                self._add(event)
            except Exception as error:
                self._is_on = False
                session().miss(f"the events for {self._logdir}", describe(error))
                if self._own is None:
                    self._own = self._open_own()
                    self._own.add_event(event)

    def flush(self) -> None:
        for writer in filter(None, [self._own, self._copy]):
            writer.flush()

    def close(self) -> None:
        for writer in filter(None, [self._own, self._copy]):
            writer.close()

    def _add(self, event: Any) -> None:
        recorder, values = session().recorder or session().lent, event.summary.value
        is_scalar = len(values) == 1 and values[0].HasField("simple_value")
        if is_scalar and session().is_logged(values[0].tag):
            return
        if self._folder or not recorder or not (writer := recorder._open_writer()):
            self._opened()._add(frame(event.SerializeToString()))
        elif is_scalar and event.step >= 0:
            recorder.log({values[0].tag: values[0].simple_value}, event.step)  # for the rules
        else:
            writer.submit_events(frame(event.SerializeToString()))

    def _opened(self) -> SummaryWriter:
        if self._copy is None:
            recorder = session().recorder
            run = recorder.uri if recorder else self._output
            self._copy = SummaryWriter(f"{run}/{rank_prefix(self._rank)}{self._folder}")
            session().last_opened = time.time()
        return self._copy


def _folder_for(logdir: str, rank: int) -> str:
    """The job's first writer gets the run itself. Another gets what sets its folder apart."""
    path = _path(logdir)
    first = PurePosixPath(claim(f"logdir-{rank}", str(path)) or path)
    shared = next(each for each in (path, *path.parents) if first.is_relative_to(each))
    return "" if path == first else "/".join(path.relative_to(shared).parts) or path.name


def _relative(logdir: str, folder: str) -> str | None:
    path, root = _path(logdir), _path(folder)
    return "/".join(path.relative_to(root).parts) if path.is_relative_to(root) else None


def _path(place: str) -> PurePosixPath:
    return PurePosixPath(f"/{place}" if is_remote(place) else Path(place).resolve())

"""The recorder behind a callback."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from stepscope.api.recording import start
from stepscope.errors import StopTraining
from stepscope.record.actions import resolve_actions
from stepscope.record.collection import resolve_collections
from stepscope.record.guard import Guard
from stepscope.record.profiling.options import resolve_profile
from stepscope.record.recorder import Recorder
from stepscope.record.writer import Writer
from stepscope.storage.uris import Uri

Target: TypeAlias = Recorder | Uri | None


class Recording:
    """It starts when training does, as only then are the rank and the checkpoint's step known."""

    def __init__(self, target: Target, options: Mapping[str, Any]) -> None:
        if isinstance(target, Recorder) and options:
            raise TypeError(f"A recorder has started already, so give {[*options]} to start().")
        inspect.signature(start).bind(target, **options)
        self._target, self._options = target, dict(options)
        if "collections" in options:
            self._options["collections"] = resolve_collections(options["collections"])
        resolve_actions(options.get("on_finding"), None)
        resolve_profile(options.get("profile"))
        self.recorder = target if isinstance(target, Recorder) else None
        self._guard: Guard | None = None

    @property
    def writer(self) -> Writer | None:
        """``None`` unless something is being recorded."""
        return self.recorder._open_writer() if self.recorder and self._guard else None

    def begin(self, step: int, config: Mapping[str, Any]) -> Recorder:
        """``step`` is where a checkpoint has left the framework, or 0."""
        self.end(None)
        if isinstance(self._target, Recorder):
            recorder = self._target
        else:
            options: dict[str, Any] = {"step": step or None, "config": config, **self._options}
            recorder = self.recorder = start(self._target, **options)
            # If this callback trains again, that goes on in the same run.
            self._target, self._options["resume"] = recorder.uri, True
            self._options.pop("step", None)
        writer = recorder._open_writer()
        self._guard = Guard("what the callback sees", writer.gaps) if writer else None
        return recorder

    def run(self, action: Callable[..., object], *args: Any) -> None:
        """Do some recording. If it fails, training goes on."""
        if self._guard:
            with self._ending_on_stop():
                self._guard.run(action, *args)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        if self.recorder and self._guard and values:
            with self._ending_on_stop():
                self.recorder.log(values, step)

    def step_ended(self) -> None:
        """Here, and not from deep inside the framework, is the place to stop."""
        if writer := self.writer:
            with self._ending_on_stop():
                writer.stop.check(writer.clock.step)

    def end(self, error: BaseException | None) -> None:
        self._guard = None
        if self.recorder and self.recorder is not self._target:
            self.recorder._close(error)

    def __getstate__(self) -> dict[str, Any]:
        # Frameworks pickle their callbacks, to save a model or to start a rank.
        options = dict(self._options)
        if self.recorder:  # then it is to save a model, which must not hold a webhook's URL
            options.pop("on_finding", None)
        return vars(self) | {"_guard": None, "_options": options}

    @contextmanager
    def _ending_on_stop(self) -> Iterator[None]:
        """Few frameworks tell their callbacks of an exception."""
        try:
            yield
        except StopTraining as stop:
            self.end(stop)
            raise

"""The object that a training script holds."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self

from stepscope.errors import StepscopeError, describe
from stepscope.formats.plain import text
from stepscope.formats.tfevents import to_float32
from stepscope.record import lifetime
from stepscope.record.adapter import Frameworks, Later, Watcher
from stepscope.record.notices import notify
from stepscope.record.values import as_step
from stepscope.record.writer import Writer
from stepscope.records import Scalar


class Recorder:
    """Records one attempt at a run. ``stepscope.start`` makes it."""

    def __init__(self, uri: str, writer: Writer | None, frameworks: Frameworks) -> None:
        self.uri = uri
        """Where the run is."""
        self._writer = writer
        self._frameworks = frameworks
        self._watchers: dict[Callable[[Writer], Watcher], Watcher] = {}
        self._pid = os.getpid()
        self._closed = self._has_complained = False
        self._cancel_exit = lifetime.at_exit(self._close) if writer else lambda: None

    def watch(self, model: object, optimizer: object = None, *, scaler: object = None) -> None:
        """Record the health of every layer of ``model``, with the steps of ``optimizer``.

        Pass the ``GradScaler`` of a mixed-precision loop as ``scaler``, so that the steps it
        skips are counted. Nothing is left on the model, and its results do not change.
        """
        if self._closed:
            raise StepscopeError(f"Cannot watch a model: the recorder of {self.uri} is closed.")
        if writer := self._open_writer():
            kind = self._frameworks.watcher_for(model)
            if kind not in self._watchers:
                self._watchers[kind] = kind(writer)
            self._watchers[kind].watch(model, optimizer, scaler)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers by tag, under the current step or the one given.

        This never raises. A bad value is reported once and left out, and the others are kept.
        """
        if writer := self._open_writer():
            try:
                self._log(writer, values, step)
            except Exception as error:
                writer.gaps.report("a call to log()", describe(error))

    def flush(self) -> None:
        """Return once everything recorded so far is on disk."""
        if not self._closed and (writer := self._open_writer()):
            writer.flush()

    def close(self) -> None:
        """Write what is left, mark the run as finished, and remove every hook and thread."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"<Recorder {self.uri!r}{' closed' if self._closed else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A model or a trainer that holds its recorder can still be copied and saved.
        return Recorder, (self.uri, None, self._frameworks)

    def _open_writer(self) -> Writer | None:
        if not self._closed and self._pid == os.getpid():
            return self._writer
        if self._writer and not self._has_complained:
            self._has_complained = True
            why = "is closed" if self._closed else "belongs to another process"
            notify(f"ignoring a call: the recorder of {self.uri} {why}.")
        return None

    def _log(self, writer: Writer, values: Mapping[str, Any], step: int | None) -> None:
        if not hasattr(values, "items"):
            raise TypeError('it takes a mapping, as in log({"loss": loss})')
        numbers: dict[str, float | Later[float]] = {}
        for tag, value in values.items():
            try:
                numbers[_as_tag(tag)] = self._frameworks.read_number(value)
            except Exception as error:
                writer.gaps.report(f"a value of {tag!r}", str(error))
        if step is not None:
            try:
                step = as_step(step)
            except (TypeError, ValueError) as error:
                writer.gaps.report("the step given to log()", f"{error}; using the current step")
                step = None
        if numbers:
            at, now = writer.clock.place(numbers, step), writer.clock.now()
            writer.submit(partial(_scalars, at, now, numbers), len(numbers))

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        self._cancel_exit()
        while self._watchers:
            self._watchers.popitem()[1].close()
        if self._writer and self._pid == os.getpid():
            clean_exit = isinstance(error, SystemExit) and not error.code
            self._writer.close(None if clean_exit or isinstance(error, GeneratorExit) else error)


def _scalars(step: int, wall_time: float, numbers: dict[str, float | Later[float]]) -> list[Scalar]:
    return [
        Scalar(step, wall_time, tag, to_float32(number() if callable(number) else number))
        for tag, number in numbers.items()
    ]


def _as_tag(tag: object) -> str:
    if not isinstance(tag, str) or not tag:
        raise TypeError("a tag must be a string with something in it")
    return tag if type(tag) is str and tag.isascii() else text(tag)

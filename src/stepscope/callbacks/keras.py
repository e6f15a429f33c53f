"""``stepscope.callbacks.Keras``."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TypeAlias

import keras

from stepscope.callbacks.recording import Recording, Target
from stepscope.errors import StopTraining
from stepscope.frameworks.keras.fit import Fit, iterations

_Logs: TypeAlias = Mapping[str, Any] | None


class Keras(keras.callbacks.Callback):
    """Records ``model.fit``: each step's loss, weights and gradients, and each epoch's metrics."""

    def __init__(self, target: Target = None, **options: Any) -> None:
        super().__init__()
        self._recording = Recording(target, options)
        self._fit: Fit | None = None
        self._evaluation = ExitStack()

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._let_go()  # Keras does not say when fit has raised
        optimizer = getattr(self.model, "optimizer", None)
        config = {"optimizer": optimizer.get_config()} if optimizer else {}
        self._recording.begin(iterations(self.model), {**(self.params or {}), **config})
        self._recording.run(self._follow)

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        try:
            self._recording.run(self._batch_ended, logs or {})
            self._recording.step_ended()
        except StopTraining:
            self._let_go()
            raise

    def on_test_begin(self, logs: _Logs = None) -> None:
        if self._fit and (recorder := self._recording.recorder):
            self._evaluation.enter_context(recorder.span("evaluation"))

    def on_test_end(self, logs: _Logs = None) -> None:
        self._evaluation.close()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        named = {"epoch_loss" if tag == "loss" else tag: each for tag, each in (logs or {}).items()}
        self._recording.log({"epoch": epoch, **named})

    def on_train_end(self, logs: _Logs = None) -> None:
        self._let_go()
        self._recording.end(None)

    def _follow(self) -> None:
        if writer := self._recording.writer:
            self._fit = Fit(writer, self.model)

    def _batch_ended(self, logs: Mapping[str, Any]) -> None:
        # On JAX, asking for the model is what brings its variables up to date.
        if self._fit and self.model:
            self._recording.log(self._fit.batch_ended(logs))

    def _let_go(self) -> None:
        if fit := self._fit:
            self._fit = None
            fit.close()

"""``stepscope.callbacks.Lightning``."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from stepscope.callbacks.recording import Recording, Target
from stepscope.rules.tags import is_training_loss

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Lightning comes under two names, and neither takes the other's callbacks.
    _is_old = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    _is_old |= find_spec("lightning") is None
    Callback = import_module("pytorch_lightning" if _is_old else "lightning.pytorch").Callback


class Lightning(Callback):
    """Watches the module and its optimizers, and records whatever it gives to ``self.log``."""

    def __init__(self, target: Target = None, **options: Any) -> None:
        self._recording = Recording(target, options)
        self._logged: dict[str, Any] = {}
        self._of_each_step: list[str] = []
        self._losses: list[Any] = []
        self._global_step = 0
        self._next_step: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """Lightning's own count adds up the steps of all optimizers."""
        writer = self._recording.writer
        return {"step": writer.clock.step + writer.clock.step_is_over if writer else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._next_step = state_dict["step"]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        step = self._next_step or trainer.global_step // max(len(trainer.optimizers), 1)
        self._next_step, self._global_step, self._losses = None, trainer.global_step, []
        self._logged = dict(trainer.callback_metrics)
        recorder = self._recording.begin(step, dict(module.hparams))
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        for optimizer in trainer.optimizers or [None]:
            recorder.watch(module, optimizer, scaler=scaler)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self._recording.run(self._batch_ended, trainer, outputs)

    # An epoch's metrics are read only once Lightning has reduced them, which may take a collective.

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._recording.run(self._log_news, trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._recording.run(self._log_news, trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._recording.run(self._log_news, trainer)
        self._recording.end(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._recording.end(exception)

    def _batch_ended(self, trainer: Any, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if loss is not None:  # already divided by the number of batches in a step
            self._losses.append(loss.detach())
        if trainer.global_step == self._global_step and trainer.optimizers:
            return
        self._global_step, losses, self._losses = trainer.global_step, self._losses, []
        self._of_each_step = []
        self._of_each_step = tags = self._log_news(trainer)
        if losses and not any(map(is_training_loss, tags)):
            self._recording.log({"loss": sum(losses[1:], losses[0])})
        self._recording.step_ended()

    def _log_news(self, trainer: Any) -> list[str]:
        """Lightning goes on showing last values: an epoch's as the same tensor, a step's anew."""
        before, self._logged = self._logged, dict(trainer.callback_metrics)
        news = {
            tag: value
            for tag, value in self._logged.items()
            if value is not before.get(tag)
            and tag not in self._of_each_step
            # It is another name for whichever of the two was made last.
            and not (f"{tag}_step" in self._logged or f"{tag}_epoch" in self._logged)
        }
        self._recording.log(news)
        return [*news]

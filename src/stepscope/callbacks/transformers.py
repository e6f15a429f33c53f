"""``stepscope.callbacks.Transformers``."""

from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from stepscope.callbacks.recording import Recording, Target


class Transformers(TrainerCallback):
    """Watches a Hugging Face ``Trainer``'s model, and records each step's loss and all it logs."""

    def __init__(self, target: Target = None, **options: Any) -> None:
        self._recording = Recording(target, options)
        self._hook: Any = None
        self._losses: list[Any] = []
        self._are_shares = self._has_seen_loss = False
        self._logged_step: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._unhook()
        recorder = self._recording.begin(state.global_step, args.to_dict())  # it hides tokens
        optimizer = parts.get("optimizer")
        recorder.watch(parts["model"], optimizer, scaler=getattr(optimizer, "scaler", None))

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The Trainer logs a mean of many steps, with NaN left out. The hook is gone before a save.
        if self._recording.writer and not args.torch_compile:
            self._unhook()
            self._hook = parts["model"].register_forward_hook(self._see_output, with_kwargs=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._unhook()
        losses, self._losses = self._losses, []
        self._recording.run(self._log_loss, losses, args)
        self._recording.step_ended()

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logs = dict(parts.get("logs") or {})
        if self._has_seen_loss:
            logs.pop("loss", None)
        if self._logged_step == state.global_step:  # an evaluation repeats it
            logs.pop("epoch", None)
        self._logged_step = state.global_step
        self._recording.log({k: v for k, v in logs.items() if not isinstance(v, str | None)})

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._unhook()
        self._recording.end(None)

    def _see_output(self, model: Any, args: Any, kwargs: Any, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if loss is not None and getattr(loss, "requires_grad", False):
            self._losses.append(loss.detach().clone())
            self._are_shares = kwargs.get("num_items_in_batch") is not None

    def _log_loss(self, losses: list[Any], args: Any) -> None:
        if losses:
            self._has_seen_loss = True
            # Told how many tokens the step has, a model gives each batch's share of their mean.
            ranks = args.world_size if getattr(args, "average_tokens_across_devices", False) else 1
            factor = ranks if self._are_shares else 1 / len(losses)
            self._recording.log({"loss": sum(each.mean() for each in losses) * factor})

    def _unhook(self) -> None:
        if hook := self._hook:
            self._hook = None
            hook.remove()

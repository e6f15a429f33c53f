"""Following registered modules, with global hooks that leave nothing on them."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as global_hooks
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from stepscope.compat.smdebug.core.modes import HELD_OUT
from stepscope.compat.smdebug.core.session import Session
from stepscope.compat.smdebug.pytorch.optimizers import trainers_of
from stepscope.formats.phases import EVALUATION
from stepscope.frameworks.torch.eager import is_eager


class Modules:
    def __init__(self, session: Session) -> None:
        self._session, self._pid = session, os.getpid()
        session.is_driven = True
        self._models: dict[int, nn.Module] = {}
        self._losses: set[int] = set()
        self._names: dict[int, tuple[str, nn.Module]] = {}
        """By ``id``, with the module itself, so that no other can come to have its ``id``."""
        self._numbered: Counter[tuple[str, str]] = Counter()
        self._untrained: set[int] = set()
        self._stand_ins: set[str] | None = set()
        """The losses of this step, for as long as those mark the steps."""
        self._handles: list[RemovableHandle] = []
        self._gradient_handles: list[RemovableHandle] = []
        self._first_handle = global_hooks.register_module_forward_pre_hook(self._ahead_of_recorder)

    def add_model(self, model: nn.Module) -> None:
        if id(model) in self._models:
            return
        if self._session.recorder:
            self._session.recorder.watch(model)
        self._models[id(model)] = model
        self._untrained.add(id(model))
        for name, module in model.named_modules():
            self._names.setdefault(id(module), (name or type(model).__name__, module))
        self._listen()

    def add_loss(self, loss: nn.Module) -> None:
        self._losses.add(id(loss))
        self._names[id(loss)] = type(loss).__name__, loss
        self._listen()

    def loss_came(self, name: str) -> None:
        """Until a model is seen to be called, as compiled code hides, its losses mark the steps."""
        if self._stand_ins is None:
            return
        if not self._stand_ins or name in self._stand_ins:
            self._stand_ins.clear()
            for model in self._models.values():
                self._find_trainers(model)
            self._begin_step([*self._models.values()])
        self._stand_ins.add(name)

    def close(self) -> None:
        self._first_handle.remove()
        _remove(self._handles)
        _remove(self._gradient_handles)
        self._models, self._names = {}, {}

    def _listen(self) -> None:
        """Behind the recorder's own hooks, which must end a step before the next is counted."""
        _remove(self._handles)
        self._handles += [
            global_hooks.register_module_forward_pre_hook(self._before),
            global_hooks.register_module_forward_hook(self._after),
        ]

    def _ahead_of_recorder(self, module: nn.Module, args: Any) -> None:
        if not is_dynamo_compiling() and id(module) in self._models and self._counts():
            self._session.stop_timing()
            self._find_trainers(module)

    def _before(self, module: nn.Module, args: Any) -> None:
        if not is_dynamo_compiling() and id(module) in self._models and self._counts():
            self._stand_ins = None
            self._begin_step([module])

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if is_dynamo_compiling() or id(module) not in self._names:
            return
        if id(module) in self._models and self._counts():
            self._session.end_pass()
        is_loss = id(module) in self._losses
        if (is_loss or self._session.due) and self._counts():
            if is_loss:
                self.loss_came(self._names[id(module)][0])
            self._session.attempt("layers' tensors", self._offer_call, module, args, result)

    def _begin_step(self, called: list[nn.Module]) -> None:
        _remove(self._gradient_handles)
        self._numbered.clear()
        learns = torch.is_grad_enabled()
        # One loss module may serve several models, as in a GAN, whose losses are not one curve.
        is_one_of_several = len(called) < len(self._models)
        self._session.begin_step(
            learns=learns,
            is_held_out=not (learns and all(model.training for model in called)),
            subject=type(called[0]).__name__ if is_one_of_several else "",
        )
        if self._session.mode in HELD_OUT and (writer := self._session.writer):
            # The script has said so, though it may have left gradients and dropout on.
            writer.profiler.timer.enter(EVALUATION)
        if self._session.due:
            self._session.attempt("parameters", self._offer_parameters, called)

    def _find_trainers(self, model: nn.Module) -> None:
        if id(model) in self._untrained and torch.is_grad_enabled():
            self._untrained.remove(id(model))
            self._session.attempt("the optimizer's steps", self._watch_trainers, model)

    def _watch_trainers(self, model: nn.Module) -> None:
        if recorder := self._session.recorder:
            optimizers, scaler = trainers_of(model)
            for optimizer in optimizers:
                recorder.watch(model, optimizer, scaler=scaler)

    def _counts(self) -> bool:
        """A checkpointed block that is computed again in the backward pass does not."""
        return is_eager() and torch._C._current_graph_task_id() < 0 and self._pid == os.getpid()

    def _offer_parameters(self, called: list[nn.Module]) -> None:
        for model in self._models.values():
            for path, parameter in model.named_parameters():
                if is_lazy(parameter):
                    continue
                name, layer = f"{type(model).__name__}_{path}", path.rpartition(".")[0]
                if model in called:
                    self._session.offer(name, parameter, layer=layer)
                if parameter.requires_grad and self._session.wants(f"gradient/{name}"):
                    offer = partial(self._offer_gradient, f"gradient/{name}", layer)
                    self._gradient_handles.append(parameter.register_hook(offer))

    def _offer_gradient(self, name: str, layer: str, gradient: Tensor | None) -> None:
        if gradient is not None and is_eager():
            self._session.attempt(
                "gradients", partial(self._session.offer, layer=layer), name, gradient
            )

    def _offer_call(self, module: nn.Module, args: Any, result: Any) -> None:
        name = self._names[id(module)][0]
        layer = "" if id(module) in self._models or id(module) in self._losses else name
        sides = [("input", args)] if self._session.due else []
        for side, value in (*sides, ("output", result)):
            for tensor in _tensors_in(value):
                number = self._numbered[name, side]
                self._numbered[name, side] += 1
                self._session.offer(
                    f"{name}_{side}_{number}", tensor, part=(module, side), layer=layer
                )


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()

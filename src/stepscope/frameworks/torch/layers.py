"""The hooks that follow calls into a watched model's layers.

They are global and filter by identity. Hooks on the modules themselves would travel into pickles
and deep copies, and switch off the fast path of ``nn.TransformerEncoderLayer``.
"""

import os
import threading
from typing import Any, Protocol

import torch
from torch._C import _are_functorch_transforms_active
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as global_hooks

from stepscope.frameworks.torch.guard import is_eager
from stepscope.frameworks.torch.kinds import Layer
from stepscope.frameworks.torch.passes import Listener, Pass


class PassListener(Listener, Protocol):
    def forward_began(self, *, training: bool) -> Pass: ...

    def forward_ended(self, call: Pass, *, training: bool) -> None: ...


class _Current(threading.local):
    call: Pass | None = None
    training = False


class LayerHooks:
    def __init__(self, listener: PassListener, layers: dict[int, Layer]) -> None:
        """``layers`` is keyed by each module's ``id``, and may change in place."""
        self._layers = layers
        self._listener = listener
        self._guard = listener.layers_guard
        self._current = _Current()
        self._pid = os.getpid()
        self._handles = [
            global_hooks.register_module_forward_pre_hook(self._before),
            global_hooks.register_module_forward_hook(
                self._after, with_kwargs=True, always_call=True
            ),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
            global_hooks._global_forward_hooks_with_kwargs.pop(handle.id, None)  # torch forgets to
        self._layers = {}

    def abandon_call(self) -> None:
        """Forget a call that was left without its hook, as by ``KeyboardInterrupt``."""
        self._current.call = None

    def _before(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        layer = None if is_dynamo_compiling() else self._layers.get(id(module))
        if layer and not (layer.leaf and self._current.call):
            self._guard.run(self._enter, layer, args)

    def _after(self, module: torch.nn.Module, args: Any, kwargs: Any, result: Any = None) -> None:
        # When forward() has raised, torch leaves out the keywords and passes None as the result.
        layer = None if is_dynamo_compiling() else self._layers.get(id(module))
        if layer is None or (call := self._current.call) is None or not self._guard.on:
            return
        if layer.bounded and not call.detailed and call.stack[0].layer.module is not module:
            return
        try:
            if not _are_functorch_transforms_active():
                call.leave(layer, args, kwargs, result)
            if not call.stack:
                self._current.call = None
                self._listener.forward_ended(call, training=self._current.training)
        except Exception as error:
            self._guard.fail(error)

    def _enter(self, layer: Layer, args: tuple[Any, ...]) -> None:
        current = self._current
        if current.call and current.call.stack[0].layer.module is layer.module:
            self.abandon_call()
        if not is_eager():
            return
        if current.call is None:
            if not torch.is_grad_enabled() or self._pid != os.getpid():
                return
            current.training = layer.module.training
            current.call = self._listener.forward_began(training=current.training)
        current.call.enter(layer, args)

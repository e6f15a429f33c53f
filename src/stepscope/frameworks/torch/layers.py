"""The hooks that follow calls into a watched model's layers.

They are global and filter by identity. Hooks on the modules themselves would travel into pickles
and deep copies, and switch off the fast path of ``nn.TransformerEncoderLayer``.
"""

import os
import threading
from typing import Any, Protocol

import torch
from torch.nn.modules import module as global_hooks

from stepscope.frameworks.torch.guard import is_eager
from stepscope.frameworks.torch.passes import Listener, Pass


class PassListener(Listener, Protocol):
    def forward_began(self, *, training: bool) -> Pass: ...

    def forward_ended(self, call: Pass, *, training: bool) -> None: ...


class _Current(threading.local):
    call: Pass | None = None
    training = False


class LayerHooks:
    def __init__(self, listener: PassListener) -> None:
        self.names: dict[int, str] = {}
        """The layer's name for the ``id`` of each watched module."""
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
        self.names = {}

    def abandon_call(self) -> None:
        """Forget a call that was left without its hook, as by ``KeyboardInterrupt``."""
        self._current.call = None

    def _before(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling() and id(module) in self.names:
            self._guard.run(self._enter, module, args)

    def _after(self, module: torch.nn.Module, args: Any, kwargs: Any, result: Any = None) -> None:
        # When forward() has raised, torch leaves out the keywords and passes None as the result.
        if not torch.compiler.is_compiling() and id(module) in self.names:
            self._guard.run(self._leave, module, kwargs, result)

    def _enter(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        current = self._current
        if current.call and current.call.stack[0].module is module:
            self.abandon_call()
        if current.call is None:
            if not (torch.is_grad_enabled() and is_eager() and self._pid == os.getpid()):
                return
            current.training = module.training
            current.call = self._listener.forward_began(training=module.training)
        elif not is_eager():
            return
        current.call.enter(module, self.names[id(module)], args)

    def _leave(self, module: torch.nn.Module, kwargs: Any, result: Any) -> None:
        current = self._current
        if call := current.call:
            call.leave(module, kwargs, result)
            if not call.stack:
                current.call = None
                self._listener.forward_ended(call, training=current.training)

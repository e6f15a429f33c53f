"""Finding the model that goes with each optimizer of an unchanged script."""

import gc
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from stepscope.errors import describe
from stepscope.frameworks.torch import hooks
from stepscope.frameworks.torch.shards import local
from stepscope.frameworks.torch.tensors import values_of

_MOST_LATER_RUNS = 100
"""A script may make a model for each of its steps, as in meta-learning."""


class Finder(Protocol):
    """Is told of each model that ``Discovery`` finds, and of each that it misses."""

    def watch(self, model: nn.Module, optimizer: Optimizer) -> None: ...

    def watch_later(self, model: nn.Module, optimizer: Optimizer, *, is_next: bool) -> None:
        """A model that trains after the first. ``is_next`` if it replaces the other such models."""

    def miss(self, what: str, why: str) -> None: ...


class Discovery:
    """Finds the model of each optimizer in an unchanged script.

    A model is found when it is first called, so that its first step is seen whole.

    One that no hook sees, such as compiled code, is found at its optimizer's first step.

    The optimizers that are made with no step between them are a *round*, such as a GAN's two. A
    later round's models are a sweep's next trial, unless they share parameters with watched ones.
    """

    def __init__(self, finder: Finder) -> None:
        self._finder, self._is_on = finder, True
        self._waiting: WeakKeyDictionary[Optimizer, set[int]] = WeakKeyDictionary()
        """Optimizers that have yet to step, each with the parameters whose model was found."""
        self._rounds: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._round, self._is_round_over = 0, False
        self._seen: set[int] = set()
        self._watched: list[tuple[nn.Module, Optimizer]] = []
        self._later: list[tuple[nn.Module, Optimizer]] = []
        self._replaced: WeakSet[Optimizer] = WeakSet()
        self._runs_left = _MOST_LATER_RUNS
        self._has_stepped = False
        self._forward_hook: hooks.Listener | None = None
        # It stays for good: torch does not let one be removed while a step is calling it.
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))

    def add(self, optimizer: Optimizer) -> None:
        if self._is_on:
            self._waiting[optimizer], self._seen = set(), set()
            self._round, self._is_round_over = self._round + self._is_round_over, False
            self._rounds[optimizer] = self._round
            if self._forward_hook is None:
                self._forward_hook = hooks.Listener(self._before)

    def close(self) -> None:
        self._is_on, self._watched, self._later = False, [], []
        self._waiting.clear()
        self._stop_listening()

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or id(module) in self._seen:
            return
        self._guarded(self._called, module)

    def _called(self, module: nn.Module) -> None:
        self._seen.add(id(module))
        own = _parameters(module)
        holders = [each for each, found in self._waiting.items() if own & (_held(each) - found)]
        # Of several that hold the same parameters, only a step tells which is in use.
        if sum(len(_held(each)) for each in holders) == len(set().union(*map(_held, holders))):
            for optimizer in holders:
                self._found(_model_around(module, _held(optimizer)), optimizer)
        if all(_held(each) <= found for each, found in self._waiting.items()):
            self._stop_listening()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer in self._waiting:
            self._guarded(self._first_step, optimizer)
        elif optimizer in self._replaced:
            self._guarded(self._went_on, optimizer)

    def _went_on(self, optimizer: Optimizer) -> None:
        """Models that take turns are no sweep, so those that are watched now stay watched."""
        self._runs_left = 0
        self._replaced.discard(optimizer)
        if all(each is not optimizer for _, each in self._watched):
            self._miss_later_models()

    def _first_step(self, optimizer: Optimizer) -> None:
        if _only_makes_state(optimizer):
            return
        if not self._waiting[optimizer] and (model := _model_of(_held(optimizer))) is not None:
            self._found(model, optimizer)
        self._waiting.pop(optimizer, None)
        # A GAN's other half may not have run yet. Found later, it would pass for a new stage.
        for other, found in [] if self._has_stepped else list(self._waiting.items()):
            is_apart = not any(_held(other) & _held(each) for _, each in self._watched)
            if not found and is_apart and (model := _model_of(_held(other))) is not None:
                self._found(model, other)
        self._has_stepped = self._is_round_over = bool(self._watched)
        self._stop_listening()

    def _found(self, model: nn.Module, optimizer: Optimizer) -> None:
        if not self._is_on:  # at the last model, the script turned out to record for itself
            return
        own = _parameters(model)
        self._waiting[optimizer] |= own
        if self._rounds[optimizer] and not any(own & _parameters(m) for m, _ in self._watched):
            self._found_later(model, optimizer)
        else:
            self._watched.append((model, optimizer))
            self._finder.watch(model, optimizer)

    def _found_later(self, model: nn.Module, optimizer: Optimizer) -> None:
        """A watched model stays in memory, so of a sweep's only the first and the latest are."""
        own, its_round = _parameters(model), self._rounds[optimizer]
        is_next = not any(
            self._rounds[each] == its_round or own & _parameters(other)
            for other, each in self._later
        )
        if is_next:
            if not self._runs_left:
                self._miss_later_models()
                return
            self._replaced.update(each for _, each in (*self._watched, *self._later))
            self._later, self._runs_left = [], self._runs_left - 1
        self._later.append((model, optimizer))
        self._finder.watch_later(model, optimizer, is_next=is_next)

    def _miss_later_models(self) -> None:
        self._finder.miss("later models", "give each of them a stepscope.start() of its own")

    def _stop_listening(self) -> None:
        if self._forward_hook:
            self._forward_hook.remove()
            self._forward_hook = None

    def _guarded(self, action: Callable[[Any], None], subject: object) -> None:
        if self._is_on:
            try:
                action(subject)
            except Exception as error:
                self.close()
                self._finder.miss("the model", describe(error))


def steps_taken(optimizer: Optimizer) -> int | None:
    """Adam and its kin keep a count, which a checkpoint restores."""
    counts = [state["step"] for state in optimizer.state.values() if "step" in state]
    return int(counts[0]) if counts else None


def _only_makes_state(optimizer: Optimizer) -> bool:
    """Torch's distributed checkpoints take a step of nothing, to have a state to load into."""
    groups = optimizer.param_groups
    if optimizer.state or any(group.get("lr", 1) for group in groups):
        return False
    gradients = (each.grad for group in groups for each in group["params"])
    return not any(values_of(local(each)).any() for each in gradients if each is not None)


def _model_around(called: nn.Module, held: set[int]) -> nn.Module:
    """A script may call a model's parts, or its ``forward``, and never the model."""
    if held <= _parameters(called):
        return called
    around = (each for each in _live_modules() if any(part is called for part in each.modules()))
    return max([called, *around], key=lambda each: (len(held & _parameters(each)), -_size(each)))


def _model_of(held: set[int]) -> nn.Module | None:
    holders = (each for each in _live_modules() if held & _parameters(each))
    return max(holders, key=lambda each: (len(held & _parameters(each)), _size(each)), default=None)


def _live_modules() -> list[nn.Module]:
    # Not isinstance, which would wake every lazy proxy in the process.
    found = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return [each for each in found if "_modules" in vars(each)]


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _parameters(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def _held(optimizer: Optimizer) -> set[int]:
    return {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}

"""One call of a watched model: its forward pass, and the backward pass through it."""

import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepscope.frameworks.torch import graph
from stepscope.frameworks.torch.graph import Gradients
from stepscope.frameworks.torch.guard import Guard
from stepscope.frameworks.torch.probes import Probe, extremes_unless_finite
from stepscope.frameworks.torch.reductions import statistics
from stepscope.frameworks.torch.tensors import floats_in
from stepscope.record.adapter import Later
from stepscope.record.summary import Summary

_MAX_OUTPUTS = 4


class Output(NamedTuple):
    layer: str
    summary: Later[Summary]


class Listener(Protocol):
    layers_guard: Guard
    statistics_guard: Guard

    def backward_reached(self, call: "Pass") -> None: ...

    def add_probes(self, probes: list[Probe]) -> None: ...


class _Frame(NamedTuple):
    module: torch.nn.Module
    layer: str
    first_probe: int


class _Seen:
    """A tensor that has been checked, as long as it is neither freed nor changed in place."""

    __slots__ = ("probe", "summary", "tensor", "version")

    def __init__(self, tensor: Tensor, version: int) -> None:
        self.tensor, self.version = weakref.ref(tensor), version
        self.probe: Probe | None = None
        self.summary: Later[Summary] | None = None


class Pass:
    """Checks each tensor once, where it first crosses from one layer's code to another's."""

    def __init__(self, listener: Listener, *, detailed: bool) -> None:
        self.stack: list[_Frame] = []
        self.probes: list[Probe] = []
        self.called: set[str] = set()
        self.outputs: dict[str, Output] = {}
        self.backward_began = False
        self._listener = listener
        self._detailed = detailed
        self._seen: dict[int, _Seen] = {}

    def enter(self, module: torch.nn.Module, layer: str, args: tuple[Any, ...]) -> None:
        for position, tensor in enumerate(floats_in(args)):
            seen, is_new = self._see(tensor)
            if is_new:
                self._check_input(tensor, seen, layer, len(self.probes), is_first=not position)
            elif not position and seen.probe and seen.probe.could_be_mask:
                seen.probe.could_be_mask = False  # it is what the layer works on
        self.stack.append(_Frame(module, layer, len(self.probes)))
        self.called.add(layer)

    def leave(self, module: torch.nn.Module, kwargs: Any, result: Any) -> None:
        if not any(frame.module is module for frame in reversed(self.stack)):
            return
        while (frame := self.stack.pop()).module is not module:
            pass  # left behind by an exception that no hook saw
        if kwargs:
            self._check_keywords(frame, kwargs)
        outputs = floats_in(result)
        for position, tensor in enumerate(outputs):
            seen, is_new = self._see(tensor)
            if is_new:
                self._check_output(tensor, seen, frame.layer)
            if self._detailed and position < _MAX_OUTPUTS:
                self._listener.statistics_guard.run(self._summarize, frame, position, tensor, seen)
        if not self.stack:
            self._seen.clear()
            for node in {tensor.grad_fn for tensor in outputs} - {None}:
                node.register_prehook(self._on_arrival)  # type: ignore[union-attr]

    def _see(self, tensor: Tensor) -> tuple[_Seen, bool]:
        version = 0 if tensor.is_inference() else tensor._version
        seen = self._seen.get(id(tensor))
        if seen and seen.tensor() is tensor and seen.version == version:
            return seen, False
        seen = self._seen[id(tensor)] = _Seen(tensor, version)
        return seen, True

    def _check_input(
        self, tensor: Tensor, seen: _Seen, layer: str, index: int, *, is_first: bool
    ) -> None:
        """An input that no layer returned was made by the caller's own code."""
        if (extremes := extremes_unless_finite(tensor)) is not None:
            seen.probe = Probe("input", layer, extremes, not (is_first or tensor.requires_grad))
            self._blame_caller(seen.probe, layer)
            self.probes.insert(index, seen.probe)
        if node := tensor.grad_fn:
            if self.stack:
                graph.claim(node, self._listener, self.stack[-1].layer, self._on_exit)
            else:
                graph.mark_outside(node, self._listener)

    def _check_keywords(self, frame: _Frame, kwargs: Any) -> None:
        """A global hook is shown keyword arguments only after the call, so correct for them now."""
        for tensor in floats_in(kwargs):
            seen, is_new = self._see(tensor)
            if is_new:
                self._check_input(tensor, seen, frame.layer, frame.first_probe, is_first=False)
            elif any(probe is seen.probe for probe in self.probes[frame.first_probe :]):
                assert seen.probe
                self._blame_caller(seen.probe, frame.layer)

    def _blame_caller(self, probe: Probe, callee: str) -> None:
        if self.stack:
            probe.phase, probe.layer = "forward", self.stack[-1].layer
        else:
            probe.phase, probe.layer = "input", callee

    def _check_output(self, tensor: Tensor, seen: _Seen, layer: str) -> None:
        if (extremes := extremes_unless_finite(tensor)) is not None:
            seen.probe = Probe("forward", layer, extremes, not tensor.requires_grad)
            self.probes.append(seen.probe)
        if node := tensor.grad_fn:
            graph.claim(node, self._listener, layer, self._on_exit)

    def _summarize(self, frame: _Frame, position: int, tensor: Tensor, seen: _Seen) -> None:
        tag = (frame.layer or type(frame.module).__name__) + (f"[{position}]" if position else "")
        if tag not in self.outputs:
            seen.summary = seen.summary or statistics(tensor)
            self.outputs[tag] = Output(frame.layer, seen.summary)

    # The autograd engine calls these two. Returning anything would replace the gradients.

    def _on_arrival(self, received: Gradients) -> None:
        self._listener.layers_guard.run(self._check_gradients, None, received)

    def _on_exit(self, layer: str, edges: list[int], sent: Gradients, _: Gradients) -> None:
        self._listener.layers_guard.run(self._check_gradients, layer, [sent[e] for e in edges])

    def _check_gradients(self, layer: str | None, gradients: Any) -> None:
        if torch._C._are_functorch_transforms_active():
            return
        if not self.backward_began:
            self.backward_began = True
            self._listener.backward_reached(self)
        for gradient in floats_in(gradients):
            if (extremes := extremes_unless_finite(gradient)) is not None:
                self._listener.add_probes([Probe("backward", layer, extremes)])

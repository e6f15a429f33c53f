"""What a scheduled pass shows beyond statistics: its batch, its input's scale, and its units."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from stepscope.frameworks.torch.graph import activations_of, producer_of
from stepscope.frameworks.torch.kinds import Layer
from stepscope.frameworks.torch.tensors import floats_in, is_plain, named_tensors
from stepscope.frameworks.torch.transfer import fetch, to_host
from stepscope.record.schedule import sample_stride
from stepscope.record.summary import summarize
from stepscope.records import Activation, Batch, Input, Record, Units

Signal: TypeAlias = Callable[[int, float], Record]
"""Makes a record for a step and a time, on the background thread."""

_SAMPLE, _MAX_UNITS, _MAX_ARGUMENTS = 4096, 1024, 8
_FLAT_BEYOND = {"tanh": 2.65, "sigmoid": 5.3}  # where the slope is a fiftieth of its largest

_CONVOLUTIONS = (nn.modules.conv._ConvNd,)
_CHANNELS_FIRST = (nn.modules.batchnorm._NormBase, nn.GroupNorm)
_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm)
_ACTIVATIONS: dict[type, Activation] = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_INVERSES = {"tanh": torch.atanh, "sigmoid": torch.logit}
_SCALE_MATTERS = (nn.Linear, nn.RNNBase, nn.RNNCellBase, *_CONVOLUTIONS)


class Signals:
    def __init__(self) -> None:
        self.found: dict[tuple[type, str], Signal] = {}
        self._producers: dict[Any, str] = {}
        self._activations: dict[str, tuple[Activation, bool]] = {}
        self._loose: dict[str, Activation] = {}
        """Modules that act on no one layer's output, but on a sum, say."""
        self._is_past_the_input = False

    def see_layer(self, layer: Layer, args: Any, outputs: list[Tensor]) -> None:
        module = layer.module
        if not self._is_past_the_input and module._parameters and not _only_holds(module):
            self._is_past_the_input = True
            given = floats_in(args[:1])
            if given and isinstance(module, _SCALE_MATTERS) and not given[0].grad_fn:
                self.found[Input, layer.name] = _input(layer.name, given[0])
        if not (outputs and outputs[0].numel() and outputs[0].dim() and outputs[0].grad_fn):
            return
        output, node = outputs[0].detach(), outputs[0].grad_fn
        if (axis := _axis_of_units(module, output)) is not None:
            self._producers[node] = layer.name
            self._activations.update((name, (kind, True)) for name, kind in self._loose.items())
            self._see_units(layer.name, output, axis, None)
        elif (kind := _ACTIVATIONS.get(type(module))) and not producer_of(node, self._producers):
            self._loose[layer.name], self._activations[layer.name] = kind, (kind, False)
            self._see_units(layer.name, output, 1 if output.dim() > 3 else output.dim() - 1, kind)

    def see_end(self, model: Layer, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        producers, self._producers = self._producers, {}
        self._activations.update(activations_of([each.grad_fn for each in outputs], producers))
        for tag, tensor in named_tensors(model.tag, (args, kwargs))[:_MAX_ARGUMENTS]:
            if is_plain(tensor) and tensor.layout is torch.strided and not tensor.grad_fn:
                self.found[Batch, tag] = _batch(tag, tensor)

    def _see_units(self, layer: str, output: Tensor, axis: int, applied: str | None) -> None:
        """Taken now, since an activation may overwrite the output. Which one is known later."""
        if (Units, layer) in self.found:
            return
        count, others = output.shape[axis], [each for each in range(output.dim()) if each != axis]
        samples, activations = output.numel() // count, self._activations
        peaks = fetch((output.amax(others) if others else output)[:_MAX_UNITS])
        values = _sample(output).float()
        sample = to_host(_INVERSES[applied](values) if applied in _INVERSES else values)

        def record(step: int, wall_time: float) -> Units:
            activation, is_hidden = activations.get(layer, (None, False))
            sizes = np.abs(sample().numpy().astype(np.float64))
            silent = tuple(unit for unit, peak in enumerate(peaks()) if peak <= 0)
            return Units(
                *(step, wall_time, layer, count, samples, activation, is_hidden),
                size=float(np.sqrt(np.mean(np.square(sizes)))),
                examined=min(count, _MAX_UNITS),
                silent=silent if activation == "relu" else (),
                flat_share=float(np.mean(sizes > _FLAT_BEYOND.get(activation or "", np.inf))),
            )

        self.found[Units, layer] = record


def records(signals: dict[tuple[type, str], Signal], step: int, time: float) -> Iterator[Record]:
    """In the order of their tables, which is how they are read back."""
    for kind in Batch, Input, Units:
        yield from (signal(step, time) for key, signal in signals.items() if key[0] is kind)


def _only_holds(module: nn.Module) -> bool:
    return all(parameter is None for parameter in module._parameters.values())


def _axis_of_units(module: nn.Module, output: Tensor) -> int | None:
    if isinstance(module, _CHANNELS_LAST):
        return output.dim() - 1
    if isinstance(module, _CONVOLUTIONS):
        return output.dim() - len(module.kernel_size) - 1
    return 1 if isinstance(module, _CHANNELS_FIRST) and output.dim() > 1 else None


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: sample_stride(tensor.numel(), _SAMPLE)]


def _input(layer: str, tensor: Tensor) -> Signal:
    sample = to_host(_sample(tensor).float())

    def record(step: int, wall_time: float) -> Input:
        summary = summarize(sample().numpy())
        return Input(step, wall_time, layer, summary.mean, summary.std, summary.low, summary.high)

    return record


def _batch(tag: str, tensor: Tensor) -> Signal:
    shape, sample = tuple(tensor.shape), to_host(_sample(tensor))

    def record(step: int, wall_time: float) -> Batch:
        fingerprint = zlib.crc32(sample().view(torch.uint8).numpy().tobytes())
        return Batch(step, wall_time, tag, shape, fingerprint)

    return record

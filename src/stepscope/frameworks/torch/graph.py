"""Which layer each node of the autograd graph belongs to.

A tensor hook sees the sum of all its consumers' gradients, and cannot tell which of them sent a
NaN. Module backward hooks break in-place operations. So each node is given to the layer whose
code made it, and a gradient is checked on the very edge by which it leaves that layer.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

from torch import Tensor

Gradients: TypeAlias = tuple[Tensor | None, ...]

_MOVES, _MULTIPLIES, _ANYTHING, _PARAMETER = range(4)

# Checking costs time, so it is left out where a layer's nodes could not have made a NaN.
# These only pass a gradient on, or drop parts of it.
_MOVING = {
    "Add", "Alias", "Cat", "Clone", "Permute", "Relu", "ReshapeAlias", "Select", "Slice", "Split",
    "SplitWithSizes", "Squeeze", "Stack", "T", "Threshold", "Transpose", "Unbind", "UnsafeView",
    "Unsqueeze", "View",
}  # fmt: skip
# These can overflow but have no singular point. Their parameters' gradients need no check of
# their own: the norms show an overflow, and clipping does not spread one to other parameters.
_MULTIPLYING = {
    "Addmm", "Bmm", "Convolution", "CudnnBatchNorm", "Embedding", "Expand", "Mm", "NativeBatchNorm",
    "NativeLayerNorm", "ToCopy",
}  # fmt: skip


@cache
def _risk(name: str) -> int:
    if name == "AccumulateGrad":
        return _PARAMETER
    operation = name.rstrip("0123456789").removesuffix("Backward")
    if not name[-1].isdigit():  # a user's autograd.Function, whatever it is called
        return _ANYTHING
    return (
        _MOVES if operation in _MOVING else _MULTIPLIES if operation in _MULTIPLYING else _ANYTHING
    )


def mark_outside(node: Any, key: object) -> None:
    """Stop later claims at a node that was made before the model was called."""
    node.metadata.setdefault(key, None)


def claim(
    start: Any,
    key: object,
    layer: str,
    on_exit: Callable[[str, list[int], Gradients, Gradients], None],
) -> None:
    """Give ``layer`` every unowned node that ``start`` depends on.

    ``on_exit(layer, edges, sent, received)`` is called in the backward pass for each of those
    nodes that sends gradients elsewhere. Owners are kept on the nodes, and go with the graph.
    """
    if key in start.metadata:
        return
    start.metadata[key] = layer
    nodes, exits, risk = [start], [], _MOVES
    for node in nodes:
        risk = max(risk, _risk(type(node).__name__))
        to_layers, to_parameters = [], []
        for edge, (target, _) in enumerate(node.next_functions):
            if target is None:
                continue
            if _risk(type(target).__name__) == _PARAMETER:
                to_parameters.append(edge)
            elif key not in (metadata := target.metadata):
                metadata[key] = layer
                nodes.append(target)
            elif metadata[key] != layer:
                to_layers.append(edge)
        if to_layers or to_parameters:
            exits.append((node, to_layers, to_parameters))
    if risk != _MOVES:
        for node, to_layers, to_parameters in exits:
            if edges := to_layers + to_parameters if risk == _ANYTHING else to_layers:
                node.register_hook(partial(on_exit, layer, edges))

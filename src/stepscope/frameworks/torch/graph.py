"""Reading the autograd graph: which nodes could make a NaN, and which are activations.

A tensor hook sees the sum of all its consumers' gradients, and cannot tell which of them sent a
NaN. Module backward hooks break in-place operations. A hook on a node sees what that one node
received and what it sent, which settles the matter.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, TypeAlias

from stepscope.records import Activation

# These pass a gradient on, or scale it by a bounded slope.
_SAFE = {
    "Add", "Alias", "Cat", "Clone", "Elu", "Gelu", "Hardtanh", "LeakyRelu", "MaskedFill",
    "MaxPool2DWithIndices", "NativeDropout", "Neg", "Permute", "Relu", "ReshapeAlias", "Select",
    "Sigmoid", "Silu", "Slice", "Split", "SplitWithSizes", "Squeeze", "Stack", "Sub", "T", "Tanh",
    "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View", "Where",
}  # fmt: skip
# These have no singular point. They fail only by overflow, when the numbers are already huge.
_LINEAR = {
    "Addmm", "Bmm", "Convolution", "CudnnBatchNorm", "Embedding", "Expand", "Mean", "Mm",
    "NativeBatchNorm", "NativeGroupNorm", "NativeLayerNorm", "SafeSoftmax", "Softmax", "Sum",
    "ToCopy",
}  # fmt: skip
_LINEAR_WITH_A_CONSTANT = {"Mul", "Div"}
_ACTIVATIONS: dict[str, Activation] = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
# An activation that comes after one of these still acts on the same units.
_PASSING = {"MaxPool2DWithIndices", "Permute", "Squeeze", "Transpose", "UnsafeView", "View"}


Boundary: TypeAlias = tuple[Any, str | None, bool]
"""A node whose result crossed from one layer's code to another's; whose code made it, or ``None``
for the code that called the model; and whether that code could hold a singular point."""


def suspects(
    boundaries: Iterable[Boundary], key: object, *, overflow: bool
) -> Iterator[tuple[Any, str]]:
    """Each node worth a hook, with its layer. ``overflow`` adds those that can only overflow.

    Taken in the order they were crossed, each boundary owns the nodes behind it that no earlier
    one does. Nodes are marked under ``key``, so the marks are freed with the graph.
    """
    for start, layer, explore in boundaries:
        nodes = [start] if _mark(start, key) and (explore or overflow) else []
        while nodes and layer is not None:
            node = nodes.pop()
            targets = [target for target, _ in node.next_functions]
            nodes += [each for each in targets if each is not None and _mark(each, key)]
            operation = _operation(type(node).__name__)
            constant = operation in _LINEAR_WITH_A_CONSTANT and not all(targets[1:] or [None])
            if operation not in _SAFE and (overflow or not (constant or operation in _LINEAR)):
                yield node, layer


def activations_of(
    outputs: Iterable[Any], producers: Mapping[Any, str]
) -> Iterator[tuple[str, tuple[Activation, bool]]]:
    """Each layer whose node feeds an activation, with which, and whether another layer follows.

    The graph shows an activation whether a module or a function applied it.
    """
    first = min((node._sequence_nr() for node in producers), default=None)
    pending, seen = [(node, False) for node in outputs if node], set()
    while pending and first is not None:
        node, is_hidden = entry = pending.pop()
        if entry in seen or node._sequence_nr() < first:  # it belongs to an earlier call
            continue
        seen.add(entry)
        sources = [source for source, _ in node.next_functions if source]
        activation = activation_of(node)
        layer = producer_of(node, producers) if activation else None
        if activation and layer is not None and (is_hidden or (node, True) not in seen):
            yield layer, (activation, is_hidden)
        pending += [(source, is_hidden or node in producers) for source in sources]


def activation_of(node: Any) -> Activation | None:
    return _ACTIVATIONS.get(_operation(type(node).__name__))


def producer_of(activation: Any, producers: Mapping[Any, str]) -> str | None:
    node = activation.next_functions[0][0]
    while node not in producers and _operation(type(node).__name__) in _PASSING:
        node = node.next_functions[0][0]
    return producers.get(node)


def _mark(node: Any, key: object) -> bool:
    if type(node).__name__ == "AccumulateGrad":  # a parameter's, which may outlive the step
        return False
    metadata = node.metadata
    is_new = key not in metadata
    metadata[key] = None
    return is_new


@cache
def _operation(name: str) -> str:
    """``Add`` for ``AddBackward0``. A user's ``autograd.Function`` has no number, and no match."""
    stem = name.rstrip("0123456789")
    return name if stem == name else stem.removesuffix("Backward")

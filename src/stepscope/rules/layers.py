"""What layers' names say about where they lie."""

from collections import defaultdict
from collections.abc import Iterable

from stepscope.records import Parameter


def common_layer(parameters: Iterable[Parameter]) -> str:
    shared = set.intersection(*(set(lineage(parameter.layer)) for parameter in parameters))
    return max(shared, key=len)


def lineage(layer: str) -> list[str]:
    """The model, then each layer on the way down to this one."""
    words = layer.split(".") if layer else []
    return [".".join(words[:length]) for length in range(len(words) + 1)]


def largest_layers(stuck: list[Parameter], healthy: set[str]) -> list[tuple[str, list[Parameter]]]:
    """Group stuck parameters into the largest layers that hold no healthy one."""
    mixed = {ancestor for layer in healthy for ancestor in lineage(layer)}
    parts = defaultdict(list)
    for parameter in stuck:
        clean = (ancestor for ancestor in lineage(parameter.layer) if ancestor not in mixed)
        parts[next(clean, parameter.layer)].append(parameter)
    return [(common_layer(parameters), parameters) for parameters in parts.values()]

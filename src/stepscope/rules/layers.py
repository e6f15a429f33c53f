"""What layers' names say about where they lie."""

from collections.abc import Iterable

from stepscope.records import Parameter


def common_layer(parameters: Iterable[Parameter]) -> str:
    shared = set.intersection(*(set(lineage(parameter.layer)) for parameter in parameters))
    return max(shared, key=len)


def lineage(layer: str) -> list[str]:
    """The model, then each layer on the way down to this one."""
    words = layer.split(".") if layer else []
    return [".".join(words[:length]) for length in range(len(words) + 1)]

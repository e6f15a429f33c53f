"""A call's arguments as JSON and back, with no pickle.

A dataclass or a named tuple comes back as a stand-in with the same fields.
"""

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def describe(value: object, keep: Callable[[Tensor], object]) -> Any:
    """``keep`` stores a tensor and describes it. Raises ``TypeError`` for what JSON cannot hold."""

    def each(items: Any) -> list[Any]:
        return [describe(item, keep) for item in items]

    match value:
        case None | int() | str():
            return value
        case float():
            return {"float": repr(float(value))}
        case Tensor():
            return {"tensor": keep(value)}
        case list():
            return each(value)
        case PackedSequence():
            return {"packed": each(value)}
        case tuple():
            return {"tuple": each(value), "fields": getattr(value, "_fields", None)}
        case Mapping():
            return {"keys": each(value.keys()), "values": each(value.values())}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {"object": each(getattr(value, name) for name in names), "fields": names}
    raise TypeError(f"the model was given a {type(value).__name__}, which cannot be saved")


def rebuild(description: Any, load: Callable[[Any], Tensor]) -> Any:
    def each(items: list[Any]) -> list[Any]:
        return [rebuild(item, load) for item in items]

    match description:
        case list():
            return each(description)
        case {"float": text}:
            return float(text)
        case {"tensor": tensor}:
            return load(tensor)
        case {"packed": items}:
            return PackedSequence(*each(items))
        case {"tuple": items, "fields": None}:
            return tuple(each(items))
        case {"tuple": items, "fields": fields}:
            return namedtuple("Argument", fields)(*each(items))
        case {"keys": keys, "values": values}:
            return dict(zip(each(keys), each(values), strict=True))
        case {"object": items, "fields": fields}:
            return SimpleNamespace(**dict(zip(fields, each(items), strict=True)))
    return description

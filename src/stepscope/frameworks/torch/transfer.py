"""Bringing small results to the host without making the training thread wait for the device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepscope.record.adapter import Later
from stepscope.record.values import require_one_value


def fetch(tensor: Tensor) -> Later[Any]:
    """The tensor's present values, as ``tolist()`` gives them."""
    if not tensor.is_cuda:
        values = tensor.tolist()
        return lambda: values
    copy = to_host(tensor.detach())
    return lambda: copy().tolist()


def to_host(tensor: Tensor) -> Later[Tensor]:
    """A contiguous copy of the tensor's present values."""
    copy = tensor.to(
        "cpu", non_blocking=tensor.is_cuda, copy=True, memory_format=torch.contiguous_format
    )
    if not tensor.is_cuda:
        return lambda: copy
    arrived = torch.cuda.Event(blocking=True)
    arrived.record(torch.cuda.current_stream(tensor.device))

    def wait() -> Tensor:
        arrived.synchronize()
        return copy

    return wait


def fetch_all(tensors: Sequence[Tensor]) -> Later[list[Any]]:
    """The values of tensors of one shape, with one copy from each device."""
    places: dict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        places[tensor.device].append(index)
    count = len(tensors)
    copies = [(place, fetch(torch.stack([tensors[i] for i in place]))) for place in places.values()]

    def wait() -> list[Any]:
        values = {
            i: value for place, copy in copies for i, value in zip(place, copy(), strict=True)
        }
        return [values[index] for index in range(count)]

    return wait


def read_number(tensor: Tensor) -> Later[float]:
    if tensor.dim():
        require_one_value(tensor)
        tensor = tensor.detach().reshape(())
    if tensor.is_complex():
        raise TypeError("a complex tensor is not a number")
    return fetch(tensor)

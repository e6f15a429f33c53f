"""Bringing small results to the host without making the training thread wait for the device."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stepscope.record.offers import Later
from stepscope.record.values import require_one_value

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def wait_for(event: torch.cuda.Event) -> None:
    """On a background thread. In the usual mode, that would spoil a graph that the job captures."""
    if exchange := _capture_mode_setter():
        exchange(ctypes.byref(ctypes.c_int(_RELAXED)))
    event.synchronize()


@cache
def _capture_mode_setter() -> Any:
    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    return None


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
        wait_for(arrived)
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

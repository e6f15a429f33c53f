"""Safetensors files: the length of a JSON header, the header, and each array's bytes.

The library would copy every array twice to write it, and can read only a local file.
"""

import json
import math
import re
import struct
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from stepscope.errors import FormatError

_CODES = {
    "bool": "BOOL", "complex64": "C64",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
_RESERVED = "__metadata__"


class Place(NamedTuple):
    """Where an array's bytes begin in their file, and their CRC-32C, which the format lacks."""

    offset: int
    checksum: int


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """A NumPy dtype, or one of those that ``ml_dtypes`` adds. Raises ``TypeError`` for all else."""
    if re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64|96|128)|complex(64|128|192|256)", name):
        return np.dtype(name)
    if isinstance(kind := getattr(import_module("ml_dtypes"), name, None), type):
        return np.dtype(kind)
    raise TypeError(f"expected numbers, not values of type {name}")


def encode(arrays: Mapping[str, NDArray[Any]]) -> tuple[list[bytes | memoryview], dict[str, Place]]:
    """A file's chunks, which share the memory of contiguous arrays, and each array's place."""
    entries: dict[str, Any] = {}
    raw, starts, size = {}, {}, 0
    # With the widest first, every array is aligned for a reader that maps the file.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        raw[name] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        starts[name], size = size, size + array.nbytes
        code = _CODES.get(array.dtype.name)
        entries[f"{name}#0" if name == _RESERVED else name] = {
            "dtype": code or "U8",
            "shape": array.shape if code else (*array.shape, array.itemsize),
            "data_offsets": (starts[name], size),
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = _LENGTH.pack(len(header)) + header
    places = {name: Place(len(header) + starts[name], crc32c(data)) for name, data in raw.items()}
    return [header, *(data.data for data in raw.values())], places


def size_of(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * dtype_named(dtype).itemsize


def decode(data: bytes, dtype: str, shape: tuple[int, ...], checksum: int) -> NDArray[Any]:
    if len(data) != size_of(dtype, shape) or crc32c(data) != checksum:
        raise FormatError("its bytes are damaged")
    return np.frombuffer(bytearray(data), dtype_named(dtype)).reshape(shape)

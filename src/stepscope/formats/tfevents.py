"""TensorBoard's events: the scalars and histograms that stock TensorBoard shows."""

import math
import struct
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from stepscope.errors import FormatError
from stepscope.formats.event_schema import Event
from stepscope.formats.framing import frame
from stepscope.records import Scalar, TensorStats

_SESSION_START = 1
_FLOAT32 = struct.Struct("<f")
_TENSOR_FLOATS = {1: ("<f4", "float_val"), 2: ("<f8", "double_val")}


def to_float32(value: float) -> float:
    """A number as it will read back from an event file."""
    try:
        rounded: float = _FLOAT32.unpack(_FLOAT32.pack(value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)
    return rounded


def encode_header(wall_time: float) -> bytes:
    return frame(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())


def encode_restart(step: int, wall_time: float) -> bytes:
    """The event at which TensorBoard hides what it has already seen from ``step`` on."""
    event = Event(wall_time=wall_time, step=step, session_log={"status": _SESSION_START})
    return frame(event.SerializeToString())


def encode(records: Iterable[object]) -> bytes:
    """Frame the records that TensorBoard can show. Those of one moment share an event."""
    shown = (record for record in records if isinstance(record, Scalar | TensorStats))
    frames = []
    for (step, wall_time), moment in groupby(shown, lambda each: (each.step, each.wall_time)):
        event = Event(wall_time=wall_time, step=step)
        add = event.summary.value.add
        for record in moment:
            if isinstance(record, Scalar):
                add(tag=record.tag.encode(), simple_value=record.value)
            elif record.histogram:
                add(tag=f"{record.role}s/{record.tag}".encode(), histo=_histogram(record))
        frames.append(frame(event.SerializeToString()))
    return b"".join(frames)


def _histogram(stats: TensorStats) -> dict[str, Any]:
    count, bins = sum(stats.histogram), len(stats.histogram)
    width = stats.max / bins - stats.min / bins
    return {
        "min": stats.min,
        "max": stats.max,
        "num": count,
        "sum": stats.mean * count,
        "sum_squares": (stats.std * stats.std + stats.mean * stats.mean) * count,
        "bucket_limit": [stats.min + width * index for index in range(1, bins)] + [stats.max],
        "bucket": stats.histogram,
    }


class ScalarDecoder:
    """Reads the scalars of one run. It has state, as a tag's plugin is named only once."""

    def __init__(self) -> None:
        self._plugins: dict[bytes, str] = {}

    def decode(self, payload: bytes) -> Iterator[Scalar]:
        try:
            event = Event.FromString(payload)
        except DecodeError:
            raise FormatError("not a TensorBoard event") from None
        for value in event.summary.value:
            number = value.simple_value if value.HasField("simple_value") else self._tensor(value)
            if number is not None:
                tag = value.tag.decode(errors="backslashreplace")
                yield Scalar(event.step, event.wall_time, tag, number)

    def _tensor(self, value: Any) -> float | None:
        if plugin := value.metadata.plugin_data.plugin_name:
            self._plugins.setdefault(value.tag, plugin)
        if self._plugins.get(value.tag) != "scalars" or value.tensor.dtype not in _TENSOR_FLOATS:
            return None
        dtype, field = _TENSOR_FLOATS[value.tensor.dtype]
        content = value.tensor.tensor_content
        if len(content) == np.dtype(dtype).itemsize:
            return float(np.frombuffer(content, dtype)[0])
        return next(iter(getattr(value.tensor, field)), None)

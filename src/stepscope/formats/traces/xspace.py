"""The ``.xplane.pb`` of TensorFlow's and JAX's profiler, as Chrome trace events.

An XSpace has a plane for each host or device, and in it a line for each thread or stream.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError

from stepscope.errors import FormatError
from stepscope.formats.event_schema import define
from stepscope.formats.traces.parts import Event, Header

SIGNATURE = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f][\x08\x12]")
"""The tag of a plane, its length, and the tag of its id or name. No JSON begins so."""

# Text is declared as bytes, since one name that is not UTF-8 would fail the whole file.
_Space = define(
    {
        "Space": {"planes": (1, "repeated Plane")},
        "Plane": {
            "name": (2, "bytes"),
            "lines": (3, "repeated Line"),
            "event_metadata": (4, "repeated EventEntry"),
            "stat_metadata": (5, "repeated StatEntry"),
            "stats": (6, "repeated Stat"),
        },
        "Line": {
            "id": (1, "int64"),
            "name": (2, "bytes"),
            "timestamp_ns": (3, "int64"),
            "events": (4, "repeated Event"),
            "display_name": (11, "bytes"),
        },
        "Event": {
            "metadata_id": (1, "int64"),
            "offset_ps": (2, "int64"),
            "duration_ps": (3, "int64"),
            "stats": (4, "repeated Stat"),
            "num_occurrences": (5, "int64"),
        },
        "Stat": {
            "metadata_id": (1, "int64"),
            "double_value": (2, "optional double"),
            "uint64_value": (3, "optional uint64"),
            "int64_value": (4, "optional int64"),
            "str_value": (5, "optional bytes"),
            "ref_value": (7, "optional uint64"),
        },
        "EventEntry": {"key": (1, "int64"), "value": (2, "EventMetadata")},
        "EventMetadata": {
            "name": (2, "bytes"),
            "display_name": (4, "bytes"),
            "stats": (5, "repeated Stat"),
        },
        "StatEntry": {"key": (1, "int64"), "value": (2, "StatMetadata")},
        "StatMetadata": {"name": (2, "bytes")},
    }
)("Space")


def events(chunks: Iterable[bytes], header: Header) -> Iterator[Event]:
    try:
        planes = _Space.FromString(b"".join(chunks)).planes
    except DecodeError:
        raise FormatError("it begins as an XSpace does, but is damaged or cut short") from None
    first_ns = min((line.timestamp_ns for plane in planes for line in plane.lines), default=0)
    header.origin_ns = first_ns
    for pid, plane in enumerate(planes, 1):
        names = {entry.key: _text(entry.value.name) for entry in plane.stat_metadata}
        # Newer profilers count their lines from this, and older ones from the epoch.
        if isinstance(began := _stats(plane.stats, names).get("profile_start_time"), int):
            header.origin_ns = began + first_ns
        yield from _plane(plane, pid, names, first_ns)


def _plane(plane: Any, pid: int, names: dict[int, str], first_ns: int) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": _text(plane.name)}}
    kinds = {entry.key: _kind(entry.value, names) for entry in plane.event_metadata}
    for line in plane.lines:
        lane = {"pid": pid, "tid": line.id}
        thread = _text(line.display_name or line.name)
        yield {"ph": "M", "name": "thread_name", **lane, "args": {"name": thread}}
        line_ps = (line.timestamp_ns - first_ns) * 1000
        for event in line.events:
            if not event.num_occurrences:  # a total has no place in time
                name, args = kinds.get(event.metadata_id, ("", {}))
                args = args | _stats(event.stats, names)
                ts, dur = (line_ps + event.offset_ps) / 1e6, event.duration_ps / 1e6
                yield {"ph": "X", "name": name, **lane, "ts": ts, "dur": dur, "args": args}


def _kind(metadata: Any, names: dict[int, str]) -> tuple[str, dict[str, Any]]:
    """The name and args that events of one kind share, as the profiler's own JSON has them."""
    args = _stats(metadata.stats, names)
    if metadata.display_name:
        args["long_name"] = _text(metadata.name)
    return _text(metadata.display_name or metadata.name), args


def _stats(stats: Iterable[Any], names: dict[int, str]) -> dict[str, Any]:
    found = {}
    for stat in stats:
        for field, value in stat.ListFields():
            if field.name == "ref_value":
                value = names.get(value, "")
            if field.name != "metadata_id":
                found[names.get(stat.metadata_id, "")] = (
                    _text(value) if isinstance(value, bytes) else value
                )
    return found


def _text(data: bytes) -> str:
    return data.decode(errors="replace")

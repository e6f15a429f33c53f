"""Everything in a stretch of an event file: scalars as arrays, and where the rest lies."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from stepscope.formats import framing, hparams, summaries
from stepscope.formats.event_schema import SESSION_START, Event
from stepscope.formats.framing import Span
from stepscope.records import MediaKind

try:
    from stepscope.formats._scan import scan as scan_in_c
except ImportError:  # installed without a compiler
    scan_in_c = None  # type: ignore[assignment]

POINT = np.dtype(
    [("step", "i8"), ("wall_time", "f8"), ("value", "f8"), ("offset", "u4"), ("tag", "u4")]
)


class Located(NamedTuple):
    """A histogram, image or the like: value number ``position`` of the event at ``payload``."""

    tag: str
    kind: MediaKind
    step: int
    wall_time: float
    payload: Span
    position: int


@dataclass
class Events:
    consumed: int = 0
    damage: list[Span] = field(default_factory=list)
    scalars: dict[str, NDArray[np.void]] = field(default_factory=dict)
    """Each tag's points, of the dtype ``POINT``, in the order they were written."""
    media: list[Located] = field(default_factory=list)
    hparams: dict[str, Any] = field(default_factory=dict)
    restart_step: int | None = None
    first_time: float = math.inf
    last_time: float = -math.inf


class EventScanner:
    """Reads one run's files. It has state, as some writers name a tag's plugin only once."""

    def __init__(self) -> None:
        self._plugins: dict[bytes, str] = {}

    def scan(self, data: bytes) -> Events:
        events = Events()
        tags: dict[bytes, int] = {}
        parts: list[NDArray[np.void]] = []
        others: list[Span] = []

        def skim(start: int) -> int:
            position, names, raw_points, raw_others = scan_in_c(data, start)
            points = np.frombuffer(raw_points, POINT)
            indices = np.array([tags.setdefault(name, len(tags)) for name in names], np.uint32)
            if parts:
                points = points.copy()
                points["tag"] = indices[points["tag"]]
            parts.append(points)
            others.extend(map(Span._make, np.frombuffer(raw_others, "u4").reshape(-1, 2).tolist()))
            return position

        found = framing.scan(data, None if scan_in_c is None else skim)
        events.consumed, events.damage = found.consumed, found.damage
        skimmed = _first_offsets(parts, list(tags))
        times: list[tuple[int, float]] = []
        decoded: list[tuple[Any, ...]] = []
        for span in sorted(others + found.payloads):
            self._name_scalars(skimmed, before=span.start)
            try:
                event = Event.FromString(data[span.start : span.end])
            except DecodeError:
                events.damage.append(framing.record_around(span))
                continue
            times.append((span.start, event.wall_time))
            for tag, number in self._take(event, span, events):
                index = tags.setdefault(tag, len(tags))
                decoded.append((event.step, event.wall_time, number, span.start, index))
        self._name_scalars(skimmed, before=len(data))
        points = _in_file_order([*parts, np.array(decoded, POINT)])
        events.scalars = _by_tag(points, list(tags))
        _note_times(events, points, times)
        return events

    def _name_scalars(self, skimmed: list[tuple[int, bytes]], before: int) -> None:
        while skimmed and skimmed[-1][0] < before:
            self._plugins.setdefault(skimmed.pop()[1], summaries.SCALARS)

    def _take(self, event: Any, span: Span, events: Events) -> list[tuple[bytes, float]]:
        """Note what is not a scalar in ``events``, and return what is."""
        if event.session_log.status == SESSION_START and events.restart_step is None:
            events.restart_step = event.step
        scalars = []
        for position, value in enumerate(event.summary.value):
            tag = value.tag or value.node_name
            if plugin := summaries.plugin_of(value):
                self._plugins.setdefault(tag, plugin)
            plugin = plugin or self._plugins.get(tag, "")
            if plugin == summaries.SCALARS:
                if (number := summaries.number(value)) is not None:
                    scalars.append((tag, number))
            elif plugin == hparams.PLUGIN:
                events.hparams |= hparams.decode(value)
            elif kind := summaries.KINDS.get(plugin):
                located = Located(_text(tag), kind, event.step, event.wall_time, span, position)
                events.media.append(located)
        return scalars


def _first_offsets(parts: list[NDArray[np.void]], tags: list[bytes]) -> list[tuple[int, bytes]]:
    """Where each tag first appears, the earliest last."""
    first = np.full(len(tags), np.iinfo(np.uint32).max, np.uint32)
    for part in parts:
        np.minimum.at(first, part["tag"], part["offset"])
    return sorted(zip(first.tolist(), tags, strict=True), reverse=True)


def _in_file_order(parts: list[NDArray[np.void]]) -> NDArray[np.void]:
    filled = [part for part in parts if len(part)]
    if len(filled) == 1:
        return filled[0]
    points = np.concatenate(parts)
    return points.take(np.argsort(points["offset"], kind="stable"))


def _by_tag(points: NDArray[np.void], tags: list[bytes]) -> dict[str, NDArray[np.void]]:
    keys = points["tag"].astype(np.min_scalar_type(len(tags)))  # short keys sort by radix
    groups = np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys)))
    filled = sorted((rows for rows in groups if len(rows)), key=lambda rows: rows[0])
    return {_text(tags[keys[rows[0]]]): points.take(rows) for rows in filled}


def _note_times(events: Events, points: NDArray[np.void], times: list[tuple[int, float]]) -> None:
    if len(points):
        times.append((int(points[0]["offset"]), float(points[0]["wall_time"])))
        events.last_time = float(np.fmax.reduce(points["wall_time"], initial=-math.inf))
    if times:
        events.first_time = min(times, key=lambda each: each[0])[1]
        events.last_time = max(events.last_time, *(time for _, time in times))


def _text(tag: bytes) -> str:
    return tag.decode(errors="backslashreplace")

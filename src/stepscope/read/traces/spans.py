"""A trace's spans as columns, at 20 bytes each."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepscope.formats.plain import text
from stepscope.formats.traces import Event, TraceFile
from stepscope.read.traces import kinds
from stepscope.read.traces.intervals import Intervals
from stepscope.read.traces.kinds import Kind, Lane

WALL_CLOCK_NS = 10**18
"""A later time, which is one after 2001, counts from the epoch."""

LaneId: TypeAlias = tuple[int | str, int | str]


class Label(NamedTuple):
    """All that spans have in common when they differ only in their times."""

    name: str
    category: str
    kind: Kind
    lane: Lane
    group: str


@dataclass(frozen=True)
class Spans:
    labels: list[Label]
    codes: NDArray[np.int32]
    """For each span, its place in ``labels``."""
    times: Intervals
    origin_ns: int
    """What has been added to the file's own times."""
    args: list[dict[str, Any]] | None

    def where(self, test: Callable[[Label], bool]) -> NDArray[np.bool_]:
        return np.array([test(label) for label in self.labels], bool)[self.codes]

    def frame(self) -> pd.DataFrame:
        def column(values: Iterable[object]) -> "pd.Categorical[Any]":
            return pd.Categorical(list(values))[self.codes]

        columns: dict[str, Any] = {
            **{
                field: column(getattr(label, field) for label in self.labels)
                for field in ("name", "category", "kind")
            },
            **{
                field: column(getattr(label.lane, field) for label in self.labels)
                for field in Lane._fields
            },
            "start_us": self.times.starts // 1000 + self.times.starts % 1000 / 1000,
            "duration_us": self.times.lengths / 1000,
        }
        if self.args is not None:
            columns["args"] = pd.Series(self.args, dtype=object)
        return pd.DataFrame(columns).sort_values("start_us", kind="stable", ignore_index=True)


class LaneNames:
    """What metadata events call each process and thread. They may come before or after its use."""

    def __init__(self) -> None:
        self._names: dict[tuple[object, ...], str] = {}

    def learn(self, event: Event) -> None:
        (pid, tid), what, args = lane_id(event), event.get("name"), event["args"]
        if what == "thread_name" and "name" in args:
            self._names[what, pid, tid] = text(args["name"])
        elif what == "process_name" and "name" in args:
            self._names[what, pid] = text(args["name"])
        elif what == "process_labels" and "labels" in args:
            self._names[what, pid] = text(args["labels"])

    def lane(self, pid: int | str, tid: int | str) -> Lane:
        process = self._names.get(("process_name", pid), str(pid))
        if labels := self._names.get(("process_labels", pid)):
            process = f"{process} ({labels})"
        return Lane(pid, tid, process, self._names.get(("thread_name", pid, tid), str(tid)))


def lane_id(event: Event) -> LaneId:
    pid, tid = event.get("pid", 0), event.get("tid", 0)
    if type(pid) is int and type(tid) is int:
        return pid, tid
    return _id(text(pid)), _id(text(tid))


def nanoseconds(microseconds: float) -> int:
    """In two parts, since a float cannot hold the nanoseconds since the epoch."""
    whole = int(microseconds)
    return whole * 1000 + round((microseconds - whole) * 1000)


def read_spans(file: TraceFile, names: LaneNames, *, keep_args: bool = False) -> Spans:
    """Complete events, and begin events with their ends."""
    columns = _Columns(keep_args)
    begun: dict[LaneId, list[Event]] = defaultdict(list)
    for event in file:
        phase = event["ph"]
        if phase == "X":
            start = nanoseconds(event["ts"])
            columns.add(event, start, start + nanoseconds(event["dur"]))
        elif phase == "M":
            names.learn(event)
        elif phase == "B":
            begun[lane_id(event)].append(event)
        elif phase == "E":
            stack = begun[lane_id(event)]
            if stack and stack[-1]["ts"] <= event["ts"]:
                begin = stack.pop()
                begin["args"] = _args(begin) | _args(event)
                columns.add(begin, nanoseconds(begin["ts"]), nanoseconds(event["ts"]))
            else:
                file.notes.add("Skipped the end of a span that never began", event.get("name"))
    if unended := [event for stack in begun.values() for event in stack]:
        last = max(*(nanoseconds(event["ts"]) for event in unended), max(columns.ends, default=0))
        for event in unended:
            file.notes.add("Closed a span that never ended at the trace's end", event.get("name"))
            columns.add(event, nanoseconds(event["ts"]), last)
    return columns.finish(names, file.header.origin_ns)


class _Columns:
    def __init__(self, keep_args: bool) -> None:
        self.starts, self.ends, self._codes = array("q"), array("q"), array("i")
        self._labels: dict[tuple[str, str, LaneId, str], int] = {}
        self._args: list[dict[str, Any]] | None = [] if keep_args else None
        self._may_be_collective = lru_cache(1 << 14)(kinds.may_be_collective)

    def add(self, event: Event, start: int, end: int) -> None:
        name = str(event.get("name", ""))
        group = kinds.group_of(event) if self._may_be_collective(name) else ""
        label = (name, kinds.category_of(event), lane_id(event), group)
        self._codes.append(self._labels.setdefault(label, len(self._labels)))
        self.starts.append(start)
        self.ends.append(end)
        if self._args is not None:
            self._args.append(_args(event))

    def finish(self, names: LaneNames, origin_ns: int) -> Spans:
        lanes = {ids: names.lane(*ids) for ids in {key[2] for key in self._labels}}
        labels = [
            Label(text(name), text(cat), kinds.kind_of(name, cat, lanes[ids]), lanes[ids], group)
            for name, cat, ids, group in self._labels
        ]
        starts, ends = np.asarray(self.starts), np.asarray(self.ends)
        if len(starts) and starts.min() > WALL_CLOCK_NS:
            origin_ns = 0
        starts += origin_ns
        ends += origin_ns
        times = Intervals(starts, ends)
        return Spans(labels, np.asarray(self._codes), times, origin_ns, self._args)


def _args(event: Event) -> dict[str, Any]:
    args = event.get("args")
    return args if isinstance(args, dict) else {}


def _id(value: str) -> int | str:
    """Early PyTorch names a thread by a number in one event and by its digits in the next."""
    return int(value) if len(value) < 20 and value.removeprefix("-").isdecimal() else value

"""``tables-<n>.records``: framed Arrow batches, each of which names its table."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from stepscope.errors import FormatError
from stepscope.formats import arrow, phases, system, updates
from stepscope.formats.framing import frame
from stepscope.formats.phases import PhaseBlock
from stepscope.formats.plain import plain
from stepscope.formats.system import SystemBlock
from stepscope.formats.updates import UpdateBlock
from stepscope.records import (
    Batch,
    Capture,
    Finding,
    Heartbeat,
    Input,
    Loader,
    Metric,
    ModeStep,
    NonFinite,
    Parameter,
    Record,
    Span,
    Startup,
    SystemSample,
    TensorStats,
    Units,
    Update,
)

Row: TypeAlias = UpdateBlock | PhaseBlock | SystemBlock | Record | Capture | ModeStep | Finding

_INT, _FLOAT, _TEXT = pa.int64(), pa.float64(), pa.string()
_INTS = pa.list_(_INT)

_TABLES: dict[type, tuple[str, dict[str, pa.DataType]]] = {
    NonFinite: (
        "non_finite",
        {"step": _INT, "wall_time": _FLOAT}
        | dict.fromkeys(["phase", "layer", "kind"], _TEXT)
        | {"mask_like": pa.bool_()},
    ),
    TensorStats: (
        "stats",
        {"step": _INT, "wall_time": _FLOAT}
        | dict.fromkeys(["role", "tag", "layer"], _TEXT)
        | dict.fromkeys(["count", "nan_count", "inf_count", "shard_of"], _INT)
        | dict.fromkeys(["mean", "std", "min", "max", "zero_share", "update_ratio"], _FLOAT)
        | {"histogram": _INTS},
    ),
    Batch: (
        "batches",
        {"step": _INT, "wall_time": _FLOAT, "tag": _TEXT} | {"shape": _INTS, "fingerprint": _INT},
    ),
    Input: (
        "inputs",
        {"step": _INT, "wall_time": _FLOAT, "layer": _TEXT}
        | dict.fromkeys(["mean", "std", "min", "max"], _FLOAT),
    ),
    Units: (
        "units",
        {"step": _INT, "wall_time": _FLOAT}
        | dict.fromkeys(["layer", "activation"], _TEXT)
        | dict.fromkeys(["count", "samples", "examined"], _INT)
        | dict.fromkeys(["size", "flat_share"], _FLOAT)
        | {"is_hidden": pa.bool_(), "silent": _INTS},
    ),
    Heartbeat: (
        "heartbeats",
        {"step": _INT, "stack": _TEXT, "user_frame": _TEXT}
        | dict.fromkeys(["wall_time", "idle", "longest_pause"], _FLOAT),
    ),
    Span: (
        "spans",
        {"step": _INT, "wall_time": _FLOAT, "name": _TEXT, "start": _FLOAT, "seconds": _FLOAT},
    ),
    Startup: ("startups", {"step": _INT, "wall_time": _FLOAT, "seconds": _FLOAT}),
    Loader: ("loaders", {"step": _INT, "wall_time": _FLOAT, "workers": _INT, "cores": _FLOAT}),
    Capture: (
        "captures",
        {"step": _INT, "wall_time": _FLOAT}
        | dict.fromkeys(["mode", "role", "tag", "layer", "dtype", "file", "dropped"], _TEXT)
        | dict.fromkeys(["call", "offset", "checksum"], _INT)
        | dict.fromkeys(["shape", "histogram", "whole_shape", "corner"], _INTS)
        | {"reductions": _TEXT},  # JSON
    ),
    ModeStep: (
        "mode_steps",
        {"step": _INT, "wall_time": _FLOAT, "mode": _TEXT, "number": _INT, "captures": _INT},
    ),
    Finding: (
        "findings",
        {"step": _INT, "rank": _INT}
        | dict.fromkeys(["rule", "severity", "layer", "tag", "message", "advice"], _TEXT)
        | dict.fromkeys(["evidence", "caused_by"], _TEXT),  # JSON
    ),
}
_BLOCKS: dict[type, Any] = {UpdateBlock: updates, PhaseBlock: phases, SystemBlock: system}
_TYPES = {name: kind for kind, (name, _) in _TABLES.items()}
_TYPES |= {module.TABLE: kind for kind, module in _BLOCKS.items()}
_JSON_COLUMNS = ("evidence", "caused_by")


def encode(records: Iterable[object]) -> bytes:
    """Frame the records that belong in a table."""
    rows: dict[type, list[Any]] = defaultdict(list)
    blocks: dict[tuple[Parameter, ...], list[Update]] = defaultdict(list)
    samples: dict[tuple[Metric, ...], list[SystemSample]] = defaultdict(list)
    payloads = []
    for record in records:
        if isinstance(record, Update):
            if record.parameters:
                blocks[record.parameters].append(record)
        elif type(record) in _TABLES:
            rows[type(record)].append(record)
        elif isinstance(record, SystemSample):
            samples[record.metrics].append(record)
        elif isinstance(record, PhaseBlock):
            payloads.append(phases.encode(record))
    payloads += [system.encode(SystemBlock.of(each)) for each in samples.values()]
    payloads += [_encode_rows(kind, each) for kind, each in rows.items()]
    payloads += [updates.encode(UpdateBlock.of(each)) for each in blocks.values()]
    return b"".join(map(frame, payloads))


def identify(payload: bytes) -> tuple[type | None, bytes]:
    """The type of a batch's rows, or ``None`` if unknown, and the head that it begins with."""
    with _as_format_error():
        metadata, head = arrow.identify(payload)
        return _TYPES.get(metadata[b"table"].decode()), head


def decode(*payloads: bytes) -> list[Row]:
    """The rows of batches with one head. A table or column of a later release is passed over."""
    with _as_format_error():
        batch = arrow.decode(*payloads)
        if not (kind := _TYPES.get(batch.schema.metadata[b"table"].decode())):
            return []
        if kind in _BLOCKS:
            return [_BLOCKS[kind].decode(batch)]
        names = batch.schema.names
        known = [column for column in _TABLES[kind][1] if column in names]
        rows = zip(*(_values(batch[column]) for column in known), strict=True)
        return [_decode_row(kind, dict(zip(known, row, strict=True))) for row in rows]


@contextmanager
def _as_format_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a foreign batch can be wrong in any way at all
        raise FormatError(f"not a stepscope table ({error})") from None


def _encode_rows(kind: type, records: Sequence[Any]) -> bytes:
    name, columns = _TABLES[kind]
    arrays = {}
    for column, column_type in columns.items():
        values = [getattr(record, column) for record in records]
        if column in (*_JSON_COLUMNS, "reductions"):
            values = [None if value is None else json.dumps(plain(value)) for value in values]
        arrays[column] = arrow.column(values, column_type)
    return arrow.encode(arrays, {"table": name})


def _values(column: pa.Array) -> list[Any]:
    """``to_pylist``, with tuples for lists. That makes an Arrow object of every number."""
    if column.null_count or column.type not in (_INT, _FLOAT, _INTS):
        values: list[Any] = column.to_pylist()
        is_list = pa.types.is_list(column.type)
        return [None if each is None else tuple(each) for each in values] if is_list else values
    if column.type != _INTS:
        numbers: list[Any] = np.from_dlpack(column).tolist()
        return numbers
    items, offsets = tuple(_values(column.values)), np.from_dlpack(column.offsets).tolist()
    return [items[start:end] for start, end in pairwise(offsets)]


def _decode_row(kind: type, row: dict[str, Any]) -> Row:
    if kind is Finding:
        return finding_from(row | {name: json.loads(row[name] or "null") for name in _JSON_COLUMNS})
    if kind is Capture:
        reductions = json.loads(row.pop("reductions"))
        return Capture(reductions={name: float(each) for name, each in reductions.items()}, **row)
    record: Row = kind(**row)
    return record


def finding_from(fields: Mapping[str, Any]) -> Finding:
    """The finding that was made into this JSON object, but for its ``run``."""
    known = {name: fields[name] for name in _TABLES[Finding][1]}
    cause = known.pop("caused_by")
    return Finding(**known, caused_by=cause and finding_from(cause))

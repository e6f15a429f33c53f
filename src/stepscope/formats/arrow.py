"""Self-contained Arrow IPC batches.

Columns are assembled from buffers because ``pyarrow.array`` imports pandas, which would cost
every training job a third of a second and tens of megabytes.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_WRITE = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_READ = pa.ipc.IpcReadOptions(use_threads=False)
_END = b"\xff\xff\xff\xff\0\0\0\0"
_DTYPES = {pa.int64(): np.int64, pa.float64(): np.float64}


def numbers(values: NDArray[Any]) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, buffer])


def truths(values: NDArray[np.bool_]) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(values), [None, _bits(values)])


def lists(counts: NDArray[np.int32], values: NDArray[Any]) -> pa.Array:
    """A column of lists of these lengths, which take the values in turn."""
    items, offsets = numbers(values), np.append(0, counts.cumsum()).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.list_(items.type), len(counts), buffers, children=[items])


def from_lists(array: pa.Array, dtype: type[np.generic]) -> tuple[NDArray[np.int32], NDArray[Any]]:
    """The reverse of ``lists``. ``flatten`` would import Arrow's compute functions."""
    offsets = to_numpy(array.offsets, np.int32)
    return np.diff(offsets), to_numpy(array.values, dtype)[offsets[0] : offsets[-1]]


def to_numpy(array: pa.Array, dtype: type[np.generic]) -> NDArray[Any]:
    """A copy of a column that has no nulls."""
    if array.type == pa.bool_():
        bits = np.unpackbits(np.frombuffer(array.buffers()[1], np.uint8), bitorder="little")
        return bits[array.offset :][: len(array)].astype(dtype)
    return np.from_dlpack(array).astype(dtype)


def column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """A column of strings, booleans, 64-bit numbers or lists of those. ``None`` is null."""
    children = None
    if kind == pa.string():
        encoded = [(value or "").encode(errors="backslashreplace") for value in values]
        buffers = [_offsets(encoded), pa.py_buffer(b"".join(encoded))]
    elif kind == pa.bool_():
        buffers = [_bits(values)]
    elif pa.types.is_list(kind):
        buffers = [_offsets(values)]
        children = [numbers(np.fromiter(chain.from_iterable(values), _DTYPES[kind.value_type]))]
    else:
        filled = [0 if value is None else value for value in values]
        buffers = [pa.py_buffer(np.array(filled, _DTYPES[kind]))]
    valid = _bits([value is not None for value in values]) if None in values else None
    return pa.Array.from_buffers(kind, len(values), [valid, *buffers], children=children)


def dictionary(indices: NDArray[np.int32], words: Sequence[str]) -> pa.Array:
    kind = pa.dictionary(pa.int32(), pa.string())
    buffers = [None, pa.py_buffer(indices)]
    return pa.DictionaryArray.from_buffers(kind, len(indices), buffers, column(words, pa.string()))


def encode(columns: Mapping[str, pa.Array], metadata: Mapping[str, str]) -> bytes:
    schema = pa.schema([(name, array.type) for name, array in columns.items()], metadata)
    batch = pa.RecordBatch.from_arrays(list(columns.values()), schema=schema)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema, options=_WRITE) as stream:
        stream.write_batch(batch)
    payload: bytes = sink.getvalue().to_pybytes()
    return payload


def identify(payload: bytes) -> tuple[dict[bytes, bytes], bytes]:
    """Its metadata, and its head: the schema and the dictionaries. This reads no column."""
    messages = pa.ipc.MessageReader.open_stream(source := pa.BufferReader(payload))
    metadata = pa.ipc.read_schema(messages.read_next_message()).metadata
    end = source.tell()
    while messages.read_next_message().type == "dictionary":
        end = source.tell()
    return metadata, payload[:end]


def decode(payload: bytes, *more: bytes) -> pa.RecordBatch:
    """``more`` have the same head, and their rows follow."""
    if not more:
        batch = pa.ipc.open_stream(payload, options=_READ).read_next_batch()
        batch.validate(full=True)
        return batch
    head = identify(payload)[1]
    bodies = (each[len(head) :].removesuffix(_END) for each in (payload, *more))
    table = pa.ipc.open_stream(b"".join([head, *bodies]), options=_READ).read_all()
    if table.column(0).num_chunks != 1 + len(more):
        raise ValueError("they are not one batch each")
    table.validate(full=True)
    (batch,) = table.combine_chunks().to_batches()
    return batch


def period(array: pa.Array, width: int) -> tuple[Any, ...]:
    """The first ``width`` values of a column that goes on repeating them."""
    if not array[width:].equals(array[:-width]):
        raise ValueError("its steps have different names")
    return tuple(array[:width].to_pylist())


def _offsets(items: Sequence[Sequence[Any]]) -> pa.Buffer:
    return pa.py_buffer(np.fromiter(accumulate(map(len, items), initial=0), np.int32))


def _bits(values: Sequence[bool] | NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(np.array(values, bool), bitorder="little"))

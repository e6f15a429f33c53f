"""Saved tensors, which stay in their files until they are asked for."""

import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stepscope.errors import FormatError, NotFoundError
from stepscope.formats import tensors
from stepscope.read.tables import Tables
from stepscope.records import Capture
from stepscope.storage.store import Store

_EXAMPLES = 5


class Key(NamedTuple):
    name: str
    rank: int
    mode: str
    step: int
    call: int


class TensorIndex:
    def __init__(self, store: Store, tables: Iterable[Tables]) -> None:
        self._store = store
        self._rows: dict[Key, tuple[Capture, str | None]] = {}
        for each in tables:
            for row in each.captures():
                path = each.source.tensor_files.get(row.file or "")
                self._rows[Key(row.name, 0, row.mode, row.step, row.call)] = (row, path)

    def saved(self) -> dict[Key, Capture]:
        return {key: row for key, (row, path) in self._rows.items() if path}

    def load(self, key: Key) -> NDArray[Any]:
        what = f"Cannot load {key.name!r} at step {key.step} of {self._store.uri}"
        if key not in self._rows:
            raise NotFoundError(f"{what}: {self._nearest(key)}.")
        row, path = self._rows[key]
        if path is None or row.offset is None or row.checksum is None:
            raise NotFoundError(f"{what}: {_why_not(row)}.")
        try:
            end = row.offset + tensors.size_of(row.dtype, row.shape)
            data = self._store.read(path, row.offset, end)
            return tensors.decode(data, row.dtype, row.shape, row.checksum)
        except (FormatError, TypeError) as error:
            raise FormatError(f"{what}: {error}, in {path}.") from None

    def _nearest(self, wanted: Key) -> str:
        """The first part of the key that nothing has, and what there is instead."""
        keys = list(self._rows)
        if not keys:
            return "the run has no tensors. Give start() some collections, or call save_tensor()"
        position = 0
        while alike := [key for key in keys if key[position] == wanted[position]]:
            keys, position = alike, position + 1
        field = Key._fields[position]
        found: list[Any] = list(dict.fromkeys(key[position] for key in keys))
        if field == "name":
            close = difflib.get_close_matches(wanted.name, found, _EXAMPLES, cutoff=0)
            return f"no tensor has that name. The nearest are {', '.join(map(repr, close))}"
        if field == "step":
            found.sort(key=lambda step: abs(step - wanted.step))
        some = ", ".join(map(repr, sorted(found[:_EXAMPLES])))
        more = f" and {len(found) - _EXAMPLES} more" if len(found) > _EXAMPLES else ""
        return f"it was not captured for {field} {wanted[position]!r}, but for {some}{more}"


def _why_not(row: Capture) -> str:
    if row.dropped:
        return f"it was dropped, as {row.dropped}"
    if row.file:
        return f"its file, {row.file}, is missing or has yet to be uploaded"
    return 'its collection did not ask for the "tensor". stats() has what was kept'

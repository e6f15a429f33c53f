"""Following one growing file of framed records."""

from collections.abc import Callable
from typing import TypeAlias

from stepscope.formats.framing import Span
from stepscope.storage.local import LocalStore
from stepscope.storage.store import OVERLAP, Entry, Store

_CHUNK, _REMOTE_CHUNK = 1 << 20, 8 << 20

Take: TypeAlias = Callable[[bytes, int], tuple[int, list[Span]]]
"""Given bytes and their offset in the file, says how many it consumed and which were damaged."""


class ReplacedError(Exception):
    """The file no longer begins with what was read from it."""


class Tail:
    """Reads each byte once. An unfinished last record is left for the next time."""

    def __init__(self, store: Store, path: str, listed: Entry) -> None:
        self.path, self.listed = path, listed
        self.damage: list[Span] = []
        self._store = store
        self._chunk = _CHUNK if isinstance(store, LocalStore) else _REMOTE_CHUNK
        self._read: Entry | None = None
        self._offset = 0
        self._last_bytes = b""
        self._fetched: tuple[int, bytes] | None = None

    @property
    def is_behind(self) -> bool:
        return self._read != self.listed

    def prefetch(self) -> None:
        """Get the next chunk, which can be done for many files at once."""
        self._fetched = self._fetch(self._chunk)

    def read(self, take: Take) -> None:
        want = self._chunk
        while self.is_behind:
            (end, data), self._fetched = self._fetched or self._fetch(want), None
            if not data.startswith(self._last_bytes):
                raise ReplacedError
            data = data[len(self._last_bytes) :]
            consumed, damage = take(data, self._offset)
            for span in sorted(damage):
                self._note(Span(self._offset + span.start, self._offset + span.end))
            self._offset += consumed
            ending = data[max(consumed - OVERLAP, 0) : consumed]
            self._last_bytes = (self._last_bytes + ending)[-OVERLAP:]
            self._read = self.listed if end == self.listed.size else None
            want = self._chunk if consumed else 2 * want  # a record longer than one chunk

    def _fetch(self, want: int) -> tuple[int, bytes]:
        end = min(self.listed.size, self._offset + want)
        return end, self._store.read(self.path, self._offset - len(self._last_bytes), end)

    def _note(self, span: Span) -> None:
        if self.damage and self.damage[-1].end >= span.start:
            span = Span(self.damage.pop().start, span.end)
        self.damage.append(span)

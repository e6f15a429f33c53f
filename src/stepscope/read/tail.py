"""Following one growing file of framed records."""

from collections.abc import Callable

from stepscope.errors import FormatError
from stepscope.formats import framing
from stepscope.formats.framing import Span
from stepscope.storage.store import Store

_CHUNK = 16 << 20


class Tail:
    """Reads each byte once. An unfinished last record is left for the next time."""

    def __init__(self, store: Store, path: str) -> None:
        self.path = path
        self.size = 0
        """How much of the file has been seen."""
        self.damage: list[Span] = []
        self._store = store
        self._offset = 0

    def read(self, size: int, take: Callable[[bytes], None]) -> None:
        """Pass on each new payload. One that ``take`` refuses with ``FormatError`` is damage."""
        want = _CHUNK
        while self.size < size:
            start, end = self._offset, min(size, self._offset + want)
            data = self._store.read(self.path, start, end)
            found = framing.scan(data)
            damage = found.damage
            for payload in found.payloads:
                try:
                    take(data[payload.start : payload.end])
                except FormatError:
                    first = payload.start - framing.HEADER_SIZE
                    damage.append(
                        Span(first, first + framing.OVERHEAD + payload.end - payload.start)
                    )
            for span in sorted(damage):
                self._note(Span(start + span.start, start + span.end))
            self._offset, self.size = start + found.consumed, end
            want = _CHUNK if found.consumed else 2 * want  # a record longer than one chunk

    def _note(self, span: Span) -> None:
        if self.damage and self.damage[-1].end >= span.start:
            span = Span(self.damage.pop().start, span.end)
        self.damage.append(span)

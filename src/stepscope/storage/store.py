"""The little that a reader needs from a place that holds files."""

from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    """A listed file. Its ``stamp`` changes when it is rewritten."""

    size: int
    stamp: str


class Store(Protocol):
    """The files below one URI. Paths are relative to it and use forward slashes."""

    @property
    def uri(self) -> str: ...

    def scan(self) -> dict[str, Entry]:
        """List every file, afresh. Raises ``NotFoundError`` if the place does not exist."""

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """Read a range of one file. A range that passes its end comes back short."""

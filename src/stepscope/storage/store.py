"""The little that stepscope needs from a place that holds files."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

OVERLAP = 32
"""Bytes read again to see that a longer file is the same file. They end in a record's checksum."""


class Entry(NamedTuple):
    """A listed file. Its ``stamp`` changes whenever it does."""

    size: int
    stamp: str
    modified: float


class Store(Protocol):
    """The files below one URI. Paths are relative to it and use forward slashes.

    Every failure is a ``StepscopeError`` that names the place and the cause.
    """

    @property
    def uri(self) -> str: ...

    def scan(self) -> dict[str, Entry]:
        """List every file, afresh. Raises ``NotFoundError`` if the place does not exist."""

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """Read a range of one file. A range that passes its end comes back short."""

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Create or replace a file. If ``chunks`` raises, what was there stays."""


def is_stream(path: str) -> bool:
    """Whether a file only ever grows."""
    name = path.rpartition("/")[2]
    return "tfevents" in name or name.endswith(".records")

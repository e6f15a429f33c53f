"""What ``Rule.review`` is shown. Nothing is read until a rule asks for it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from stepscope.records import Mode

R = TypeVar("R")


class SavedTensor(NamedTuple):
    """A tensor that a collection or ``save_tensor`` kept in full. ``load()`` reads its values."""

    name: str
    step: int
    mode: Mode
    call: int
    layer: str | None
    load: Callable[[], NDArray[Any]]


class StoredRun(Protocol):
    @property
    def ranks(self) -> Sequence[int]:
        """Those that recorded anything, lowest first."""

    @property
    def is_running(self) -> bool: ...

    def records(self, kind: type[R], rank: int | None = None) -> Iterator[R]:
        """One rank's own records of a type, or by default the lowest's with shards made whole."""

    def tensors(self, pattern: str) -> list[SavedTensor]:
        """The lowest rank's whose names match a regular expression, in order of step."""

    def other(self, uri: str) -> "StoredRun":
        """Another run, to compare this one with, or this one if that is what ``uri`` names."""

"""Keeping what a run adds a little at a time in a few arrays."""

from collections.abc import Callable
from typing import TypeVar

from stepscope.formats.phases import PhaseBlock
from stepscope.formats.system import SystemBlock
from stepscope.formats.updates import UpdateBlock
from stepscope.read.series import Series

Part = TypeVar("Part", Series, UpdateBlock, PhaseBlock, SystemBlock)


def append(parts: list[Part], part: Part, size: Callable[[Part], int], enough: int) -> None:
    """A long run has a part for every second. Merge like sizes, until they are large enough."""
    while parts and size(parts[-1]) <= min(2 * size(part), enough):
        part = part.join([parts.pop(), part])
    parts.append(part)

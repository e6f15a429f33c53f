"""What the tables that have rows at every step share: they are held as arrays, not as records."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """Each field that is an array has an item for each row. The others hold for all rows."""

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Self:
        names = blocks[0]._columns()
        columns = {name: np.concatenate([getattr(each, name) for each in blocks]) for name in names}
        return replace(blocks[0], **columns)

    def select(self, rows: NDArray[np.bool_]) -> Self:
        return self if rows.all() else self.take(rows)

    def take(self, rows: NDArray[Any]) -> Self:
        """By a mask, or by indices."""
        return replace(self, **{name: getattr(self, name)[rows] for name in self._columns()})

    def _columns(self) -> list[str]:
        names = (field.name for field in fields(self))
        return [name for name in names if isinstance(getattr(self, name), np.ndarray)]

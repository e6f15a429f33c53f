"""What stands of one writer's tables."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import TypeVar

import numpy as np

from stepscope.formats.manifest import tensor_counter
from stepscope.formats.phases import PhaseBlock
from stepscope.formats.system import SystemBlock
from stepscope.formats.updates import UpdateBlock
from stepscope.read import history as histories
from stepscope.read.history import History
from stepscope.read.rows import Row
from stepscope.read.source import Source
from stepscope.records import Capture

B = TypeVar("B", UpdateBlock, PhaseBlock, SystemBlock)


class Tables:
    def __init__(self, source: Source, sources: Sequence[Source], history: History) -> None:
        self.source, self._sources, self._history = source, sources, history

    @cached_property
    def _limit(self) -> float:
        return histories.cutoff(self.source, self._sources, self._history)

    def updates(self) -> Iterator[list[UpdateBlock]]:
        """Runs of blocks, each in the order it was written."""
        return (self._standing(blocks) for blocks in self.source.rows.updates())

    def phases(self) -> list[PhaseBlock]:
        return self._standing(self.source.rows.phases())

    def system(self) -> Iterator[list[SystemBlock]]:
        """Runs of blocks of the same metrics."""
        return filter(None, (self._standing(blocks) for blocks in self.source.rows.system()))

    def rows(self, kind: type[Row]) -> Iterator[Row]:
        # A finding with no step is about its attempt as a whole.
        first = self.source.manifest.first_step if self.source.manifest else 0
        rows, limit = self.source.rows.of(kind), self._limit
        return (row for row in rows if (first if row.step is None else row.step) < limit)

    def captures(self) -> Iterator[Capture]:
        related = (each for each in self._sources if each.rank in (0, self.source.rank))
        captures = {each: each.rows.captures() for each in (self.source, *related)}
        for name, rows in captures[self.source].items():
            if self._history == "all":
                yield from rows
                continue
            written = {
                each: np.array([row.step for row in own[name]])
                for each, own in captures.items()
                if name in own
            }
            masks = histories.standing(tensor_counter(name), written, self._sources)
            yield from compress(rows, next(masks))

    def _standing(self, blocks: Iterable[B]) -> list[B]:
        kept = (block.select(block.steps < self._limit) for block in blocks)
        return [block for block in kept if len(block.steps)]

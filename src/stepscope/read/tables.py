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
from stepscope.read.source import Source
from stepscope.records import Capture, Finding, ModeStep, Record

Row = TypeVar("Row", bound=Record | ModeStep | Finding)
Block = TypeVar("Block", UpdateBlock, PhaseBlock, SystemBlock)


class Tables:
    def __init__(self, source: Source, sources: Sequence[Source], history: History) -> None:
        self.source, self._sources, self._history = source, sources, history

    @cached_property
    def _limit(self) -> float:
        return histories.cutoff(self.source, self._sources, self._history)

    def updates(self) -> Iterator[list[UpdateBlock]]:
        """Runs of blocks, each in the order it was written."""
        return (self._standing(blocks) for blocks in self.source.updates.values())

    def phases(self) -> list[PhaseBlock]:
        return self._standing(self.source.phases)

    def system(self) -> Iterator[list[SystemBlock]]:
        """Runs of blocks of the same metrics."""
        return filter(None, (self._standing(blocks) for blocks in self.source.system.values()))

    def rows(self, kind: type[Row]) -> Iterator[Row]:
        # A finding with no step is about its attempt as a whole.
        first = self.source.manifest.first_step if self.source.manifest else 0
        for row in self.source.rows:
            if isinstance(row, kind) and (first if row.step is None else row.step) < self._limit:
                yield row

    def captures(self) -> Iterator[Capture]:
        for name, rows in self.source.captures.items():
            if self._history == "all":
                yield from rows
                continue
            written = {
                each: np.array([row.step for row in each.captures[name]])
                for each in (self.source, *self._sources)
                if name in each.captures and each.rank in (0, self.source.rank)
            }
            masks = histories.standing(tensor_counter(name), written, self._sources)
            yield from compress(rows, next(masks))

    def _standing(self, blocks: Iterable[Block]) -> list[Block]:
        kept = (block.select(block.steps < self._limit) for block in blocks)
        return [block for block in kept if len(block.steps)]

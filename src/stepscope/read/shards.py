"""Putting together what ranks measured of their own shards.

A measurement that some rank's part is missing from stays marked as a shard's.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepscope.formats.updates import UpdateBlock
from stepscope.read import pooling
from stepscope.read.tables import Tables
from stepscope.records import Capture, Flag, Parameter, TensorStats

_MOMENTS = ("count", "mean", "std", "min", "max", "zero_share", "nan_count", "inf_count")


class Pooled:
    """One writer's tables, with the help of the others in its attempt."""

    def __init__(self, own: Tables, every: Sequence[Tables]) -> None:
        self.own = own
        self._peers = [each for each in every if each.source.attempt == own.source.attempt]

    def updates(self) -> Iterator[list[UpdateBlock]]:
        for blocks in self.own.updates():
            if any((block.flags & Flag.SHARD).any() for block in blocks) and self._all_are_here():
                yield [_pool_norms(UpdateBlock.join(blocks), self._blocks_of(blocks[0].parameters))]
            else:
                yield blocks

    def stats(self) -> Iterator[TensorStats]:
        shards: dict[object, list[TensorStats]] = defaultdict(list)
        for row in self.own.rows(TensorStats):
            if row.shard_of and not shards:
                for part in (part for peer in self._peers for part in peer.rows(TensorStats)):
                    shards[part.step, part.role, part.tag].append(part)
            parts = shards[row.step, row.role, row.tag] if row.shard_of else []
            is_whole = parts and sum(part.count for part in parts) == row.shard_of
            yield _pool_stats(row, parts) if is_whole else row

    def captures(self) -> Iterator[Capture]:
        shards: dict[object, list[Capture]] = defaultdict(list)
        for row in self.own.captures():
            if row.whole_shape and not shards:
                for part in (part for peer in self._peers for part in peer.captures()):
                    shards[part.step, part.mode, part.call, part.name].append(part)
            parts = shards[row.step, row.mode, row.call, row.name] if row.whole_shape else []
            yield _pool_captures(row, parts) if parts and fill_their_whole(parts) else row

    def _all_are_here(self) -> bool:
        manifest = self.own.source.manifest
        heard = {peer.source.rank for peer in self._peers if peer.source.updates}
        return manifest is not None and len(heard) == manifest.world_size

    def _blocks_of(self, parameters: tuple[Parameter, ...]) -> list[UpdateBlock]:
        runs = (blocks for peer in self._peers for blocks in peer.updates() if blocks)
        return [UpdateBlock.join(blocks) for blocks in runs if blocks[0].parameters == parameters]


def fill_their_whole(parts: Sequence[Capture]) -> bool:
    return sum(math.prod(part.shape) for part in parts) == math.prod(parts[0].whole_shape)


def _pool_norms(own: UpdateBlock, every: list[UpdateBlock]) -> UpdateBlock:
    squares = np.zeros((2, *own.flags.shape))
    flags, whole = own.flags.copy(), own.flags & Flag.SHARD > 0
    moments = _moments(own)
    for block in every:
        _, ours, theirs = np.intersect1d(moments, _moments(block), return_indices=True)
        norms = np.stack([block.weight_norms[theirs], block.gradient_norms[theirs]])
        squares[:, ours] += np.square(norms, dtype=float)
        flags[ours] |= block.flags[theirs]
        whole &= np.isin(np.arange(len(moments)), ours)[:, None]
    with np.errstate(over="ignore"):
        weight_norms, gradient_norms = np.sqrt(squares).astype(np.float32)
    return replace(
        own,
        weight_norms=np.where(whole, weight_norms, own.weight_norms),
        gradient_norms=np.where(whole, gradient_norms, own.gradient_norms),
        flags=np.where(whole, flags ^ Flag.SHARD, own.flags),
    )


def _moments(block: UpdateBlock) -> Any:
    """Each row's step, and its place among that step's: a critic may be updated several times."""
    repeats = np.arange(len(block.steps)) - np.searchsorted(block.steps, block.steps)
    return np.rec.fromarrays([block.steps, repeats])


def _pool_stats(own: TensorStats, parts: list[TensorStats]) -> TensorStats:
    numbers = [{name: getattr(part, name) for name in _MOMENTS} for part in parts]
    whole: Mapping[str, Any] = pooling.reductions(numbers)
    return replace(
        own,
        **whole,
        histogram=pooling.histogram(numbers, [part.histogram for part in parts]),
        update_ratio=pooling.update_ratio(parts),
        shard_of=None,
    )


def _pool_captures(own: Capture, parts: list[Capture]) -> Capture:
    numbers = [{**part.reductions, "count": math.prod(part.shape)} for part in parts]
    whole = pooling.reductions(numbers) if own.reductions else {}
    return replace(
        own,
        shape=own.whole_shape,
        reductions={name: whole[name] for name in own.reductions},
        histogram=pooling.histogram(numbers, [part.histogram for part in parts]),
        whole_shape=(),
        corner=(),
    )

"""Putting together what ranks measured of their own shards.

A measurement that some rank's part is missing from stays marked as a shard's.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.formats.updates import UpdateBlock
from stepscope.read import pooling
from stepscope.read.tables import Tables
from stepscope.records import Capture, Flag, Parameter, TensorStats

_MOMENTS = ("count", "mean", "std", "min", "max", "zero_share", "nan_count", "inf_count")


class _Totals(NamedTuple):
    """The sum over ranks of each update of some parameters."""

    moments: NDArray[np.int64]
    squares: NDArray[np.float64]
    flags: NDArray[np.uint8]
    is_complete: NDArray[np.bool_]


class Pool:
    """What all the ranks of one attempt measured of their shards. It is gathered once."""

    def __init__(self, peers: Sequence[Tables]) -> None:
        self._peers = peers

    @cached_property
    def totals(self) -> dict[tuple[Parameter, ...], _Totals]:
        manifests = (peer.source.manifest for peer in self._peers if peer.source.rows.updates())
        heard = {(each.rank, each.world_size) for each in manifests if each}
        if any(world_size != len(heard) for _, world_size in heard):
            return {}
        holders = defaultdict(list)
        for blocks in (blocks for peer in self._peers for blocks in peer.updates()):
            if _is_sharded(blocks):
                holders[blocks[0].parameters].append(blocks)
        return {parameters: _add_up(runs) for parameters, runs in holders.items()}

    @cached_property
    def stats(self) -> dict[object, list[TensorStats]]:
        parts = defaultdict(list)
        for row in (row for peer in self._peers for row in peer.rows(TensorStats) if row.shard_of):
            parts[_stats_key(row)].append(row)
        return parts

    @cached_property
    def captures(self) -> dict[object, list[Capture]]:
        parts = defaultdict(list)
        for row in (row for peer in self._peers for row in peer.captures() if row.whole_shape):
            parts[_capture_key(row)].append(row)
        return parts


class Pooled(NamedTuple):
    """One writer's tables, with its shards made whole."""

    own: Tables
    pool: Pool

    def updates(self) -> Iterator[list[UpdateBlock]]:
        for blocks in self.own.updates():
            totals = self.pool.totals.get(blocks[0].parameters) if _is_sharded(blocks) else None
            yield [_pool_norms(UpdateBlock.join(blocks), totals)] if totals else blocks

    def stats(self) -> Iterator[TensorStats]:
        for row in self.own.rows(TensorStats):
            parts = self.pool.stats[_stats_key(row)] if row.shard_of else []
            is_whole = parts and sum(part.count for part in parts) == row.shard_of
            yield _pool_stats(row, parts) if is_whole else row

    def captures(self) -> Iterator[Capture]:
        for row in self.own.captures():
            parts = self.pool.captures[_capture_key(row)] if row.whole_shape else []
            yield _pool_captures(row, parts) if parts and fill_their_whole(parts) else row


def by_rank(every: Sequence[Tables]) -> dict[int, list[Pooled]]:
    ranks = defaultdict(list)
    for _, attempt in groupby(every, lambda each: each.source.attempt):
        pool = Pool(peers := list(attempt))
        for each in peers:
            ranks[each.source.rank].append(Pooled(each, pool))
    return dict(sorted(ranks.items()))


def has_shards(tables: Tables) -> bool:
    return (
        any(map(_is_sharded, tables.updates()))
        or any(row.shard_of for row in tables.rows(TensorStats))
        or any(row.whole_shape for row in tables.captures())
    )


def fill_their_whole(parts: Sequence[Capture]) -> bool:
    return sum(math.prod(part.shape) for part in parts) == math.prod(parts[0].whole_shape)


def _is_sharded(blocks: list[UpdateBlock]) -> bool:
    return any((block.flags & Flag.SHARD).any() for block in blocks)


def _stats_key(row: TensorStats) -> object:
    return row.step, row.role, row.tag


def _capture_key(row: Capture) -> object:
    return row.step, row.mode, row.call, row.name


def _moments(steps: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each row's step, and its place among that step's: a critic may be updated several times."""
    return (steps << 16) + np.arange(len(steps)) - np.searchsorted(steps, steps)


def _add_up(runs: list[list[UpdateBlock]]) -> _Totals:
    own_moments = [_moments(np.concatenate([block.steps for block in run])) for run in runs]
    moments, counts = np.unique(np.concatenate(own_moments), return_counts=True)
    shape = (len(moments), len(runs[0][0].parameters))
    squares, flags = np.zeros((2, *shape)), np.zeros(shape, np.uint8)
    for run, own in zip(runs, own_moments, strict=True):
        block, rows = UpdateBlock.join(run), np.searchsorted(moments, own)
        squares[:, rows] += np.square([block.weight_norms, block.gradient_norms], dtype=float)
        flags[rows] |= block.flags
    return _Totals(moments, squares, flags, counts == len(runs))


def _pool_norms(own: UpdateBlock, totals: _Totals) -> UpdateBlock:
    rows = np.searchsorted(totals.moments, _moments(own.steps))
    whole = (own.flags & Flag.SHARD > 0) & totals.is_complete[rows, None]
    with np.errstate(over="ignore"):
        weight_norms, gradient_norms = np.sqrt(totals.squares[:, rows]).astype(np.float32)
    return replace(
        own,
        weight_norms=np.where(whole, weight_norms, own.weight_norms),
        gradient_norms=np.where(whole, gradient_norms, own.gradient_norms),
        flags=np.where(whole, totals.flags[rows] ^ Flag.SHARD, own.flags),
    )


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

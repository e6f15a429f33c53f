"""Fitting a long run into a chart's width without hiding anything."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.formats.updates import UpdateBlock
from stepscope.read.series import Series
from stepscope.records import Flag


def envelope(series: Series, buckets: int) -> Series:
    """Each bucket's lowest, highest and first non-finite point, and both ends. All are real."""
    count = len(series.values)
    if count <= 2 * buckets:
        return series
    width = -(-count // buckets)
    values = np.pad(series.values, (0, -count % width), mode="edge").reshape(-1, width)
    finite = np.isfinite(values)
    starts = np.arange(len(values)) * width
    picks = [
        starts + np.where(finite, values, np.inf).argmin(axis=1),
        starts + np.where(finite, values, -np.inf).argmax(axis=1),
        (starts + finite.argmin(axis=1))[~finite.all(axis=1)],
        np.array([0, count - 1]),
    ]
    return series.select(np.unique(np.concatenate(picks)))


class LayerGrid(NamedTuple):
    """Gradient norms with a row for each layer, in model order, and a column for each bucket."""

    layers: list[str]
    steps: NDArray[np.int64]
    """The first step of each bucket."""
    norms: NDArray[np.float64]
    """The bucket's largest finite norm. NaN where the layer had none."""
    non_finite: NDArray[np.bool_]


def gradient_grid(blocks: Iterable[UpdateBlock], buckets: int) -> LayerGrid | None:
    blocks = [block for block in blocks if (block.flags & Flag.TRAINABLE).any()]
    if not blocks:
        return None
    first = min(int(block.steps.min()) for block in blocks)
    span = max(int(block.steps.max()) for block in blocks) - first + 1
    width = -(-span // buckets)
    names = dict.fromkeys(p.layer for each in {b.parameters: 0 for b in blocks} for p in each)
    row_of = {layer: row for row, layer in enumerate(names)}
    norms = np.full((len(row_of), -(-span // width)), np.nan)
    non_finite = np.zeros(norms.shape, bool)
    for block in blocks:
        owners = np.array([row_of[parameter.layer] for parameter in block.parameters])
        starts = np.flatnonzero(np.diff(owners, prepend=-1))  # a layer's parameters are adjacent
        squares = np.add.reduceat(np.square(block.gradient_norms, dtype=float), starts, axis=1)
        present = np.logical_or.reduceat(block.flags & Flag.HAS_GRADIENT > 0, starts, axis=1)
        finite = np.isfinite(squares)
        cells = (owners[starts][None, :], ((block.steps - first) // width)[:, None])
        np.fmax.at(norms, cells, np.where(present & finite, np.sqrt(squares), np.nan))
        np.logical_or.at(non_finite, cells, ~finite)
    return LayerGrid([*row_of], first + width * np.arange(norms.shape[1]), norms, non_finite)

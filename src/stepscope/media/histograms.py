"""Histograms with the buckets that TensorBoard's own writers use."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.media.arrays import as_array
from stepscope.records import HistogramData

_CHUNK = 1 << 16  # sorted within the processor's cache


def histogram(values: Any, bins: Any = "tensorflow", max_bins: int | None = None) -> HistogramData:
    """Bin the finite values, whatever their size, and count the others."""
    flat = as_array(values).ravel(order="K")
    if flat.dtype not in (np.float32, np.float64):
        flat = flat.astype(np.float64)
    exponential = isinstance(bins, str) and bins == "tensorflow"
    with np.errstate(all="ignore"):
        tally = _Tally(flat)
        rest = (tally.nans, flat.size - tally.count - tally.nans)
        if not tally.count:
            return HistogramData((), (), 0, 0, 0, 0, 0, *rest)
        if exponential:
            counts, edges = _covering(tally)
        else:
            counts, edges = np.histogram(flat[np.isfinite(flat)].astype(np.float64), bins)
        if max_bins is not None and len(counts) > max_bins:
            starts = np.arange(0, len(counts), len(counts) // max_bins)
            counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    # Only right edges are stored, so an empty first bucket says where the first full one begins.
    used = np.flatnonzero(counts)
    first, end = (used[0], used[-1] + 1) if len(used) else (0, 0)
    limits, kept = edges[first : end + 1].tolist(), [0, *counts[first:end].tolist()]
    moments = (tally.low, tally.high, tally.count, tally.total, tally.squares)
    return HistogramData(tuple(limits), tuple(kept), *moments, *rest)


class _Tally:
    """The finite values' moments, and how many of them lie below each of the usual edges."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.count = self.nans = 0
        self.low, self.high, self.total, self.squares = math.inf, -math.inf, 0.0, 0.0
        marks = _marks(values.dtype)
        self.below = np.zeros(len(marks) - 2, np.int64)
        for start in range(0, values.size, _CHUNK):
            chunk = np.sort(values[start : start + _CHUNK])  # NaNs go last
            first, last = chunk.searchsorted(marks[[0, -1]])
            self.nans += len(chunk) - int(chunk.searchsorted(marks[-1], "right"))
            if first < last:
                self._add(chunk[first:last], marks[1:-1])

    def _add(self, ordered: NDArray[Any], edges: NDArray[Any]) -> None:
        self.below += ordered.searchsorted(edges)
        self.count += len(ordered)
        self.low, self.high = min(self.low, float(ordered[0])), max(self.high, float(ordered[-1]))
        wide = ordered.astype(np.float64, copy=False)
        self.total += float(np.einsum("i->", wide))
        self.squares += float(np.einsum("i,i->", wide, wide))  # dot would wake BLAS's threads


def _covering(tally: _Tally) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The usual buckets, with one more at either end for what lies beyond them."""
    edges, below = _edges(), tally.below
    if tally.low < edges[0]:
        edges, below = np.append(tally.low, edges), np.append(0, below)
    if tally.high >= edges[-1]:
        edges, below = np.append(edges, tally.high), np.append(below, tally.count)
    return np.diff(below), edges


@cache
def _edges() -> NDArray[np.float64]:
    """Each is a tenth beyond the last, from 1e-12 up to 1e20, on either side of zero."""
    positive = np.cumprod([1e-12] + [1.1] * 800)
    positive = positive[positive < 1e20]
    return np.concatenate([-positive[::-1], [0], positive])


@cache
def _marks(dtype: np.dtype[Any]) -> NDArray[Any]:
    """The lowest finite number, the edges rounded up to ``dtype``, and infinity."""
    rounded = _edges().astype(dtype)
    rounded = np.where(rounded < _edges(), np.nextafter(rounded, dtype.type(np.inf)), rounded)
    return np.concatenate([[np.finfo(dtype).min], rounded, [np.inf]]).astype(dtype)

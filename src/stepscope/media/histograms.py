"""Histograms with the buckets that TensorBoard's own writers use."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.media.arrays import as_array
from stepscope.records import HistogramData

_CHUNK = 1 << 15  # it stays in the processor's cache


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
        counts, edges = (None if exponential else _by_numpy(flat, bins)) or _covering(tally)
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
        self._slots = _slots(values.dtype)
        self._filled = np.zeros(len(self._slots.nudges), np.int64)
        # Getting this much afresh for each chunk would cost more than all the rest.
        self._indices = np.empty(min(values.size, _CHUNK), np.int64)
        self._scratch = np.empty_like(values[:_CHUNK])
        for start in range(0, values.size, _CHUNK):
            self._add(values[start : start + _CHUNK])

    def below(self) -> NDArray[np.int64]:
        counts = np.bincount(self._slots.edges_passed, self._filled)
        return counts.cumsum()[:-1].astype(np.int64)

    def _add(self, chunk: NDArray[Any]) -> None:
        low, high = float(chunk.min()), float(chunk.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nans += int(np.count_nonzero(np.isnan(chunk)))
            if len(finite := chunk[np.isfinite(chunk)]):
                self._add(finite)
            return
        indices, scratch = self._indices[: len(chunk)], self._scratch[: len(chunk)]
        self._slots.find(chunk, scratch, out=indices)
        self._filled += np.bincount(indices, minlength=len(self._filled))
        self.count += len(chunk)
        self.low, self.high = min(self.low, low), max(self.high, high)
        if not 1e-12 < max(-low, high) < 1e12:  # the squares would not fit a float32
            chunk = scratch = chunk.astype(np.float64)
        self.total += float(chunk.sum())
        self.squares += float(np.square(chunk, scratch).sum())  # dot would wake BLAS's threads


class _Slots:
    """Bins floats exactly by their bits, with no search.

    A float's sign, exponent and first four bits pick a cell a sixteenth wide at the most, which so
    holds no more than one edge. Adding the cell's nudge carries the values beyond that edge into
    the next slot. No slot then has an edge inside it.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._bits, self._shift = np.dtype(f"u{dtype.itemsize}"), np.finfo(dtype).nmant - 4
        edges, nearest = _edges(), _edges().astype(dtype)
        at_or_above = np.where(nearest < edges, np.nextafter(nearest, np.inf), nearest)
        # Bits count away from zero, so below it the first float beyond an edge is the one under it.
        beyond = np.where(edges > 0, at_or_above, np.nextafter(at_or_above, -np.inf))
        firsts = beyond.astype(dtype).view(self._bits)
        cells = firsts >> self._shift
        lowest = np.arange(1 << (8 * dtype.itemsize - self._shift), dtype=self._bits) << self._shift
        self.nudges = np.zeros_like(lowest)
        self.nudges[cells] = lowest[cells + 1] - firsts
        lowest[cells + 1] = firsts
        self.edges_passed = edges.searchsorted(np.nan_to_num(lowest.view(dtype)), "right")
        """For each slot, how many edges lie at or below its values."""

    def find(self, finite: NDArray[Any], scratch: NDArray[Any], out: NDArray[np.int64]) -> None:
        bits, work = finite.view(self._bits), scratch.view(self._bits)
        out[:] = np.right_shift(bits, self._shift, work)
        self.nudges.take(out, out=work, mode="clip")  # the default mode would go through a copy
        work += bits
        out[:] = np.right_shift(work, self._shift, work)


_slots = cache(_Slots)


def _by_numpy(values: NDArray[Any], bins: Any) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """``None`` if the values lie too far apart, or too close together, for equal bins."""
    np.histogram([0, 1], bins)  # it raises if the fault is in `bins`
    try:
        return np.histogram(values[np.isfinite(values)].astype(np.float64), bins)
    except (ValueError, IndexError, OverflowError, MemoryError):
        return None


def _covering(tally: _Tally) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The usual buckets, with one more at either end for what lies beyond them."""
    edges, below = _edges(), tally.below()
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

"""The check, at every layer boundary of every step, for values that are not finite."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from stepscope.frameworks.torch.transfer import fetch_all
from stepscope.record.adapter import Later
from stepscope.records import NonFinite, Phase

_BATCH = 1024
_MAX_BATCHES = 1024
_MAX_NAN_SIGHTINGS = 4  # a NaN goes on to reach every later layer, which is no news


@dataclass(slots=True)
class Probe:
    """The extremes of a tensor that is, or on a device may be, non-finite."""

    phase: Phase
    layer: str | None
    extremes: Tensor | None
    could_be_mask: bool = False


def extremes_unless_finite(tensor: Tensor) -> Tensor | None:
    """``None`` if the tensor is known to be finite. On a device that is known only later."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    # A sum is the cheapest pass that no NaN or infinity survives. Its false alarms end below.
    if tensor.is_cpu and math.isfinite(tensor.sum().item()):
        return None
    return torch.stack(tensor.aminmax())


class Probes:
    """One step's probes, in the order they were taken. They leave the device in batches."""

    def __init__(self) -> None:
        self._open: list[Probe] = []
        self._sealed: list[tuple[list[Probe], Later[list[list[float]]]]] = []

    def __len__(self) -> int:
        return len(self._open) + sum(len(probes) for probes, _ in self._sealed)

    def extend(self, probes: list[Probe]) -> None:
        self._open += probes
        if len(self._open) >= _BATCH:
            self.seal()

    def seal(self) -> None:
        probes, self._open = self._open, []
        if probes and len(self._sealed) < _MAX_BATCHES:
            extremes = [probe.extremes for probe in probes if probe.extremes is not None]
            self._sealed.append((probes, fetch_all(extremes)))
            for probe in probes:
                probe.extremes = None

    def sightings(self, step: int, wall_time: float) -> Iterator[NonFinite]:
        """What the sealed probes found, with each place once."""
        seen, nans = set(), 0
        for probes, extremes in self._sealed:
            for probe, (low, high) in zip(probes, extremes(), strict=True):
                if kind := _kind(low, high):
                    mask_like = probe.could_be_mask and kind == "-inf"
                    sighting = NonFinite(step, wall_time, probe.phase, probe.layer, kind, mask_like)
                    if sighting not in seen:
                        seen.add(sighting)
                        yield sighting
                        nans += kind == "nan"
                        if nans == _MAX_NAN_SIGHTINGS:
                            return


def _kind(low: float, high: float) -> Literal["nan", "inf", "-inf"] | None:
    if math.isnan(low) or math.isnan(high):
        return "nan"
    if high == math.inf:
        return "inf"
    return "-inf" if low == -math.inf else None

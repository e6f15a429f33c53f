"""A loss that jumps far outside its own recent behaviour."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import ClassVar

from stepscope.records import Finding, Record, Scalar
from stepscope.rules.base import Rule, not_measured
from stepscope.rules.tags import is_held_out, is_loss

_LEVEL_POINTS = 9
_RECENT, _MEMORY = 100, 500
_MIN_HISTORY = 15
_MAX_SPIKE_POINTS = 50
_MAX_FINDINGS = 5


@dataclass
class _Curve:
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_LEVEL_POINTS))
    rises: deque[float] = field(default_factory=lambda: deque(maxlen=_MEMORY))
    """How far each ordinary point lay above the level before it."""
    first_level: float = 0.0
    largest_rise: float = 0.0
    spike_points: int = 0
    spike_floor: float = math.inf
    """While the loss stays above this, the last spike is still going on."""
    findings: int = 0


@dataclass
class LossSpike(Rule):
    """A training loss rose far above its level, the median of the last few points.

    The rise must pass three tests, each of which keeps one kind of healthy run quiet.
    """

    name: ClassVar[str] = "loss_spike"
    deviations: float = 8.0
    """How many times the typical distance from the level: for noisy losses."""
    margin: float = 3.0
    """How many times the largest earlier rise: for the heavy tails of small batches."""
    share: float = 0.25
    """What share of the loss's size, now and at the start: for smooth and converged losses."""

    def __post_init__(self) -> None:
        self._curves: dict[str, _Curve] = defaultdict(_Curve)

    def observe(self, record: Record) -> Iterator[Finding]:
        if isinstance(record, Scalar) and is_loss(record.tag) and not is_held_out(record.tag):
            curve = self._curves[record.tag]
            if math.isfinite(record.value) and not self._still_spiking(curve, record.value):
                yield from self._judge(curve, record)

    def finish(self) -> Iterator[Finding]:
        if not self._curves:
            yield not_measured(
                "No training loss was logged, so loss spikes were not checked.",
                advice='Log it under a tag with "loss" in its name.',
            )

    @staticmethod
    def _still_spiking(curve: _Curve, value: float) -> bool:
        if not curve.spike_points:
            return False
        if value <= curve.spike_floor:
            curve.spike_points = 0
            return False
        curve.spike_points += 1
        if curve.spike_points > _MAX_SPIKE_POINTS:  # it has not come back, so learn it afresh
            curve.spike_points = 0
            curve.recent.clear()
            curve.rises.clear()
        return True

    def _judge(self, curve: _Curve, scalar: Scalar) -> Iterator[Finding]:
        if curve.recent:
            level = median(curve.recent)
            rise = scalar.value - level
            if len(curve.rises) < _LEVEL_POINTS and not curve.findings:
                curve.first_level = level
            elif self._is_spike(curve, level, rise):
                curve.spike_points, curve.spike_floor = 1, level + max(0, *curve.rises)
                curve.findings += 1
                if curve.findings <= _MAX_FINDINGS:
                    yield self._finding(scalar, level, max(curve.rises))
                return
            curve.rises.append(rise)
            curve.largest_rise = max(curve.largest_rise, rise)
        curve.recent.append(scalar.value)

    def _is_spike(self, curve: _Curve, level: float, rise: float) -> bool:
        size = max(abs(level), abs(curve.first_level) / 10)
        if len(curve.rises) < _MIN_HISTORY or rise <= self.share * size:
            return False
        recent = list(curve.rises)[-_RECENT:]
        # A loss that often doubles has a long tail yet to show. It must undo all its progress.
        erratic = max(recent) > abs(level)
        return (
            (not erratic or rise > max(abs(curve.first_level), self.margin * curve.largest_rise))
            and rise > self.margin ** (1 + erratic) * max(curve.rises)
            and rise > self.deviations * median(map(abs, recent))
        )

    def _finding(self, scalar: Scalar, level: float, largest_rise: float) -> Finding:
        return Finding(
            rule=self.name,
            step=scalar.step,
            tag=scalar.tag,
            message=f"{scalar.tag} jumped to {scalar.value:.4g} from a level of {level:.4g}.",
            advice="Check the learning rate and the batch at this step. If the loss does not "
            "come back, resume from an earlier checkpoint, with gradient clipping.",
            evidence={"value": scalar.value, "level": level, "largest_earlier_rise": largest_rise},
        )

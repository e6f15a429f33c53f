"""A tanh or a sigmoid driven into its flat ends."""

from collections.abc import Iterator
from dataclasses import dataclass

from stepscope.records import Finding, Record, Scalar, Units
from stepscope.rules.curves import Losses
from stepscope.rules.settings import Share
from stepscope.rules.skimming import Chunk, Skimmed, SkimmingRule

_ENOUGH_VALUES = 16


@dataclass(kw_only=True)
class SaturatedActivation(SkimmingRule):
    """Most of what a layer feeds to a tanh or a sigmoid lies where hardly any gradient passes."""

    observes = (Scalar, Units)
    at_start: Share = 0.5
    """The share that is too much before any training."""
    later: Share = 0.85
    """And afterwards."""

    def __post_init__(self) -> None:
        self._losses, self._has_reported = Losses(), False

    def observe(self, record: Record) -> Iterator[Finding]:
        if isinstance(record, Scalar):
            self._losses.add(record)
        if not isinstance(record, Units) or self._has_reported:
            return
        limit = self.at_start if record.step == 0 else self.later
        enough = record.count * record.samples >= _ENOUGH_VALUES
        if enough and record.flat_share > limit and (record.is_hidden or self._is_stuck()):
            self._has_reported = True
            yield Finding(
                rule=self.name,
                step=record.step,
                layer=record.layer,
                message=f"{record.flat_share:.0%} of the output of {record.layer} lies in the flat "
                f"ends of the {record.activation} after it, where hardly any gradient passes.",
                advice="Scale down this layer's weights or its input, or normalise its output.",
                evidence={"share": record.flat_share, "size": record.size},
            )

    def _skim(self, chunk: Chunk) -> Skimmed:
        return self._losses.skim(chunk)

    def _is_stuck(self) -> bool:
        """A model's last sigmoid is meant to become sure, but not while it is still wrong."""
        curves = list(self._losses.should_fall())
        return bool(curves) and all(each.level(0.9, 1).mean > each.start / 2 for each in curves)

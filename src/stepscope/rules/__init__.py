"""Rules turn records into findings. The same classes run live and from storage."""

from stepscope.rules.base import Rule
from stepscope.rules.loss_spike import LossSpike
from stepscope.rules.non_finite import NonFiniteRule
from stepscope.rules.not_updating import NotUpdating
from stepscope.rules.stalled import Stalled

__all__ = ["LossSpike", "NonFiniteRule", "NotUpdating", "Rule", "Stalled", "default_rules"]


def default_rules() -> list[Rule]:
    """New instances of the rules that run unless you name others."""
    return [
        NonFiniteRule(),
        LossSpike(),
        NotUpdating(),
        Stalled(),
    ]

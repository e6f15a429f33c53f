"""Which rules run, and with what settings."""

from collections.abc import Iterable
from typing import TypeAlias

from stepscope.rules import Rule, default_rules

Rules: TypeAlias = Iterable[Rule | type[Rule]]


def resolve_rules(rules: Rules | None) -> list[Rule]:
    """Check a user's ``rules`` argument, and give each class an instance."""
    if rules is None:
        return default_rules()
    if isinstance(rules, str) or not isinstance(rules, Iterable):
        raise TypeError(f"rules must be a list of stepscope.Rule objects, not {rules!r}.")
    resolved = [r() if isinstance(r, type) and issubclass(r, Rule) else r for r in rules]
    for rule in resolved:
        if not isinstance(rule, Rule):
            raise TypeError(f"rules must hold stepscope.Rule objects, not {rule!r}.")
    return resolved

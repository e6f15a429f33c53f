"""Rules that run only when they are turned on by name."""

from stepscope.rules.base import Rule

OPTIONAL_RULES: tuple[type[Rule], ...] = ()

"""A profile as tables."""

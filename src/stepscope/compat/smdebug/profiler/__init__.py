"""Profiling: its configuration, and reading what it recorded."""

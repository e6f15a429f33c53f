"""Profiling: its configuration."""

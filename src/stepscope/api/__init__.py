"""The public functions. They resolve URIs and wire the other parts together."""

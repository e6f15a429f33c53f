"""PyTorch. ``watcher`` ties the other modules together."""

"""When the costly statistics are taken."""

_EARLY = frozenset({0, 1, 5, 25})


def is_due(steps_done: int) -> bool:
    """Dense at the start, where most mistakes show, then sparse enough for a very long run."""
    return steps_done in _EARLY or steps_done % (100 if steps_done < 5000 else 1000) == 0

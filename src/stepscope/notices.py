"""How background work speaks to its user."""

import sys
from contextlib import suppress


def notify(message: object) -> None:
    """Print to standard error.

    ``warnings.warn`` would raise into a job that runs with ``-W error``, and ``logging`` is
    silenced by many launchers.
    """
    with suppress(Exception):  # a closed or full terminal is no reason to stop training
        sys.stderr.write(f"stepscope: {message}\n")
        sys.stderr.flush()


def could_not(action: str, why: str, *, who: str = "") -> None:
    """Tell of a failure that is being kept away from the job."""
    notify(f"{who}could not {action}: {why.rstrip('.')}. Training goes on.")

"""Closing a recorder whose script did not."""

import atexit
import multiprocessing.util
import sys
from collections.abc import Callable


def at_exit(close: Callable[[BaseException | None], None]) -> Callable[[], None]:
    """Call ``close`` with the exception that ends this process, if any. Returns a way to cancel."""
    earlier = getattr(sys, "last_value", None)

    def call() -> None:
        # A prompt or a notebook outlives its exceptions, so they say nothing about the run.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        # multiprocessing finalizes while its child's exception is still being raised.
        close(sys.exception() or (None if error is earlier else error))

    # A child forked by multiprocessing leaves without running atexit.
    finalizer = multiprocessing.util.Finalize(None, call, exitpriority=0)
    atexit.register(call)

    def cancel() -> None:
        finalizer.cancel()
        atexit.unregister(call)

    return cancel

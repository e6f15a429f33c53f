"""Riding out a store's bad moment, for a caller that is waiting."""

import time
from collections.abc import Callable
from typing import TypeVar

from stepscope.errors import RefusedError, StorageError
from stepscope.storage.parallel import within

T = TypeVar("T")

PAUSES = (0.25, 0.5, 1, 2, 4)
CONTACT_TIMEOUT = 30.0


def persist(action: Callable[[], T]) -> T:
    """Try again after a failure that may pass. A refusal or a missing place is raised at once."""
    for pause in PAUSES:
        try:
            return action()
        except RefusedError:
            raise
        except StorageError:
            time.sleep(pause)
    return action()


def first_contact(uri: str, action: Callable[[], T]) -> T:
    """``persist``, for a job that is starting and must not hang on a store that never answers."""
    try:
        return within(CONTACT_TIMEOUT, lambda: persist(action))
    except TimeoutError:
        raise StorageError(
            f"Cannot reach {uri}: there was no answer in {CONTACT_TIMEOUT:g} s. "
            "Check the endpoint and the network."
        ) from None

"""Getting a place ready to be written, so that what is wrong with it is found at the start."""

import os
from collections.abc import Callable
from typing import TypeVar

from stepscope.errors import StepscopeError, StorageError
from stepscope.notices import notify
from stepscope.storage.local import LocalStore, reason
from stepscope.storage.outbox import Outbox
from stepscope.storage.retries import persist
from stepscope.storage.store import Store

T = TypeVar("T")


def is_disabled() -> bool:
    return os.environ.get("STEPSCOPE_DISABLED", "").lower() not in ("", "0", "false", "no", "off")


def deliver_leftovers(store: Store) -> None:
    """Send what a killed writer of this run left in this machine's spool."""
    if not isinstance(store, LocalStore):
        from stepscope.storage.spool import deliver_abandoned

        if size := persist(lambda: deliver_abandoned(store)):
            notify(f"delivered {size:,} bytes that an earlier job had left for {store.uri}.")


def with_outbox(store: Store, make: Callable[[Outbox], T]) -> T:
    """``make`` writes its first files and starts the outbox."""
    if isinstance(store, LocalStore):
        outbox = Outbox(store.uri, store.root)
    else:
        from stepscope.storage.mirror import MirroredOutbox

        outbox = MirroredOutbox(store)
    try:
        return make(outbox)
    except StepscopeError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot record to {outbox.root}: {reason(error)}. Name a folder that can be written."
        ) from None

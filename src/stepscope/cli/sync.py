"""``stepscope sync``."""

import signal
import time
from contextlib import suppress
from typing import Annotated

import typer


def sync(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="A logdir, or a job's spool.")
    ] = None,
    dest: Annotated[str | None, typer.Argument(metavar="[DEST]", help="A folder or URI.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep copying until stopped.")] = False,
) -> None:
    """Copy what DEST lacks of SOURCE. With neither, deliver what killed jobs left here."""
    from stepscope.api import syncing

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a sidecar gets its last pass too
    with syncing.sync(source, dest, follow=follow) as result:
        if follow:
            with result._progress_bar(), suppress(KeyboardInterrupt):
                print("Following. Press Ctrl-C to stop.", flush=True)
                while True:
                    time.sleep(60)
    print(f"Copied {result.files} file{'' if result.files == 1 else 's'} ({result.bytes:,} bytes).")

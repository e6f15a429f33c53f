"""``stepscope sync``."""

import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from stepscope.cli.output import BAD_INPUT, literal

if TYPE_CHECKING:
    from stepscope.api.syncing import Sync
    from stepscope.vertex import Upload


def sync(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="A logdir, or a job's spool.")
    ] = None,
    dest: Annotated[
        str | None,
        typer.Argument(
            metavar="[DEST]",
            help="A folder, a URI, or vertex://PROJECT/LOCATION/INSTANCE/EXPERIMENT.",
        ),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep copying until stopped.")] = False,
) -> None:
    """Copy what DEST lacks of SOURCE. With neither, deliver what killed jobs left here."""
    from stepscope.api import syncing

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a sidecar gets its last pass too
    result = syncing.sync(source, dest, follow=follow)
    if isinstance(result, syncing.Sync):
        _copy(result, follow)
    else:
        _upload(result, follow)
    if result.error:
        raise typer.Exit(BAD_INPUT)


def _copy(copy: "Sync", follow: bool) -> None:
    with copy:
        if follow:
            with copy._progress_bar():
                _wait_until_stopped()
    print(f"Copied {_count(copy.files, 'file')} ({copy.bytes:,} bytes).")


def _upload(upload: "Upload", follow: bool) -> None:
    with upload:
        print(upload.url)
        if follow:
            _wait_until_stopped()
    sent = f"{_count(upload.points, 'point')} and {_count(upload.files, 'file')}"
    print(f"Uploaded {sent} ({upload.bytes:,} bytes).")
    for run, tag, reason, number in upload.skipped:
        print(literal(f"Skipped {number:,} of {tag} in {run}: {reason}.").plain)


def _wait_until_stopped() -> None:
    with suppress(KeyboardInterrupt):
        print("Following. Press Ctrl-C to stop.", flush=True)
        while True:
            time.sleep(60)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

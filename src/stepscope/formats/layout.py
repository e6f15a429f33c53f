"""The names of the files in a run."""

import os
import re
from typing import Literal, NamedTuple

FOLDER = "stepscope"

_WRITER = r"\d{4,}-[0-9a-f]{8}"
_OWN_FILE = re.compile(
    rf"(?:(?P<run>.*)/)?{FOLDER}/(?P<writer>{_WRITER})/"
    r"(?:(?P<manifest>writer\.json)|tables-\d+\.records)",
    re.DOTALL,
)
_OWN_EVENTS = re.compile(rf"events\.out\.tfevents\.\d+\..*\.(?P<writer>{_WRITER})\.\d+")


class RunFile(NamedTuple):
    """A path, understood. ``writer`` is ``None`` for another tool's event file."""

    run: str
    kind: Literal["events", "tables", "manifest"]
    writer: str | None


def new_writer(attempt: int) -> str:
    """A unique name that sorts by attempt, as TensorBoard reads files in name order."""
    return f"{attempt:04d}-{os.urandom(4).hex()}"


def attempt_of(writer: str) -> int:
    return int(writer.partition("-")[0])


def manifest_path(writer: str) -> str:
    return f"{FOLDER}/{writer}/writer.json"


def tables_path(writer: str, segment: int) -> str:
    return f"{FOLDER}/{writer}/tables-{segment:06d}.records"


def events_path(writer: str, segment: int, *, started: float, host: str) -> str:
    host = re.sub(r"[^A-Za-z0-9-]", "-", host)[:64]
    return f"events.out.tfevents.{int(started):010d}.{host}.{writer}.{segment:06d}"


def identify(path: str) -> RunFile | None:
    """Say which run a path below a logdir belongs to. The logdir itself is the run ``.``."""
    if own := _OWN_FILE.fullmatch(path):
        return RunFile(
            own["run"] or ".", "manifest" if own["manifest"] else "tables", own["writer"]
        )
    folder, _, name = path.rpartition("/")
    if "tfevents" not in name or name.endswith((".profile-empty", ".sagemaker-uploaded")):
        return None
    own = _OWN_EVENTS.fullmatch(name)
    return RunFile(folder or ".", "events", own["writer"] if own else None)

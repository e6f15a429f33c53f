"""``writer.json``: who wrote a part of a run, and how that writer is doing."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from google_crc32c import value as crc32c

from stepscope.errors import FormatError, NewerFormatError
from stepscope.records import Gap

FORMAT_VERSION = 1

WriterStatus = Literal["running", "finished", "failed"]

_CHECKSUM = re.compile(rb', "checksum": "([0-9a-f]{8})"\}')


@dataclass
class Manifest:
    attempt: int
    first_step: int
    started: float
    heartbeat: float
    status: WriterStatus = "running"
    heartbeat_interval: float = 5.0
    rank: int = 0
    world_size: int = 1
    last_step: int | None = None
    error: str | None = None
    traceback: str | None = None
    process: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    rules: dict[str, Any] = field(default_factory=dict)
    """By name, false for a default rule that was off, or else the settings that were changed."""
    own_counters: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


_JSON_TYPES: dict[str, Any] = {
    "attempt": int,
    "first_step": int,
    "started": int | float,
    "heartbeat": int | float,
    "heartbeat_interval": int | float,
    "status": str,
    "rank": int,
    "world_size": int,
    "last_step": int | None,
    "error": str | None,
    "traceback": str | None,
    "process": dict,
    "config": dict,
    "rules": dict,
    "own_counters": list,
    "gaps": list,
}


def tensor_counter(name: str) -> str:
    """How a saved tensor is listed in ``own_counters``, apart from any scalar of its name."""
    return f"tensor:{name}"


def encode(manifest: Manifest) -> bytes:
    gaps = [dataclasses.asdict(gap) for gap in manifest.gaps]
    fields = {"format_version": FORMAT_VERSION, **vars(manifest), "gaps": gaps}
    body = json.dumps(fields).encode().removesuffix(b"}")
    return b'%b, "checksum": "%08x"}' % (body, crc32c(body))


def decode(data: bytes, where: str) -> Manifest:
    """Parse a manifest of the run at ``where``. Keys from later releases are ignored."""
    _verify(data)
    try:
        fields = json.loads(data)
        version = fields["format_version"]
        if version <= FORMAT_VERSION:
            return _manifest(fields)
    except KeyError as error:
        raise FormatError(f"it has no {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"it is not a writer's manifest ({error})") from None
    raise NewerFormatError(
        f"Cannot open {where}: it has format version {version}, and this stepscope reads up to "
        f"version {FORMAT_VERSION}. Upgrade stepscope."
    )


def _verify(data: bytes) -> None:
    """A flipped bit could hide steps, or pass for a later version and lock the whole run."""
    stated = _CHECKSUM.fullmatch(data.rstrip(), data.rfind(b', "checksum": '))
    if stated and int(stated[1], 16) != crc32c(data[: stated.start()]):
        raise FormatError('its checksum is wrong. If you edited it, remove the key "checksum"')


def _manifest(fields: dict[str, Any]) -> Manifest:
    for name, kind in _JSON_TYPES.items():
        if not isinstance(fields[name], kind):
            raise TypeError(f"{name} has the wrong type")
    if fields["status"] not in get_args(WriterStatus):
        raise ValueError(f"unknown status {fields['status']!r}")
    manifest = Manifest(**{name: fields[name] for name in _JSON_TYPES})
    manifest.own_counters = [str(tag) for tag in manifest.own_counters]
    manifest.gaps = [
        Gap(int(gap["step"]), float(gap["wall_time"]), str(gap["what"]), str(gap["reason"]))
        for gap in fields["gaps"]
    ]
    return manifest

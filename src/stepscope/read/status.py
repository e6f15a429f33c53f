"""Whether a run is still going."""

import time
from collections.abc import Iterable
from typing import Literal, TypeAlias

from stepscope.formats.manifest import Manifest
from stepscope.formats.process import is_dead

Status: TypeAlias = Literal["running", "finished", "failed", "lost", "unknown"]

LOST_AFTER = 60.0
"""Seconds beyond two missed heartbeats: enough for a slow disk, and for clocks that disagree."""


def status_of(manifest: Manifest | None) -> Status:
    if manifest is None:
        return "unknown"
    if manifest.status == "running" and (
        time.time() - manifest.heartbeat > LOST_AFTER + 2 * manifest.heartbeat_interval
        or is_dead(manifest.process)
    ):
        return "lost"
    return manifest.status


def most_telling(manifests: Iterable[Manifest]) -> Manifest | None:
    """Of an attempt's ranks, the one that fared worst. The first to fail brings down the others."""

    def order(manifest: Manifest) -> tuple[int, float]:
        status = status_of(manifest)
        place = ("failed", "lost", "running", "finished").index(status)
        return place, manifest.heartbeat if status in ("failed", "lost") else -manifest.heartbeat

    return min(manifests, key=order, default=None)

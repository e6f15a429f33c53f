"""One writer's files in a run folder."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stepscope.formats import layout, manifest, tables, tfevents
from stepscope.formats.manifest import Manifest

MAX_UNWRITTEN = 32 << 20
"""Bytes kept for a disk that is refusing them."""

_MANIFEST_SLACK = 4096


class _Stream:
    """An append-only file. What the disk refuses is kept, and goes on from the very next byte."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self.unwritten = bytearray()

    def write(self) -> None:
        while self.unwritten:
            del self.unwritten[: self._file.write(self.unwritten)]

    def sync(self) -> None:
        with suppress(OSError):  # some network and FUSE file systems have no fsync
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


class RunFiles:
    def __init__(self, root: Path, first: Manifest) -> None:
        writer = layout.new_writer(first.attempt)
        self._manifest = root / layout.manifest_path(writer)
        self._manifest.parent.mkdir(parents=True)
        self.write_manifest(first)
        events = layout.events_path(writer, 0, started=first.started, host=first.process["host"])
        self._events = _Stream(root / events)
        self._tables = _Stream(root / layout.tables_path(writer, 0))
        self._events.unwritten += tfevents.encode_header(first.started)
        self._events.unwritten += tfevents.encode_restart(first.first_step, first.started)
        self._events.write()

    @property
    def unwritten(self) -> int:
        return len(self._events.unwritten) + len(self._tables.unwritten)

    def add(self, records: Sequence[object]) -> None:
        self._events.unwritten += tfevents.encode(records)
        self._tables.unwritten += tables.encode(records)

    def write(self) -> None:
        try:
            self._events.write()
        finally:
            self._tables.write()

    def sync(self) -> None:
        self._events.sync()
        self._tables.sync()

    def close(self) -> None:
        self._events.close()
        self._tables.close()

    def write_manifest(self, current: Manifest) -> None:
        """Replace the manifest in one move. It is padded, so a full disk has room to say so."""
        data = manifest.encode(current)
        draft = self._manifest.with_suffix(".tmp")
        try:
            draft.write_bytes(data + b" " * _MANIFEST_SLACK)
            draft.replace(self._manifest)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            room = self._manifest.stat().st_size if self._manifest.exists() else 0
            if len(data) > room:
                raise
            with self._manifest.open("r+b") as file:
                file.write(data.ljust(room))

"""An append-only stream on the local disk, as a series of files."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

SEGMENT_SIZE = 16 << 20
"""A segment ends at the first write that takes it past this size."""


@dataclass
class Segment:
    path: str
    size: int = 0
    sealed: bool = False


class Stream:
    """One thread appends and writes. Another may look at the segments, and seal the last one."""

    def __init__(self, root: Path, name: Callable[[int], str], header: Callable[[], bytes]) -> None:
        self.unwritten = bytearray()
        """Whole records to append. What the disk refuses stays, and goes on from the next byte."""
        self.segments: list[Segment] = []
        self._root, self._name, self._header = root, name, header
        self._count = 0
        self._file: FileIO | None = None
        self._mid_record = False
        self._lock = threading.Lock()

    def begin(self) -> None:
        """Create the first segment now, rather than when there is something to put in it."""
        with self._lock:
            self._open()

    def write(self) -> None:
        if not self.unwritten:
            return
        with self._lock:
            file = self._file or self._open()
            segment, self._mid_record = self.segments[-1], True
            while self.unwritten:
                written = file.write(self.unwritten)
                del self.unwritten[:written]
                segment.size += written
            self._mid_record = False
        if segment.size >= SEGMENT_SIZE:
            self.seal()

    def sync(self) -> None:
        with self._lock, suppress(OSError):  # some network and FUSE file systems have no fsync
            if self._file:
                os.fsync(self._file.fileno())

    def seal(self, *, for_good: bool = False) -> None:
        """End the open segment, unless a full disk has left a record half written."""
        with self._lock:
            if self._file and (for_good or not self._mid_record):
                with suppress(OSError):
                    os.fsync(self._file.fileno())
                with suppress(OSError):
                    self._file.close()
                self._file, self.segments[-1].sealed = None, True

    def _open(self) -> FileIO:
        path = self._name(self._count)
        (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        self._file = (self._root / path).open("xb", buffering=0)
        self._count += 1
        self.segments.append(Segment(path))
        self.unwritten[:0], self._mid_record = self._header(), True
        return self._file

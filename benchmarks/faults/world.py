"""A disk that fills and a store that fails, shared by the processes of one trial."""

import ctypes
import os
import random
import time
from contextlib import suppress
from pathlib import Path

import fsspec

_NEW_USERS, _NEW_MOUNTS = 0x10000000, 0x20000


class Disk:
    """A small tmpfs that only this process and its children see, so that ENOSPC is the kernel's."""

    def __init__(self, root):
        self.root, self._filler = root, root / "filler"
        root.mkdir()
        user, group, libc = os.geteuid(), os.getegid(), ctypes.CDLL(None, use_errno=True)
        _succeed(libc.unshare(_NEW_USERS | _NEW_MOUNTS), "make a mount namespace")
        for name, text in ("setgroups", "deny"), ("uid_map", user), ("gid_map", group):
            Path("/proc/self", name).write_text(text if text == "deny" else f"0 {text} 1")
        _succeed(libc.mount(b"tmpfs", bytes(root), b"tmpfs", 0, b"size=4m"), "mount a tmpfs")

    def leave(self, room):
        """Take all but this many bytes, or with ``None`` give everything back."""
        with self._filler.open("ab", buffering=0) as file:
            if room is not None:
                with suppress(OSError):
                    while True:
                        file.write(bytes(1 << 20))
            file.truncate(0 if room is None else max(file.tell() - room, 0))


def _succeed(result, action):
    if result:
        raise OSError(ctypes.get_errno(), f"cannot {action}: {os.strerror(ctypes.get_errno())}")


class Bucket(fsspec.AbstractFileSystem):
    """``stormy://``: whole objects in a folder, so that they outlive the job that sent them."""

    protocol = "stormy"
    folder = Path()

    @classmethod
    def serve_from(cls, folder):
        cls.folder = folder
        (folder / "objects").mkdir(parents=True)
        cls.set_weather("calm")
        fsspec.register_implementation(cls.protocol, cls, clobber=True)

    @classmethod
    def set_weather(cls, weather):
        (draft := cls._draft()).write_text(weather)
        draft.replace(cls.folder / "weather")

    def find(self, path, **options):
        objects = self._request("")
        files = ((each, each.stat()) for each in self._file(path).rglob("*") if each.is_file())
        return {
            str(file.relative_to(objects)): {
                "type": "file",
                "size": stat.st_size,
                "etag": f"{stat.st_ino}-{stat.st_mtime_ns}",
            }
            for file, stat in files
        }

    def cat_file(self, path, start=None, end=None):
        return self._request(path).read_bytes()[start:end]

    def pipe_file(self, path, value):
        target = self._request(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        (draft := self._draft()).write_bytes(value)
        draft.replace(target)
        if self._weather() == "lost_replies" and random.random() < 0.5:
            raise ConnectionResetError("the object arrived, but the reply did not")

    def _request(self, path):
        while (weather := self._weather()) == "silence":
            time.sleep(0.05)
        if weather == "outage":
            raise ConnectionRefusedError("the store is down")
        if weather == "throttling":
            time.sleep(random.uniform(0, 0.02))
            if random.random() < 0.15:
                raise OSError("SlowDown: reduce your request rate")
        return self._file(path)

    def _file(self, path):
        return self.folder / "objects" / self._strip_protocol(path)

    def _weather(self):
        return (self.folder / "weather").read_text()

    @classmethod
    def _draft(cls):
        return cls.folder / os.urandom(8).hex()

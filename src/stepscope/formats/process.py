"""The ``process`` of a manifest: enough for a reader on the same machine to see that it died."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": _pid_space()}


def is_dead(process: Mapping[str, Any]) -> bool:
    """True only when that is certain. A process on another machine is never known to be dead."""
    pid = process.get("pid")
    here = (process.get("host"), process.get("pid_space")) == (socket.gethostname(), _pid_space())
    if not here or not isinstance(pid, int) or pid <= 0:
        return False
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return not psutil.pid_exists(pid)  # /proc may hide other users' processes
    except (psutil.Error, OverflowError):
        return False


def _pid_space() -> str:
    # Containers and cloned machines can share a host name without sharing process ids.
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return ""

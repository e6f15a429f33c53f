"""What the fakes of job services share: a container, and a server that throttles."""

import itertools
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.loopback import sitecustomize


def container_env(folder):
    """Nothing of this process's own. stepscope is there only if the job has brought it."""
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        "HOME": str(folder),
        "PYTHONPATH": str(Path(sitecustomize.__file__).parent),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PIP_NO_INDEX": "1",
    }


class Container:
    """A process and all that it starts. ``lines`` has what they print, with the time of each."""

    def __init__(self, command, env, cwd):
        self.lines, self._family = [], set()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(command, env=env, cwd=cwd, **pipes)
        self._root = psutil.Process(self._process.pid)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def exit_code(self):
        return None if self._reader.is_alive() else self._process.wait()

    def stop(self, grace=60):
        """As Docker does: SIGTERM for the first process, and later SIGKILL for them all."""
        with suppress(psutil.NoSuchProcess):
            self._family |= {self._root, *self._root.children(recursive=True)}
        self._process.terminate()
        self._reader.join(grace)
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._reader.join()

    def _read(self):
        with self._process.stdout as stream:
            for line in stream:
                self.lines.append((time.time(), line.decode(errors="replace").rstrip("\n")))


class Throttle:
    """Refuses every so many requests."""

    def __init__(self, every):
        self.refused, self._every, self._count = 0, every, itertools.count(1)

    def refuses(self):
        is_refused = next(self._count) % self._every == 0
        self.refused += is_refused
        return is_refused

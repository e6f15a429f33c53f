"""The runs of someone's own Slurm job: ``runs/slurm-ID``, ``runs/slurm-ID-2`` and so on.

One job may train many times, in turn or at once, and after a requeue it may skip what it had done.
So its processes agree through small files, each created by whoever comes first. A *launch* is the
calls of ``start`` that belong together, one on each rank. Its first rank chooses the run.
"""

import json
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from stepscope.api.attempts import has_finished
from stepscope.api.invocation import Invocation, digest
from stepscope.formats.process import launcher
from stepscope.frameworks.ranks import Rank
from stepscope.record.scheduler import restart_count
from stepscope.storage.polling import Poller

_FOLDER = ".launches"
_TORCHRUN = "TORCHELASTIC_RUN_ID"
_PATIENCE = 30.0
"""How long a rank waits for the choice that another has begun to make."""


def slurm_job() -> str | None:
    """The job's id as ``squeue`` shows it, which a requeue keeps."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    job = f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID", "")
    return job if re.fullmatch(r"\d+(_\d+)?", job) else None


class SlurmRuns:
    """Finds the run of one call of ``start``. ``goes_on`` if that resumes, or has a first step."""

    def __init__(self, job: str, rank: Rank, invocation: Invocation, *, goes_on: bool) -> None:
        self._first = Path("runs", f"slurm-{job}")
        self._notes = self._first / _FOLDER
        self._rank, self._invocation, self._goes_on = rank, invocation, goes_on

    def find(self) -> Path:
        self._notes.mkdir(parents=True, exist_ok=True)
        if agent := _torchrun():  # the ranks that it starts again stay in their run
            node = os.environ.get("GROUP_RANK", str(self._rank.number))
            key = digest([restart_count(), agent, self._invocation[:3]])
            return self._path(self._agree(f"torchrun-{key}", lambda: self._join_launch(node)))
        return self._path(self._join_launch(str(self._rank.number)))

    def _join_launch(self, member: str) -> int:
        """The same script may be run again, so each rank, or each torchrun, counts its turns."""
        key = digest([restart_count(), self._rank.world_size, self._peers()])
        turn = next(turn for turn in count(1) if self._create(f"turn-{key}-{member}-{turn}"))
        return self._agree(f"launch-{key}-{turn}", self._choose_run)

    def _peers(self) -> list[object]:
        """What this process has in common with the other ranks of its launch."""
        env, size = os.environ, self._rank.world_size
        address, port = env.get("MASTER_ADDR", ""), env.get("MASTER_PORT")
        if address == "localhost" or address.startswith("127."):
            address = socket.gethostname()
        # Some scripts run a step for each node, and mpirun's step lacks the first node.
        tasks = env.get("SLURM_STEP_NUM_TASKS", "1")
        is_one_step = tasks != "1" and tasks in (str(size), env.get("GROUP_WORLD_SIZE"))
        # Tasks with nowhere to meet and settings of their own are a sweep.
        is_sweep = self._rank.is_assumed and not address
        script = self._invocation if is_sweep else self._invocation.script
        return [script, address, port, env.get("SLURM_STEP_ID") if is_one_step else None]

    def _choose_run(self) -> int:
        earlier = self._interrupted_run() if restart_count() else None
        if earlier and self._create(f"taken-{earlier}-{restart_count()}"):
            return earlier
        return next(filter(self._begin_run, count(1)))

    def _begin_run(self, number: int) -> bool:
        if number > 1 and self._path(number).exists():
            return False
        is_new = self._create(f"run-{number}", json.dumps(self._invocation))
        return is_new and self._create(f"taken-{number}-{restart_count()}")

    def _interrupted_run(self) -> int | None:
        """The run that this launch restarts. If in doubt none, as a new run hides nothing."""
        own, runs = self._invocation, self._runs()
        for fields in 4, 3, 2:  # all of it; without the config; only the script
            alike = [number for number, its in runs.items() if its[:fields] == own[:fields]]
            if len(alike) > 1:
                return None
            if alike:
                is_sure = fields == len(own) or self._goes_on
                return alike[0] if is_sure or not has_finished(self._path(alike[0])) else None
        return None

    def _runs(self) -> dict[int, Invocation]:
        runs = {}
        for path in self._notes.glob("run-*"):
            with suppress(ValueError, TypeError):  # it is being written, by another launch
                number = int(path.name.removeprefix("run-"))
                runs[number] = Invocation(*json.loads(path.read_bytes()))
        return runs

    def _path(self, number: int) -> Path:
        return self._first if number == 1 else self._first.with_name(f"{self._first.name}-{number}")

    def _create(self, name: str, text: str = "") -> bool:
        """Whether this process was the first to. That is atomic on NFS too, unlike many locks."""
        try:
            with (self._notes / name).open("x") as file:
                file.write(text)
        except FileExistsError:
            return False
        return True

    def _agree(self, name: str, choose: Callable[[], int]) -> int:
        path = self._notes / name
        if self._create(name):
            path.write_text(f"{(number := choose())}\n")
            return number
        for _ in Poller(0.05, timeout=_PATIENCE):
            with suppress(FileNotFoundError):
                if (text := path.read_text()).endswith("\n"):
                    return int(text)
        raise TimeoutError(f"no rank has written {path}")


def _torchrun() -> list[object] | None:
    """The torchrun that started this process, perhaps through a shell."""
    if _TORCHRUN not in os.environ:
        return None
    return [socket.gethostname(), launcher(_TORCHRUN).pid, os.environ.get("SLURM_STEP_ID")]

"""The run that this process has from its launcher or scheduler, for a ``start`` that names none."""

import json
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from stepscope.api.invocation import Invocation
from stepscope.api.kubernetes_runs import kubernetes_run
from stepscope.api.slurm_runs import SlurmRuns, slurm_job
from stepscope.errors import StepscopeError, describe
from stepscope.frameworks.ranks import Rank
from stepscope.notices import could_not
from stepscope.record.scheduler import restart_count
from stepscope.storage.sagemaker import container_run

RECORDED = "recorded"
"""The claim of any of a job's processes that has begun a run."""
LEFT_TO_SCRIPT = "left"
"""The claim of any whose model was not recorded, because the script was to call ``start``."""

_turns: "defaultdict[Rank, count[int]]" = defaultdict(lambda: count(1))
_calls: "defaultdict[object, count[int]]" = defaultdict(lambda: count(1))


def job_output() -> str | None:
    folder = os.environ.get("STEPSCOPE_RUN") or container_run()
    return str(folder) if folder else None


def assigned_run(rank: Rank) -> str | None:
    """The job's output. Later runs of the job go below it, or each would hide the one before."""
    if not (output := job_output()):
        return None
    name = f"run-{rank.world_size}-{rank.number}"
    turn = next(turn for turn in _turns[rank] if claim(f"{name}-{turn}") is None)
    return output if turn == 1 else f"{output.rstrip('/')}/run-{turn}"


def scheduled_run(rank: Rank, config: Mapping[str, Any], *, goes_on: bool) -> Path | None:
    """The folder that every rank and every restart finds, in a job of Slurm's or Kubernetes'."""
    job = slurm_job()
    invocation = Invocation.here(next(_calls[os.getpid(), job, restart_count(), rank[:2]]), config)
    if job is None:
        return kubernetes_run(rank, invocation, goes_on=goes_on)
    try:
        return SlurmRuns(job, rank, invocation, goes_on=goes_on).find()
    except (OSError, ValueError, StepscopeError) as error:
        could_not("agree on a folder with the job's other ranks", describe(error))
        return None


def script_arguments() -> dict[str, Any]:
    """What the script has parsed, as noted by the ``sitecustomize`` of ``stepscope run``."""
    noted = vars(multiprocessing.current_process()).get("_config", {})
    return dict(json.loads(noted.get("stepscope_arguments", "{}")))


def claim(name: str, note: str = "-") -> str | None:
    """Be the first of the job's processes on this machine, or else get the first one's note."""
    if home := os.environ.get("STEPSCOPE_JOB"):
        path = Path(home, f"claim-{name}")
        with suppress(OSError):
            try:
                path.symlink_to(note)  # unlike a file, a link appears with its content
            except FileExistsError:
                return str(path.readlink())
    return None

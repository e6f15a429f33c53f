"""The run of a job on Kubernetes, under Kubeflow or JobSet.

A pod is not told that it is a restart, and may share no disk with the others. So the run's name is
made only of what every pod knows, and what every restart knows again.
"""

import os
import re
import socket
from itertools import count
from pathlib import Path

from stepscope.api.attempts import has_finished
from stepscope.api.invocation import Invocation, digest
from stepscope.frameworks.ranks import Rank

_FIRST_POD = re.compile(r"(.+?)(?:-node-0-0|-master-0|-worker-0|-\d+-0)")
"""As Kubeflow Trainer, its older operator and JobSet name the pod where ranks meet."""
_INDEXES = re.compile(r"(-\d{1,5}){1,2}$")


def kubernetes_run(rank: Rank, invocation: Invocation, *, goes_on: bool) -> Path | None:
    """``goes_on`` if the call of ``start`` resumes, or has a first step."""
    first_pod, own_pod = _first_pod(), _indexed_pod()
    job = os.environ.get("JOBSET_NAME") or _job_of(first_pod) or _INDEXES.sub("", own_pod)
    if not job:
        return None
    # A pod that trains alone is one task of a sweep, and a set may hold several groups.
    indexes = [os.environ.get(name) for name in ("JOB_INDEX", "JOB_COMPLETION_INDEX")]
    place = [own_pod, indexes] if rank.world_size == 1 else first_pod
    tail = digest([place, invocation.script, invocation.arguments])[:8]
    name = f"{job}-{tail}" + (f"-{invocation.call}" if invocation.call > 1 else "")
    return _of_this_job(Path("runs", re.sub(r"[^\w.-]", "-", name)), goes_on)


def _of_this_job(first: Path, goes_on: bool) -> Path:
    """A finished run was that of an earlier job of this name, which a new attempt would hide."""
    last = first
    for number in count(2):
        if not (following := first.with_name(f"{first.name}_{number}")).exists():
            break
        last = following
    return following if not goes_on and has_finished(last) else last


def _first_pod() -> str:
    """Its name, where the job's variables give one. An IP address would change at a restart."""
    on_kubernetes = "KUBERNETES_SERVICE_HOST" in os.environ or "JOBSET_NAME" in os.environ
    for variable in "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT", "MASTER_ADDR":
        name = re.split(r"[.:]", os.environ.get(variable, ""))[0]
        if _FIRST_POD.fullmatch(name) and (on_kubernetes or variable.startswith("PET_")):
            return name
    return ""


def _job_of(first_pod: str) -> str:
    found = _FIRST_POD.fullmatch(first_pod)
    return found[1] if found else ""


def _indexed_pod() -> str:
    """This pod's name if it is of an indexed job, as a set's are. A restart keeps such a name."""
    name = os.environ.get("HOSTNAME") or socket.gethostname()
    index = os.environ.get("JOB_COMPLETION_INDEX")
    return name if index and name.endswith(f"-{index}") else ""

"""Trials with several processes on one run: ranks, spawned workers, a rival job and preemption.

Nothing here is killed without warning, so nothing at all may be lost or hidden.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import stepscope
from benchmarks.faults.trial import HUNG_AFTER, Outcome

LAUNCHERS = {
    "torchrun": lambda rank, size: {"RANK": rank, "WORLD_SIZE": size},
    "srun": lambda rank, size: {"SLURM_PROCID": rank, "SLURM_NTASKS": size},
    "mpirun": lambda rank, size: {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size},
    "TF_CONFIG": lambda rank, size: {
        "TF_CONFIG": json.dumps(
            {"cluster": {"worker": ["host"] * size}, "task": {"type": "worker", "index": rank}}
        )
    },
}
HANDLERS = {"none": -signal.SIGTERM, "native": -signal.SIGTERM, "exit": 143, "_exit": 7}
"""What SIGTERM meets, and the exit code that must come of it. ``native``: none, and a stuck job."""

_SCRIPT = Path(__file__).with_name("member.py")


class Launch(NamedTuple):
    ranks: int
    steps: int
    goes_back: int
    """How many steps before the last launch's end its checkpoint is."""
    workers: str | None
    handler: str | None
    """``None`` if it is not preempted."""
    has_rival: bool


class Plan(NamedTuple):
    is_remote: bool
    launcher: str
    launches: list[Launch]


def draw(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 3)
    launches = [
        Launch(
            ranks=rng.choice([1, 1, 2, 3]),
            steps=rng.randint(20, 300),
            goes_back=rng.choice([0, 0, 5, 15]),
            workers=rng.choice([None, "spawn", "forkserver"]),
            handler=rng.choice([*HANDLERS] + [None] * 4 * (number == count - 1)),
            has_rival=number == count - 1 and rng.random() < 0.35,
        )
        for number in range(count)
    ]
    return Plan(rng.random() < 0.6, rng.choice([*LAUNCHERS]), launches)


def run(seed, folder, slack):
    plan, rng, broken, counts = draw(seed), random.Random(seed), [], Counter()
    uri, spool = f"{'local://' * plan.is_remote}{folder}/run", folder / "spool"
    os.environ |= {"STEPSCOPE_SPOOL_DIR": str(spool), "STEPSCOPE_CACHE_MB": "0"}
    logged, current, end = [], [], 0
    errors = os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def start(number, first, launch, rank):
        options = [uri, number, first, launch.steps, launch.workers, launch.handler]
        variables = LAUNCHERS[plan.launcher](rank, launch.ranks)
        return subprocess.Popen(
            [sys.executable, _SCRIPT, json.dumps(options)],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
        )

    def expect(number, first, launch):
        tags = ["count", *(f"rank-{rank}/count" for rank in range(1, launch.ranks))]
        points = [
            (tag, step, number) for tag in tags for step in range(first, first + launch.steps)
        ]
        points += [
            (tag.replace("count", "worker"), first, number) for tag in tags if launch.workers
        ]
        logged.extend(points)
        current.extend(points)

    for number, launch in enumerate(plan.launches):
        first = max(end - launch.goes_back, 0)
        end, current[:] = first + launch.steps, [each for each in current if each[1] < first]
        ranks = [
            start(number, first, launch, r) for r in rng.sample(range(launch.ranks), launch.ranks)
        ]
        expect(number, first, launch)
        for each in ranks:
            each.stdout.readline()  # it has logged all but its last step
        if launch.has_rival:
            rival = Launch(1, 30, 0, None, None, False)
            start(len(plan.launches), 0, rival, 0).communicate(b"\n", timeout=HUNG_AFTER)
            expect(len(plan.launches), 0, rival)
        broken += _end(ranks, launch.handler, slack)
        shutil.rmtree(spool, ignore_errors=True)  # the machines are gone
        counts += {"launches": 1, "ranks": launch.ranks, "rival jobs": launch.has_rival}
        counts += {f"workers: {launch.workers}": 1, f"preemptions: {launch.handler}": 1}
    counts["points logged by crowds"] = len(logged)
    counts -= {name: counts[name] for name in counts if name.endswith("None")}
    if broken := broken + _judge(uri, plan.launches[-1], logged, current):
        broken.append(f"they printed:\n{(folder / 'stderr').read_text()}")
    return Outcome(seed, broken, counts)


def _end(ranks, handler, slack):
    for each in ranks:
        each.stdin.write(b"\n")
        each.stdin.flush()
    for each in ranks if handler else ():
        each.stdout.readline()
        each.terminate()
    began, codes = time.monotonic(), [*map(_exit_code, ranks)]
    broken = [f"a rank exited with {code}" for code in codes if code != HANDLERS.get(handler, 0)]
    return broken + ["it outlasted its grace"] * (time.monotonic() - began > 30 + slack)


def _exit_code(process):
    try:
        return process.wait(HUNG_AFTER)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def _judge(uri, last, logged, current):
    broken, run = [], stepscope.load(uri)
    for history, wanted in ("all", logged), ("latest", current):
        with warnings.catch_warnings(action="error"):
            frame = run.scalars(history=history)
        found = Counter(frame[["tag", "step", "value"]].itertuples(index=False, name=None))
        for what, points in ("lacks", Counter(wanted) - found), ("adds", found - Counter(wanted)):
            if points:
                broken.append(f"history={history} {what} {len(points)}, such as {min(points)}")
    alarms = Counter(each.rule for each in stepscope.check(uri) if each.severity != "info")
    if alarms != +Counter(crashed=bool(last.handler), not_measured=last.has_rival):
        broken.append(f"check found {dict(alarms)}")
    return broken

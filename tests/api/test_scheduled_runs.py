"""Where ``start()`` records under a scheduler's variables. ``tests/jobs`` has a real Slurm."""

import json
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import stepscope
from stepscope.api import job_run
from stepscope.api.invocation import Invocation
from stepscope.api.slurm_runs import SlurmRuns
from stepscope.frameworks.ranks import Rank, this_rank
from stepscope.record.scheduler import termination_reason
from tests.helpers import points

GROUP = {"WORLD_SIZE": 2, "MASTER_ADDR": "node1", "MASTER_PORT": 29500}


def writers(run):
    """The attempt and the rank of each."""
    manifests = (json.loads(path.read_text()) for path in Path(run).glob("stepscope/*/writer.json"))
    return sorted((each["attempt"], each["rank"]) for each in manifests)


@pytest.fixture
def process(tmp_path, monkeypatch):
    """Acts as a new process that logs one value in each of its runs. Gives the last one's name."""
    monkeypatch.chdir(tmp_path)

    def process(command="train.py", value=0, *, runs=1, fails=False, start=None, **variables):
        job_run._calls.clear()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", command.split())
            patch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
            for name, each in variables.items():
                patch.setenv(name, str(each))
            for _ in range(runs):
                with suppress(KeyError), stepscope.start(**start or {}) as recorder:
                    recorder.log({"loss": value})
                    if fails:
                        raise KeyError
        return Path(recorder.uri).name

    return process


@pytest.fixture
def in_slurm(process):
    def in_slurm(*args, restart=0, **options):
        return process(*args, SLURM_JOB_ID=41, SLURM_RESTART_COUNT=restart, **options)

    return in_slurm


def test_all_ranks_and_restarts_of_a_slurm_job_share_a_run(in_slurm):
    for restart in 0, 1:
        for rank in 1, 0:
            command, start = (
                f"train.py --node-rank {rank}",
                {"config": {"seed": rank}, "step": restart},
            )
            found = in_slurm(command, restart, restart=restart, start=start, RANK=rank, **GROUP)
            assert found == "slurm-41"
    assert writers("runs/slurm-41") == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert points("runs/slurm-41") == [(0, 0), (1, 1)]


def test_each_task_of_an_array_has_its_run(process):
    array = {"SLURM_ARRAY_JOB_ID": 41}
    found = [process(SLURM_JOB_ID=42 + n, SLURM_ARRAY_TASK_ID=n, **array) for n in (0, 1)]
    assert found == ["slurm-41_0", "slurm-41_1"]


def test_successive_scripts_and_calls_get_runs_of_their_own(in_slurm):
    for command in "train.py", "train.py", "tune.py":
        assert len({in_slurm(command, runs=2, RANK=rank, **GROUP) for rank in (0, 1)}) == 1
    assert [writers(run) for run in Path("runs").iterdir()] == [[(0, 0), (0, 1)]] * 6


@pytest.mark.parametrize(
    "launches",
    [
        [{"command": name} for name in ("pretrain.py", "tune.py", "evaluate.py")],
        [{"command": f"train.py --lora-rank {n}"} for n in (4, 8, 16)],
        [{"start": {"config": {"seed": n}}} for n in range(3)],
    ],
    ids=["script", "arguments", "config"],
)
def test_a_requeued_job_that_skips_what_it_had_done_hides_none_of_it(in_slurm, launches):
    done, interrupted, new = launches
    in_slurm(value=1, **done)
    in_slurm(value=2, fails=True, **interrupted)
    assert in_slurm(value=3, restart=1, **interrupted) == "slurm-41-2"
    assert in_slurm(value=4, restart=1, **new) == "slurm-41-3"
    assert [points(run) for run in sorted(Path("runs").iterdir())] == [[(0, n)] for n in (1, 3, 4)]


@pytest.mark.parametrize(
    ("fails", "start", "run"),
    [(True, {}, "slurm-41"), (False, {"step": 1}, "slurm-41"), (False, {}, "slurm-41-2")],
)
def test_a_restart_with_other_arguments_hides_no_finished_run(in_slurm, fails, start, run):
    in_slurm("train.py", fails=fails)
    assert in_slurm("train.py --from last.ckpt", restart=1, start=start) == run


def test_a_restart_that_could_be_of_several_runs_is_a_new_one(in_slurm):
    found = [in_slurm(restart=restart) for restart in (0, 0, 1)]
    assert found == ["slurm-41", "slurm-41-2", "slurm-41-3"]


def test_a_sweeps_tasks_get_a_run_each_or_else_keep_all_their_scalars(in_slurm):
    def tasks(command):
        each = [{"SLURM_PROCID": task, "SLURM_NTASKS": 2} for task in (0, 1)]
        return [in_slurm(command.format(n), n, **each[n]) for n in (0, 1)]

    assert tasks("sweep.py --lr {}") == ["slurm-41", "slurm-41-2"]
    assert points("runs/slurm-41-2") == [(0, 1)]
    assert tasks("same.py") == ["slurm-41-3"] * 2
    assert [points("runs/slurm-41-3", tag) for tag in ("loss", "rank-1/loss")] == [
        [(0, 0)],
        [(0, 1)],
    ]


def test_ranks_that_torchrun_starts_again_stay_in_their_run(in_slurm):
    for port in 1000, 1001:
        for rank in 0, 1:
            launcher = GROUP | {"MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "a", "GROUP_RANK": 0}
            assert in_slurm(RANK=rank, **launcher) == "slurm-41"
    assert writers("runs/slurm-41") == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_launches_that_begin_at_once_each_agree_on_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def find(task):
        call = Invocation(f"script{task % 4}", 1, "", "")
        return SlurmRuns("41", Rank(task // 4, 8), call, goes_on=False).find()

    with ThreadPoolExecutor(32) as pool:
        found = list(pool.map(find, range(32)))
    assert len(set(found)) == 4
    assert found == found[:4] * 8


@pytest.mark.parametrize(
    "pod",
    [
        lambda n: {"PET_MASTER_ADDR": "llm-node-0-0.llm", "PET_NNODES": 2, "PET_NODE_RANK": n},
        lambda n: {"PET_MASTER_ADDR": "llm-master-0", "WORLD_SIZE": 2, "RANK": n},
        lambda n: {"JOBSET_NAME": "llm", "WORLD_SIZE": 2, "JOB_COMPLETION_INDEX": n},
        lambda n: {"HOSTNAME": f"llm-0-{n}", "WORLD_SIZE": 2, "JOB_COMPLETION_INDEX": n},
    ],
    ids=["trainer", "operator", "jobset", "indexed"],
)
def test_all_pods_and_restarts_of_a_kubernetes_job_share_a_run(process, pod):
    resume = {"resume": True}
    (name,) = {process(value=n, start=resume, **pod(rank)) for n in (5, 6) for rank in (0, 1)}
    assert name.startswith("llm-")
    assert writers(f"runs/{name}") == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert points(f"runs/{name}") == [(0, 5), (1, 6)]
    others = [
        process("tune.py", **pod(0)),
        process("train.py 2", **pod(0)),
        process(runs=2, **pod(0)),
    ]
    assert len({name, *others}) == 4


def test_pods_that_train_alone_get_a_run_each(process):
    found = [process(fails=True, JOBSET_NAME="a", JOB_COMPLETION_INDEX=it) for it in (0, 1, 0)]
    assert found[0] == found[2] != found[1]


def test_a_kubernetes_job_does_not_hide_the_finished_run_of_its_namesake(process):
    first = process(value=1, JOBSET_NAME="llm")
    later = [
        process(value=2, fails=True, JOBSET_NAME="llm"),
        process(value=3, JOBSET_NAME="llm"),
        process(value=4, start={"resume": True}, JOBSET_NAME="llm"),
        process(value=5, JOBSET_NAME="llm"),
    ]
    assert later == [f"{first}_2"] * 3 + [f"{first}_3"]
    assert points(f"runs/{first}") == [(0, 1)]
    assert points(f"runs/{first}_2") == [(0, 3), (1, 4)]


def test_a_master_on_an_ordinary_machine_makes_no_job(process):
    assert len({process(PET_MASTER_ADDR="gpu-01", MASTER_ADDR="rack-2-0") for _ in range(2)}) == 2


def test_a_pods_own_processes_are_ranks(monkeypatch):
    variables = {"PET_NNODES": 3, "PET_NODE_RANK": 2, "PET_NPROC_PER_NODE": 4, "LOCAL_RANK": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert this_rank() == Rank(9, 12)


def test_no_reason_is_given_where_slurm_cannot_be_asked(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    assert termination_reason() is None
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    assert termination_reason() is None
    (hanging := tmp_path / "scontrol").write_text("#!/bin/sh\nexec /bin/sleep 600\n")
    hanging.chmod(0o755)
    monkeypatch.setattr("stepscope.record.scheduler._TIMEOUT", 0.2)
    assert termination_reason() is None

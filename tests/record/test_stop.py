"""A requested stop comes between two steps, and on every rank after the same one."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import ModuleType

import pytest
import torch

import stepscope
from stepscope import StopTraining
from tests.helpers import free_port, mlp, not_measured, points, regression_loss
from tests.record import stopping_job


def loop(recorder, model, taken, *, micro_batches=1, scaler=None):
    """The loss is NaN from step 3 on, and the rules have seen that by the end of step 4."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    recorder.watch(model, optimizer, scaler=scaler)
    for step in range(20):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            loss = regression_loss(model) * (torch.nan if step >= 3 else 1)
            scaler.scale(loss).backward()
        taken.append(step)
        scaler.step(optimizer)
        scaler.update()
        recorder.log({"loss": loss})
        if step == 4:
            recorder.flush()


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("scaled", [False, True])
def test_it_stops_before_the_next_step_with_the_last_one_whole(tmp_path, micro_batches, scaled):
    taken, scaler = [], torch.amp.GradScaler("cpu") if scaled else None
    recorder = stepscope.start(tmp_path, on_finding="stop")
    with pytest.raises(StopTraining, match="non_finite  step 3") as stop, recorder:
        loop(recorder, mlp(), taken, micro_batches=micro_batches, scaler=scaler)
    run = stepscope.load(tmp_path)
    assert taken[-1] in (3, 4)
    assert [step for step, _ in points(tmp_path)] == taken == sorted({*run.stats()["step"]})
    assert run.error.startswith("StopTraining: critical  non_finite")
    assert "Could not" not in not_measured(tmp_path)
    assert pickle.loads(pickle.dumps(stop.value)).finding == stop.value.finding


@pytest.mark.parametrize("scaled", [False, True])
def test_it_stops_a_model_whose_passes_are_not_seen(tmp_path, scaled):
    taken, scaler = [], torch.amp.GradScaler("cpu") if scaled else None
    model = mlp()
    model.compile(backend="eager")
    with pytest.raises(StopTraining), stepscope.start(tmp_path, on_finding="stop") as recorder:
        loop(recorder, model, taken, scaler=scaler)
    assert taken[-1] <= 6


def test_a_callback_may_stop_a_loop_that_only_logs_and_it_is_stopped_once(tmp_path):
    def stop(finding):
        raise StopTraining

    with stepscope.start(tmp_path, on_finding=stop) as recorder:
        for value in [1.0] * 30 + [50.0]:
            recorder.log({"loss": value})
        recorder.flush()
        with pytest.raises(StopTraining, match="loss_spike"):
            recorder.log({"loss": 1.0})
        recorder.log({"loss": 1.0})
    assert len(points(tmp_path)) == 33


def test_only_the_training_thread_is_stopped(tmp_path):
    on_finding = {"loss_spike": "stop"}
    with (
        stepscope.start(tmp_path, on_finding=on_finding) as recorder,
        ThreadPoolExecutor() as other,
    ):
        for value in [1.0] * 30 + [50.0]:
            recorder.log({"loss": value})
        recorder.flush()
        recorder.save_tensor("marker", 0.0, step=31)
        other.submit(recorder.log, {"temperature": 60}).result()
        with pytest.raises(StopTraining):
            recorder.log({"loss": 1})


def test_a_warning_stops_nothing_unless_it_is_named(tmp_path):
    with stepscope.start(tmp_path, on_finding="stop") as recorder:
        for value in [1.0] * 30 + [50.0, 1.0, 1.0]:
            recorder.log({"loss": value})
            recorder.flush()
    assert [finding.rule for finding in stepscope.load(tmp_path).findings()] == ["loss_spike"]


@pytest.mark.parametrize("uses_mpi", [False, True])
def test_a_task_stops_alone_unless_others_may_wait_for_it(tmp_path, monkeypatch, uses_mpi):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "2")
    if uses_mpi:
        monkeypatch.setitem(sys.modules, "mpi4py.MPI", ModuleType("mpi4py.MPI"))
    taken = []
    with suppress(StopTraining), stepscope.start(tmp_path, on_finding="stop") as recorder:
        loop(recorder, mlp(), taken)
    assert (len(taken) == 20) == uses_mpi


@pytest.mark.slow
def test_ranks_stop_at_the_same_step_or_not_at_all_and_the_one_at_fault_is_replayed(tmp_path):
    port, loopback = free_port(), "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, stopping_job.__file__, tmp_path, str(rank), str(port)],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        (first, complaints), (second, more) = (rank.communicate(timeout=120) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], complaints + more
    assert first == second
    assert [finder for _, finder in json.loads(first)] == [0, 1, 0, 1, None]
    assert (complaints + more).count("could not stop training: not every rank answered") == 1
    replayed = stepscope.replay(tmp_path / "nan", 2, torch.nn.Linear(4, 1))
    assert (replayed.rank, replayed.phase, replayed.rows) == (1, "input", (6,))

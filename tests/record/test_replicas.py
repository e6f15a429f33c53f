"""What ranks leave out because rank 0 has it, and what they keep because it has not."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest

import stepscope
from benchmarks import synthetic
from stepscope.errors import StorageError
from stepscope.record.sinks import ranks as sinks
from stepscope.rules.tags import GRADIENT_NORM, LEARNING_RATE
from stepscope.schema.table import join
from stepscope.schema.tables import REPLICAS, UPDATES
from tests.helpers import alarms, not_measured, points

pytestmark = pytest.mark.slow

TENSORS, STEPS, DRIFTS = 48, 60, 40


@pytest.fixture(autouse=True)
def _prompt_bulletins(monkeypatch):
    monkeypatch.setattr(sinks, "_INTERVAL", 0)


def train(folder, changes, *, steps=STEPS, loss_on=None, before_close=lambda: None, **options):
    """The ranks take each step in turn. Returns each one's norms."""
    norms = [[] for _ in changes]
    with ExitStack() as stack:
        jobs = [
            synthetic.job(folder, TENSORS, rank, len(changes), **options)
            for rank in range(len(changes))
        ]
        jobs = [stack.enter_context(each) for each in jobs]
        for job in jobs if loss_on is not None else ():
            if job.rank not in loss_on:
                job.recorder.log = lambda values, log=job.recorder.log: log({"lr": 3e-4})
        for _ in range(steps):
            for job, change, own in zip(jobs, changes, norms, strict=True):
                job.step(lambda *it, change=change, own=own: (change(*it), own.append(it[1:])))
        before_close()
    return np.array(norms)


def alike(step, weights, gradients):
    pass


def drifting(step, weights, gradients):
    weights[6] *= 1 + 1e-4 * max(step - DRIFTS + 1, 0)


def stored(folder, rank, table=UPDATES):
    return join([*stepscope.load(folder)._contents.scan(table, rank=rank)])


def assert_whole(folder, norms):
    for rank, own in enumerate(norms):
        rows = stored(folder, rank)
        assert rows.step.tolist() == [*range(len(own))]
        np.testing.assert_array_equal(np.stack([rows.weight_norms, rows.gradient_norms], 1), own)


def test_a_replica_stores_checksums_and_reads_back_exactly(tmp_path):
    assert_whole(tmp_path, train(tmp_path, [alike] * 3))
    assert len(stored(tmp_path, 2, REPLICAS)) > STEPS - 5
    assert not alarms(tmp_path)
    run = stepscope.load(tmp_path)
    columns = ["step", "tag", "role", "norm"]
    own, first = (run.stats(rank=it).query("role != 'output'")[columns] for it in (2, 0))
    assert own.equals(first)


def test_drift_is_found_at_its_step_and_in_its_layer_and_loses_no_norm(tmp_path):
    assert_whole(tmp_path, train(tmp_path, [alike, alike, drifting]))
    (finding,) = alarms(tmp_path)
    assert (finding.rule, finding.step, finding.rank) == ("replica_drift", DRIFTS, 2)
    assert finding.layer == synthetic.parameters_of(TENSORS)[6].layer


def test_a_rank_that_is_no_replica_stores_all_its_own(tmp_path):
    assert_whole(tmp_path, train(tmp_path, [alike, lambda _, weights, __: weights.sort()]))
    assert not any(stepscope.load(tmp_path)._contents.scan(REPLICAS, rank=1))


@pytest.mark.parametrize("seed", range(3))
def test_no_norm_is_lost_however_a_rank_comes_and_goes(tmp_path, seed):
    odd = np.random.default_rng(seed).choice([1, 1.5, np.nan], STEPS, p=[0.85, 0.1, 0.05])

    def now_and_then(step, weights, gradients):
        gradients[3] *= odd[step]

    assert_whole(tmp_path, train(tmp_path, [alike, now_and_then]))


def test_a_replica_that_is_killed_as_it_strays_is_not_called_healthy(tmp_path, monkeypatch):
    def unheard(step, weights, gradients):
        if step == DRIFTS:
            monkeypatch.setattr(sinks.ReplicaFilter, "listen", lambda self: None)
        drifting(step, weights, gradients)

    killed = tmp_path / "killed"
    train(
        tmp_path / "a",
        [alike, unheard],
        before_close=lambda: shutil.copytree(tmp_path / "a", killed),
    )
    monkeypatch.setattr("stepscope.read.status.is_alive", lambda process: False)
    assert f"From step {DRIFTS} the norms of rank 1 are not those of rank 0" in not_measured(killed)


def test_a_loss_that_only_the_last_stage_has_is_the_runs(tmp_path):
    train(tmp_path, [alike] * 4, loss_on={2, 3})
    run = stepscope.load(tmp_path)
    assert [step for step, _ in points(tmp_path)] == [*range(STEPS)]
    assert set(run.scalars()["tag"]) == {"loss", "lr", GRADIENT_NORM, LEARNING_RATE}
    assert "No training loss" not in not_measured(tmp_path)


def test_the_last_stages_rules_see_its_loss_while_the_job_runs(tmp_path):
    heard = []
    with (
        synthetic.job(tmp_path, 4, 0, 2) as first,
        synthetic.job(tmp_path, 4, 1, 2, on_finding=heard.append) as last,
    ):
        first.recorder.log = lambda values: None
        last.loss = lambda step: 50.0 if step == 30 else 1.0
        for _ in range(35):
            first.step()
            last.step()
        last.recorder.flush()
        assert [(each.rule, each.step, each.rank) for each in heard] == [("loss_spike", 30, 1)]
    assert [(each.rule, each.step) for each in alarms(tmp_path)] == [("loss_spike", 30)]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_pipeline_keeps_its_loss_whichever_rank_ends_first(tmp_path, monkeypatch, order):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in order:
        monkeypatch.setenv("RANK", str(rank))
        with stepscope.start(tmp_path) as recorder:
            recorder.log({"loss": float("nan")} if rank else {"lr": 0.1})
    assert [step for step, _ in points(tmp_path)] == [0]
    assert [(each.rule, each.rank) for each in alarms(tmp_path)] == [("non_finite", 1)]


def test_no_other_rank_writes_events_while_rank_0_has_the_loss(tmp_path):
    train(tmp_path, [alike] * 2, steps=5)
    assert not [*tmp_path.glob("rank-*")]


def test_each_stages_own_loss_is_kept_whatever_rank_0_logs_besides(tmp_path):
    tags = [["aux_loss"], ["aux_loss", "z_loss"], ["aux_loss", "loss"], ["loss"]]
    with ExitStack() as stack:
        jobs = [stack.enter_context(synthetic.job(tmp_path, 4, rank, 4)) for rank in range(4)]
        for job, own in zip(jobs, tags, strict=True):
            job.recorder.log = lambda _, log=job.recorder.log, own=own, job=job: log(
                {tag: np.nan if (tag, job.done) == ("loss", 25) else job.rank + 1 for tag in own}
            )
        for _ in range(30):
            for job in jobs:
                job.step()
        type(jobs[0].recorder).log(jobs[0].recorder, {"final_train_loss": 1})
    scalars = stepscope.load(tmp_path).scalars()
    frame = scalars[scalars["tag"].str.endswith("loss")].groupby("tag", observed=True)["value"]
    assert frame.max().to_dict() == {"aux_loss": 1, "z_loss": 2, "loss": 3, "final_train_loss": 1}
    assert frame.size().tolist() == [30, 1, 30, 30]
    assert [(each.rule, each.step, each.rank) for each in alarms(tmp_path)] == [
        ("non_finite", 25, 2)
    ]


def test_norms_that_rank_0_had_at_another_step_are_not_taken_for_its_own(tmp_path):
    earlier = []

    def repeating(step, weights, gradients):
        earlier.append((weights.copy(), gradients.copy()))
        weights[:], gradients[:] = earlier[min(step, 30)]

    assert_whole(tmp_path, train(tmp_path, [alike, repeating]))


def test_a_read_that_fails_once_is_an_error_and_is_not_remembered(tmp_path, monkeypatch):
    train(tmp_path, [alike, drifting])
    monkeypatch.setattr("stepscope.api.checking._WORTH_KEEPING", 0)

    def unreachable(*_):
        raise StorageError("503")

    with monkeypatch.context() as outage:
        outage.setattr("stepscope.api.stored_run.RunView.scan", unreachable)
        with pytest.raises(StorageError, match="503"):
            stepscope.check(tmp_path)
    assert [each.rule for each in alarms(tmp_path)] == ["replica_drift"]

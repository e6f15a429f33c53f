"""Ranks as threads of one process, which average what a job's collectives would."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import stepscope
from stepscope.frameworks.ranks import Rank
from stepscope.server.state import ServerState
from tests.helpers import mlp, not_measured

pytestmark = pytest.mark.slow

RULES = ["replica_drift", "duplicate_data"]


def rows(seed, step):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(1000 * seed + step))


@pytest.fixture
def job(tmp_path, monkeypatch):
    local = threading.local()
    for place in "api.recording", "frameworks.torch.watcher":
        monkeypatch.setattr(f"stepscope.{place}.this_rank", lambda: local.rank, raising=False)

    def job(
        models, *, seeds=None, shares=None, after=None, steps=30, adam=False, rate=0.01, clip=None
    ):
        """``shares(step, name)`` lists the groups of ranks that average a gradient."""
        ranks, barrier = range(len(models)), threading.Barrier(len(models), timeout=60)

        def average(step):
            for name, _ in models[0].named_parameters():
                for group in shares(step, name) if shares else [ranks]:
                    tensors = [models[rank].get_parameter(name) for rank in group]
                    mean = torch.stack([each.grad for each in tensors]).mean(0)
                    for each in tensors:
                        each.grad = mean.clone()

        def together(rank, action, *args):
            barrier.wait()
            with torch.no_grad():
                rank or action(*args)
            barrier.wait()

        def train(rank):
            local.rank, model = Rank(rank, len(models)), models[rank]
            optimizer = (torch.optim.Adam if adam else torch.optim.SGD)(model.parameters(), rate)
            with stepscope.start(tmp_path, rules=[]) as recorder:
                recorder.watch(model, optimizer)
                for step in range(steps):
                    inputs = rows(seeds(rank, step) if seeds else rank, step)
                    optimizer.zero_grad()
                    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
                    together(rank, average, step)
                    if rank == clip:
                        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                    optimizer.step()
                    together(rank, after or (lambda *_: None), step, models)

        with ThreadPoolExecutor(len(models)) as pool:
            list(pool.map(train, ranks))
        found = stepscope.check(tmp_path, rules=RULES)
        return [each for each in found if each.rule in RULES]

    return job


def copies(count):
    return [mlp() for _ in range(count)]


def brief(findings):
    return [(f.rule, f.severity, f.step, f.layer, f.rank) for f in findings]


def never(step, name):
    return []


def with_own_middles(count, seed=lambda rank: rank):
    models = copies(count)
    for rank, model in enumerate(models):
        model[2] = copy.deepcopy(mlp(seed(rank))[2])
    return models


@pytest.mark.parametrize("adam", [False, True])
def test_a_healthy_job_is_quiet(job, tmp_path, adam):
    assert job(copies(3), adam=adam) == []
    assert "compared" not in not_measured(tmp_path)


@pytest.mark.parametrize(("count", "odd", "at"), [(2, 1, 11), (2, 0, 11), (4, 0, 11), (3, 2, 1)])
def test_a_change_to_one_copy_names_its_step_layer_and_rank(job, count, odd, at):
    def after(step, models):
        if step == at:
            models[odd][2].weight.mul_(1.05)

    found = job(copies(count), after=after)
    assert brief(found) == [("replica_drift", "warning", at + 1, "2", odd)]


def test_a_step_whose_gradients_were_not_averaged_is_named(job):
    (found,) = job(copies(2), shares=lambda step, _: [] if step == 9 else [(0, 1)])
    assert (found.step, found.evidence["cause"]) == (9, "stopped")


@pytest.mark.parametrize("adam", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_model_that_was_never_synchronised(job, seed, adam):
    found = job([mlp(0), mlp(seed)], shares=never, adam=adam)
    assert brief(found) == [("replica_drift", "warning", 0, None, 1)]
    assert "never been averaged" in found[0].message


def test_copies_that_chase_one_optimum_are_not_taken_for_local_sgd(job):
    (found,) = job(copies(2), shares=never, steps=100, rate=0.05)
    assert found.evidence["cause"] == "never_shared"


def test_the_dashboard_compares_the_ranks_of_a_running_job(job, tmp_path, monkeypatch):
    job([mlp(0), mlp(1)], steps=6)
    monkeypatch.setattr("stepscope.read.source.status_of", lambda *_: "running")
    (board := ServerState.of(tmp_path)).catch_up(60)
    (run,) = board.changes("")["runs"]
    assert (run["status"], run["findings"][0]["rule"]) == ("running", "replica_drift")


def test_weights_that_were_never_broadcast(job):
    (found,) = job([mlp(0), mlp(1)])
    assert (found.step, found.evidence["cause"]) == (0, "weights")


def all_but_the_middle(step, name):
    return [] if name.startswith("2.") else [(0, 1)]


def test_a_layer_that_was_left_out_of_the_averaging(job, tmp_path):
    found = job(copies(2), shares=all_but_the_middle)
    assert brief(found) == [("replica_drift", "warning", 0, "2", 1)]
    found = stepscope.check(tmp_path, rules={"replica_drift": {"ignore": r"^2\."}})
    assert "replica_drift" not in {each.rule for each in found}


def test_a_layer_that_was_each_ranks_own_from_the_start_is_only_noted(job):
    found = job(with_own_middles(2), shares=all_but_the_middle)
    assert brief(found) == [("replica_drift", "info", 0, "2", 1)]


def test_experts_are_each_ranks_own(job):
    models = [nn.Sequential() for _ in range(2)]
    for model in models:
        model.add_module("experts", (parts := mlp())[:2])
        model.add_module("head", parts[2:])
    assert job(models, shares=lambda _, name: [] if "experts" in name else [(0, 1)]) == []


@pytest.mark.parametrize("drifts", [False, True])
def test_tensor_parallel_groups_share_a_batch_and_their_copies_are_still_compared(job, drifts):
    def after(step, models):
        if drifts and step == 7:
            models[3][2].weight.mul_(1.05)

    found = job(
        with_own_middles(4, lambda rank: rank % 2),
        seeds=lambda rank, _: rank // 2,
        shares=lambda _, name: [(0, 2), (1, 3)] if name.startswith("2.") else [range(4)],
        after=after,
    )
    assert brief(found) == [("replica_drift", "warning", 8, "2", 3)] * drifts


def test_one_tensor_parallel_group_is_quiet(job):
    assert job(with_own_middles(2), seeds=lambda *_: 0, shares=all_but_the_middle) == []


def test_pipeline_stages_are_not_copies(job):
    assert job([nn.Linear(8, 1), mlp(1), mlp(2), nn.Sequential(mlp())], shares=never) == []


def test_middle_stages_with_the_same_names_and_seed_are_not_copies(job):
    assert job([nn.Linear(8, 1), mlp(), mlp(), nn.Sequential(mlp())], shares=never) == []


@pytest.mark.parametrize(
    ("period", "adam"), [(1, False), (2, False), (4, False), (4, True), (12, False), (12, True)]
)
def test_local_sgd_is_not_drift(job, tmp_path, period, adam):
    def after(step, models):
        if step % period == period - 1:
            for first, second in zip(*(model.parameters() for model in models), strict=True):
                second.copy_(first.lerp_(second, 0.5))

    assert job(copies(2), shares=never, after=after, steps=6 * max(period, 5), adam=adam) == []
    assert "average their weights" in not_measured(tmp_path)


@pytest.mark.parametrize(("count", "ranks"), [(2, [0, 1]), (4, [0, 2])])
def test_ranks_that_are_fed_the_same_batches(job, count, ranks):
    (found,) = job(copies(count), seeds=lambda rank, _: rank % (count // 2))
    assert (found.rule, found.step, found.evidence["ranks"]) == ("duplicate_data", 0, ranks)


def test_batches_that_match_once_or_never_change_are_no_duplicates(job):
    assert job(copies(2), seeds=lambda rank, step: rank * (step != 25)) == []

    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def __call__(self, inputs):
            self.inputs = inputs
            return super().__call__(torch.ones(16, 1))

        def forward(self, mask):
            return self.net(self.inputs) * mask

    assert job([Masked(), Masked()]) == []


@pytest.mark.parametrize("steps_at_once", [1, 4, 1000])
def test_a_slow_drift_is_dated_where_it_last_began(job, tmp_path, monkeypatch, steps_at_once):
    def after(step, models):
        if step in (3, 10):
            models[1][2].weight.mul_(1 + 1e-6)
        if step == 5:
            models[1].load_state_dict(models[0].state_dict())
        if step == 21:
            models[1][2].weight.mul_(1.05)

    monkeypatch.setattr("stepscope.rules.replica_drift._GATHERED", 3 * 6 * steps_at_once)
    job(copies(3), after=after)
    found = stepscope.check(tmp_path, rules={"replica_drift": {"tolerance": 1e-3}})
    assert brief(f for f in found if f.rule in RULES) == [("replica_drift", "warning", 11, "2", 1)]


def test_replicated_layers_that_one_tensor_parallel_rank_clips(job):
    def shares(step, name):
        return [] if name.startswith("2.") else [[0, 1]]

    options = {"seeds": lambda rank, step: 0, "shares": shares}
    (finding,) = job(with_own_middles(2), clip=0, **options)
    assert (finding.rule, finding.severity, finding.step) == ("replica_drift", "warning", 0)
    assert not any(tag.startswith("2.") for tag in finding.evidence["parameters"])

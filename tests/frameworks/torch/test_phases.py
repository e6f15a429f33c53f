"""Delays are planted in a real loop, and their lengths are measured where they are made."""

import threading
import time
from queue import Queue
from statistics import median

import pytest
import torch
from torch.utils.data import DataLoader, Subset, dataloader

import stepscope
from tests.frameworks.torch import slow_job
from tests.frameworks.torch.slow_job import PHASES, Job
from tests.helpers import mlp, problems, torchrun, train

pytestmark = pytest.mark.slow

DELAY = 0.05


def by_step(run, rank=0):
    spans = run.spans().query(f"kind == 'phase' and rank == {rank}")
    table = spans.groupby(["step", "name"], observed=True)["seconds"].sum().unstack(fill_value=0)
    return table.reindex(columns=stepscope.records.STEP_PHASES, fill_value=0)


@pytest.mark.parametrize("phase", PHASES)
def test_a_delay_is_put_down_to_its_phase(tmp_path, phase):
    job = Job(**{phase: DELAY})
    usual = by_step(job.train(tmp_path, 12)).median()
    assert usual.pop(phase) == pytest.approx(median(job.slept[phase]), rel=0.3)
    assert (usual < DELAY / 5).all()


def test_the_phases_fill_the_time_between_steps(tmp_path):
    ends = []
    run = Job(data=0.01).train(tmp_path, 12, between=lambda *_: ends.append(time.time()))
    assert by_step(run).iloc[1:].to_numpy().sum() == pytest.approx(ends[-1] - ends[0], rel=0.05)
    spans = run.spans()
    gaps = spans["start"].diff() - spans["seconds"].shift()
    assert gaps.abs().median() < 1e-4


def test_evaluation_takes_its_loader_and_a_checkpoint_is_other(tmp_path):
    job, held_out = Job(), Job(data=DELAY)

    def between(step, recorder):
        if step == 7:
            time.sleep(4 * DELAY)
            with torch.no_grad():
                for _, batch in zip(range(3), held_out.loader, strict=False):
                    job.model(batch)

    step = by_step(job.train(tmp_path, 20, between=between)).loc[8]
    assert step["evaluation"] >= sum(held_out.slept["data"])
    assert step["other"] >= 4 * DELAY > 4 * step["data"]
    assert problems(tmp_path) == []


def test_a_pass_without_gradients_before_each_step_does_not_hide_the_loader(tmp_path):
    job = Job(data=DELAY)

    def taught():
        for batch in job.loader:
            with torch.no_grad():
                job.model(batch)
            yield batch

    assert by_step(job.train(tmp_path, 8, batches=taught()))["data"].median() >= DELAY


@pytest.mark.parametrize("gradients", [True, False])
def test_validating_a_copy_that_is_not_watched_is_evaluation(tmp_path, gradients):
    held_out = Job(data=DELAY)

    def between(step, recorder):
        with torch.set_grad_enabled(gradients):
            for batch in DataLoader(Subset(held_out.batches, range(3)), batch_size=None):
                held_out.model(batch)

    usual = by_step(Job().train(tmp_path, 5, between=between)).median()
    assert usual["evaluation"] >= 3 * DELAY > 10 * usual["data"]


def test_a_gans_loader_is_seen_though_its_step_begins_halfway(tmp_path):
    job, critic = Job(data=DELAY), mlp()
    first, second = (torch.optim.SGD(each.parameters(), 0.01) for each in (critic, job.model))
    with stepscope.start(tmp_path, rules=["input_bottleneck"]) as recorder:
        recorder.watch(critic, first)
        recorder.watch(job.model, second)
        for _, batch in zip(range(20), job.loader, strict=False):
            critic(torch.randn(2, 8)).mean().backward()
            first.step()
            job.model(batch).mean().backward()
            second.step()
    assert [each.evidence["is_inferred"] for each in stepscope.load(tmp_path).findings()] == [False]


def test_compiled_code_may_hold_a_span(tmp_path):
    with stepscope.start(tmp_path) as recorder:

        @torch.compile(fullgraph=True, backend="eager")
        def double(x):
            with recorder.span("inside"):
                return 2 * x

        assert double(torch.ones(1)) == 2


def test_with_no_loader_the_pause_is_inferred_to_be_data(tmp_path):
    job = Job(data=DELAY)
    run = job.train(tmp_path, 20, batches=(job.batches[i] for i in range(20)))
    assert by_step(run)["data"].median() == pytest.approx(median(job.slept["data"]), rel=0.3)
    (finding,) = problems(tmp_path)
    assert (finding.rule, finding.evidence["is_inferred"]) == ("input_bottleneck", True)


def test_a_slow_loader_is_found_with_the_time_at_stake(tmp_path):
    job = Job(data=DELAY)
    job.train(tmp_path, 20)
    (finding,) = problems(tmp_path)
    assert (finding.rule, finding.step) == ("input_bottleneck", 5)
    assert finding.evidence["seconds"] == pytest.approx(sum(job.slept["data"][5:20]), rel=0.3)


def test_checkpoints_are_no_slow_loader_even_where_none_is_seen(tmp_path):
    job = Job(forward=DELAY)
    job.train(
        tmp_path,
        30,
        batches=[torch.randn(8, 4)] * 30,
        between=lambda step, _: time.sleep(0.4 * (step % 8 == 7)),
    )
    assert problems(tmp_path) == []


def test_a_thread_that_fetches_ahead_is_not_waited_for(tmp_path):
    job, ahead = Job(data=DELAY / 5, forward=DELAY), Queue()
    thread = threading.Thread(
        target=lambda: [ahead.put(x) for _, x in zip(range(10), job.loader, strict=False)]
    )
    thread.start()
    usual = by_step(job.train(tmp_path, 10, batches=iter(ahead.get, None))).median()
    thread.join()
    assert usual["data"] < DELAY / 10


def test_a_closure_is_not_the_optimizers_time(tmp_path):
    job = Job(forward=DELAY)
    optimizer = torch.optim.SGD(job.model.parameters(), lr=0.01)
    with stepscope.start(tmp_path) as recorder:
        recorder.watch(job.model, optimizer)
        for _ in range(8):
            optimizer.step(lambda: job.model(torch.randn(8, 4)).mean().backward())
    usual = by_step(stepscope.load(tmp_path)).median()
    assert usual["forward"] >= DELAY > 5 * usual["optimizer"] > 0


def test_a_model_may_train_in_evaluation_mode(tmp_path):
    job = Job(forward=DELAY)
    job.model.eval()
    usual = by_step(job.train(tmp_path, 8)).median()
    assert (usual["forward"] >= DELAY, usual["evaluation"]) == (True, 0)


def test_loaders_are_left_as_they_were(tmp_path):
    def methods():
        return DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__

    before = methods()
    with stepscope.start(tmp_path / "outer") as outer:
        outer.watch(mlp())
        train(tmp_path / "inner", mlp(), 1)
        assert [*DataLoader([1, 2, 3], batch_size=None)] == [1, 2, 3]
    assert methods() == before


def test_a_long_pass_over_a_loader_keeps_its_total_in_bounded_memory(tmp_path):
    def between(step, recorder):
        if step == 0:
            sum(DataLoader(range(3000), batch_size=None))
        times.append(time.time())

    times = []
    began = time.time()
    spans = Job().train(tmp_path, 2, between=between).spans().query("step == 1")
    assert len(spans) <= 1024
    assert 0 < spans["seconds"].sum() <= times[1] - began


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    torchrun(slow_job.__file__, folder := tmp_path_factory.mktemp("ranks"))
    return folder


@pytest.mark.parametrize(("run", "phase"), [*zip(PHASES, PHASES, strict=True), ("sharded", "data")])
def test_the_late_rank_is_named_with_its_phase_and_its_cost(ranks, run, phase):
    (finding,) = [each for each in stepscope.check(ranks / run) if each.rule == "straggler"]
    assert (finding.rank, finding.evidence["phase"], finding.caused_by) == (1, phase, None)
    assert finding.evidence["a_step"] == pytest.approx(0.1, rel=0.3)


def test_an_even_job_raises_nothing_though_one_rank_saves_checkpoints(ranks):
    assert [each for each in stepscope.check(ranks / "even") if each.severity != "info"] == []


def test_two_ranks_sample_their_host_once_and_each_leave_a_trace(ranks):
    system = stepscope.load(ranks / "even").system()
    processes = system[system["metric"] == "job_processes"]
    assert processes["wall_time"].diff().median() == pytest.approx(0.5, rel=0.2)
    assert processes["value"].min() >= 3
    assert [trace.rank for trace in stepscope.read_traces(ranks / "even")] == [0, 1]


def test_work_before_the_first_layer_that_is_seen_is_no_wait_for_data(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with stepscope.start(tmp_path) as recorder:
        recorder.watch(model, optimizer)
        for _ in range(10):
            model[1](model[0].forward(torch.ones(2, 8))).sum().backward()
            optimizer.step()
    assert by_step(stepscope.load(tmp_path))["data"].sum() == 0

"""Scripts that do not mention stepscope."""

import subprocess
import sys
import textwrap

import pytest

import stepscope
from tests import tensorboard_view
from tests.helpers import not_measured, points, problems

pytestmark = pytest.mark.slow

START = """
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

torch.manual_seed(0)

def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))

def loss_of(call):
    inputs = torch.randn(32, 8)
    return (call(inputs) - inputs.sum(1, keepdim=True)).square().mean()

def train(call, optimizer, steps=5):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(call).backward()
        optimizer.step()
"""


@pytest.fixture
def run(write):
    def run(code, **options):
        return stepscope.Job(write("train.py", START + textwrap.dedent(code)), **options).submit()

    return run


def weights(uri):
    """The steps at which each parameter was measured."""
    stats = stepscope.load(uri).stats().query("role == 'weight'")
    return {tag: sorted(set(rows["step"])) for tag, rows in stats.groupby("tag", observed=True)}


def test_it_is_recorded_as_by_hand_and_trains_as_without(run, project):
    job = run("""
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu")
        writer, other = SummaryWriter("logs/a"), SummaryWriter("logs/b")
        writer.add_text("note", "before the model is found")
        for step in range(20):
            optimizer.zero_grad()
            loss = loss_of(model)
            scaler.scale(loss * (float("inf") if step == 7 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            writer.add_scalar("loss", loss, step)
            other.add_scalar("loss", 1.0, step)
        writer.add_histogram("bias", model[0].bias, 19)
        writer.close()
        other.close()
        print("result", model[0].weight.sum().item(), torch.rand(1).item())
    """)
    own = tensorboard_view.view(project / "logs" / "a")["scalars"][".", "loss"]
    assert points(job.output) == [(step, float(value)) for step, _, value in own]
    assert len(own) == 20
    assert points(f"{job.output}/b") == [(step, 1) for step in range(20)]
    shown = tensorboard_view.view(job.output)
    assert (".", "bias") in shown["histograms"]
    assert (".", "note/text_summary") in shown["text"]

    # Had the scaler been missed, the step that it skipped would be lost, or be an alarm.
    assert weights(job.output)["0.weight"] == list(range(20))
    assert problems(job.output) == []
    outputs = stepscope.load(job.output).stats().query("role == 'output' and step == 0")
    assert {"0", "1", "2"} <= set(outputs["layer"])
    alone = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert alone.stdout.strip() in job.logs()


def test_a_fault_is_found_while_it_trains(run):
    job = run("""
        model = mlp()
        model.load_state_dict(mlp().state_dict(prefix="module."), strict=False)
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer)
        model[2].weight.data[0, 0] = float("nan")
        train(model, optimizer)
    """)
    first, *others = problems(job.output)
    assert "module.0.weight for 0.weight" in others[-1].message
    assert "train.py:" in others[-1].advice
    assert (first.rule, first.step, first.layer) == ("non_finite", 5, "2")
    assert any("non_finite" in line for line in job.logs())


def test_the_model_is_found_by_its_parts_and_a_sweeps_later_ones_get_runs(run):
    job = run("""
        unused = torch.optim.Adam(mlp().parameters())
        model = nn.ModuleDict({"body": nn.Linear(8, 4), "head": nn.Linear(4, 1)})
        call = lambda inputs: model.head(model.body(inputs))
        train(call, torch.optim.Adam(model.parameters()))
        train(call, torch.optim.SGD(model.parameters(), lr=0.01))
        import gc, weakref
        trials = weakref.WeakSet()
        for steps in 3, 4, 5:
            trials.add(model := mlp())
            if steps == 4:
                model[2].weight.data[0, 0] = float("nan")
            train(model, torch.optim.Adam(model.parameters()), steps)
        gc.collect()
        print("trials in memory:", len(trials))
    """)
    names = ["body.bias", "body.weight", "head.bias", "head.weight"]
    assert weights(job.output) == {name: list(range(10)) for name in names}
    later = [weights(f"{job.output}/run-{number}")["0.weight"] for number in (2, 3, 4)]
    assert later == [list(range(steps)) for steps in (3, 4, 5)]
    found = [it for it in stepscope.check(job.output) if it.severity == "critical"]
    assert [(it.rule, it.run, it.layer) for it in found] == [("non_finite", "run-3", "2")]
    assert "trials in memory: 1" in job.logs()


def test_a_model_that_trains_between_probes_stays_recorded(run):
    job = run("""
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            train(model, optimizer)
            probe = nn.Linear(8, 1)
            train(probe, torch.optim.Adam(probe.parameters()))
    """)
    assert weights(job.output)["0.weight"] == list(range(15))
    assert weights(f"{job.output}/run-2")["weight"] == list(range(5))
    assert "later models" in not_measured(job.output)
    assert all(it.severity == "info" for it in stepscope.check(job.output))


def test_a_start_that_is_never_reached_is_named_as_why_nothing_was_recorded(run):
    job = run("""
        import stepscope

        model = mlp()
        if not model.training:
            stepscope.start()
        train(model, torch.optim.Adam(model.parameters()))
    """)
    assert "has a call of stepscope.start() and never made it" in "".join(job.logs())


def test_the_halves_of_a_gan_share_their_steps(run):
    job = run("""
        critic, maker = mlp(), nn.Linear(8, 8)
        optimizers = [torch.optim.Adam(each.parameters()) for each in (maker, critic)]
        for _ in range(5):
            train(critic, optimizers[1], 1)
            train(lambda inputs: critic(maker(inputs)), optimizers[0], 1)
    """)
    found = weights(job.output)
    assert found["0.weight"] == list(range(5))
    assert len(found["Linear.weight"]) == 5
    assert "layers' outputs" not in not_measured(job.output)


def test_a_compiled_model_goes_on_from_its_checkpoints_step(run):
    job = run("""
        model = mlp()
        spare, optimizer = (torch.optim.Adam(model.parameters()) for _ in range(2))
        from torch.distributed.checkpoint import state_dict as checkpoints
        saved = checkpoints.get_optimizer_state_dict(model, optimizer)  # it takes an empty step
        for state in saved["state"].values():
            state["step"] = torch.tensor(100.0)
        checkpoints.set_optimizer_state_dict(model, optimizer, saved)
        train(torch.compile(model, backend="eager", fullgraph=True), optimizer)
    """)
    assert weights(job.output)["0.weight"] == list(range(100, 105))


def test_ranks_that_the_script_spawns_are_recorded_and_kept_apart(run):
    job = run("""
        def work(rank, store):
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(mlp())
            train(model, torch.optim.Adam(model.parameters()))
            with SummaryWriter("logs") as writer:
                writer.add_scalar("loss", rank, 4)
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            import os
            torch.multiprocessing.spawn(work, (f"file://{os.getcwd()}/store",), nprocs=2)
    """)
    assert set(stepscope.load(job.output).stats(rank=1)["step"]) == set(range(5))
    assert points(job.output) == [(4, 0)]
    assert points(job.output, "rank-1/loss") == [(4, 1)]


@pytest.mark.parametrize(
    ("start", "is_foreseen"), [("scope.start", True), ("getattr(scope, 'start')", False)]
)
def test_a_script_that_starts_after_a_warm_up_is_left_to_or_takes_over(run, start, is_foreseen):
    job = run(f"""
        import stepscope as scope

        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer, 2)
        with {start}() as recorder:
            recorder.watch(model, optimizer)
            train(model, optimizer)
    """)
    found = weights(job.output)["0.weight"]
    assert found == list(range(5 if is_foreseen else 2))
    if not is_foreseen:
        assert weights(f"{job.output}/run-2")["0.weight"] == list(range(5))


def test_one_that_does_so_with_two_optimizers_gets_no_notice(run):
    job = run("""
        import stepscope

        models = nn.ModuleList([mlp(), mlp()])
        optimizers = [torch.optim.Adam(each.parameters()) for each in models]
        with stepscope.start() as recorder:
            for model, optimizer in zip(models, optimizers):
                recorder.watch(model, optimizer)
            for optimizer in optimizers:
                train(nn.Sequential(models[0], nn.Linear(1, 8), models[1]), optimizer)
    """)
    assert "could not record" not in "".join(job.logs())

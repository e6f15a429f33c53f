"""On a GPU, a healthy step never waits for the device on stepscope's account."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import stepscope
from stepscope import Collection
from tests.helpers import not_measured, problems

pytestmark = pytest.mark.gpu

EVERYTHING = Collection(pattern="", every=1, save=["tensor", "histogram", "abs_max"])


@contextmanager
def no_synchronisation():
    """Whatever waits for the device raises. Inside capture, that shows as a gap."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), layer, nn.Linear(16, 8)).cuda()


@pytest.mark.parametrize("collections", [None, EVERYTHING])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_healthy_step_does_not_synchronise(tmp_path, collections, scaled):
    model, batch, expected = transformer(), torch.randn(4, 6, 8, device="cuda"), []
    # With any other optimizer, the scaler itself waits to learn whether to step.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda", init_scale=256, enabled=scaled)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=scaled):
            loss = (model(batch) - batch).square().mean()
        scaler.scale(loss).backward()
        gradient = model[0].weight.grad / (256 if scaled else 1)
        scaler.step(optimizer)
        scaler.update()
        return loss, gradient

    step()  # the first one makes the optimizer's state and the libraries' handles
    with stepscope.start(tmp_path, collections=collections) as recorder:
        recorder.watch(model, optimizer, scaler=scaler)
        with no_synchronisation():
            for _ in range(7):
                loss, gradient = step()
                recorder.log({"loss": loss})
                recorder.save_tensor("mine", gradient.bfloat16())
                expected.append(gradient)
    run = stepscope.load(tmp_path)
    assert (not_measured(tmp_path), problems(tmp_path)) == ("", [])
    norms = run.stats().query("role == 'gradient' and tag == '0.weight'")["norm"]
    assert list(norms) == pytest.approx([each.norm().item() for each in expected], rel=1e-4)
    for index, gradient in enumerate(expected):
        assert run.tensor("mine", index).tolist() == gradient.bfloat16().tolist()
        assert (
            not collections or run.tensor("gradients/0.weight", index).tolist() == gradient.tolist()
        )


def test_the_guard_against_synchronising_works():
    with no_synchronisation(), pytest.raises(RuntimeError, match="synchroniz"):
        torch.ones(1, device="cuda").item()


def test_a_copy_that_is_queued_behind_other_work_has_the_values_of_its_moment(tmp_path):
    tensor = torch.zeros(1 << 20, device="cuda")
    with stepscope.start(tmp_path) as recorder:
        for _ in range(3):
            torch.cuda._sleep(10**8)
            recorder.save_tensor("x", tensor.add_(1))
    run = stepscope.load(tmp_path)
    assert [set(run.tensor("x", step).tolist()) for step in range(3)] == [{1}, {2}, {3}]


def test_phases_are_timed_on_the_device_without_waiting_for_it(tmp_path):
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))).cuda()
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(4096, 4096).cuda()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    with stepscope.start(tmp_path, rules=[]) as recorder, no_synchronisation():
        recorder.watch(model, optimizer)
        for _ in range(4):
            loss = model(batch).square().mean()
            marks[0].record()
            loss.backward()
            marks[1].record()
            optimizer.step()
    backward = stepscope.load(tmp_path).spans().query("step == 3 and name == 'backward'")
    expected = marks[0].elapsed_time(marks[1]) / 1000
    assert backward["seconds"].sum() == pytest.approx(expected, rel=0.1)


def test_reading_earlier_steps_does_not_spoil_the_capture_of_a_graph(tmp_path):
    model, batch = nn.Linear(8, 8).cuda(), torch.randn(4, 8).cuda()
    optimizer, graph = torch.optim.SGD(model.parameters(), 0.01), torch.cuda.CUDAGraph()
    with stepscope.start(tmp_path, rules=[]) as recorder:
        recorder.watch(model, optimizer)
        for _ in range(3):
            model(batch).mean().backward()
            optimizer.step()
        with torch.cuda.graph(graph):
            doubled = 2 * batch
            recorder.flush()
    graph.replay()
    assert torch.equal(doubled, 2 * batch)

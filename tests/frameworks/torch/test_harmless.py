"""Watching changes nothing, and leaves nothing behind."""

import copy
import gc
import io
import pickle
import random
import threading
import warnings
import weakref
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import stepscope
from tests.helpers import (
    has_global_hooks,
    mlp,
    not_measured,
    points,
    problems,
    regression_loss,
    train,
    untimed,
)

pytestmark = pytest.mark.slow


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(8, 8, 2, dropout=0.3, batch_first=True), nn.Linear(8, 8)

    def forward(self, x):
        return self.out(self.lstm(x)[0])


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(8, 8), reentrant
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Softplus(), nn.Linear(8, 8))

    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=self.reentrant)


EVERYTHING = stepscope.Collection(
    pattern="", every=3, mode=["train", "eval"], save=["tensor", "histogram"]
)
MODELS = {
    "transformer": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True), 2
    ),
    "in place": lambda: nn.Sequential(
        nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout(), nn.LazyLinear(8)
    ),
    "recurrent": Recurrent,
    "checkpointed": lambda: Checkpointed(reentrant=False),
    "reentrant": lambda: Checkpointed(reentrant=True),
}


def trace_of_training(make, path, autocast, collections=None):
    """Every loss, evaluation, weight and random state of a short job."""
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    model, seen = make(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with stepscope.start(path, collections=collections) if path else nullcontext() as recorder:
        if recorder:
            recorder.watch(model, optimizer)
        for _ in range(7):
            batch = torch.randn(4, 6, 8)
            with torch.autocast("cpu", enabled=autocast):
                loss = (model.train()(batch) - batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append(loss.detach())
            for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
                with mode(), warnings.catch_warnings(action="ignore"):
                    seen.append(model.eval()(batch).detach())
            if recorder:
                recorder.log({"loss": loss})
    others = torch.tensor([random.random(), np.random.random()])
    return [*seen, *model.state_dict().values(), torch.get_rng_state(), others]


@pytest.mark.parametrize(
    ("name", "autocast"), [*((name, False) for name in MODELS), ("transformer", True)]
)
@pytest.mark.parametrize("collections", [None, EVERYTHING])
def test_a_watched_job_is_bit_identical(tmp_path, name, autocast, collections):
    plain = trace_of_training(MODELS[name], None, autocast)
    watched = trace_of_training(MODELS[name], tmp_path, autocast, collections)
    assert all(torch.equal(a, b) for a, b in zip(plain, watched, strict=True))
    assert untimed(tmp_path) == []
    assert [step for step, _ in points(tmp_path)] == list(range(7))
    assert set(stepscope.load(tmp_path).stats()["role"]) >= {"weight", "gradient", "output"}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("collections", [None, EVERYTHING])
def test_a_watched_model_can_be_saved_copied_traced_and_scripted(tmp_path, steps, collections):
    model, batch = mlp(), torch.randn(2, 8)
    optimizer = torch.optim.Adam(model.parameters())
    with stepscope.start(tmp_path, collections=collections) as recorder:
        recorder.watch(model, optimizer)
        for _ in range(steps):
            regression_loss(model).backward()
            optimizer.step()
        with warnings.catch_warnings(action="error"):
            torch.save([model, optimizer, model.state_dict()], saved := io.BytesIO())
            twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert b"stepscope" not in saved.getvalue()
        with warnings.catch_warnings(action="ignore"):
            twins += [torch.jit.trace(model, batch), torch.fx.symbolic_trace(model)]
            twins += [torch.jit.script(model), torch.export.export(model, (batch,)).module()]
        assert list(model.state_dict()) == list(mlp().state_dict())
        assert "aten::sum" not in str(twins[2].inlined_graph)
        assert all(torch.equal(twin(batch), model(batch)) for twin in twins)
        assert torch.allclose(torch.vmap(model)(batch), model(batch), atol=1e-6)
        regression_loss(twins[0]).backward()
    gradients = stepscope.load(tmp_path).stats().query("role == 'gradient'")
    assert set(gradients["step"]) == set(range(steps))
    assert "Could not" not in not_measured(tmp_path)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("collections", [None, EVERYTHING])
def test_closing_leaves_no_hook_thread_or_reference(tmp_path, steps, collections):
    model, threads = mlp(), set(threading.enumerate())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    filters = list(warnings.filters)
    with stepscope.start(tmp_path, collections=collections) as recorder:
        recorder.watch(model, optimizer)
        for _ in range(steps):
            regression_loss(model).backward()
            optimizer.step()
    assert set(threading.enumerate()) == threads
    assert warnings.filters == filters
    assert not has_global_hooks()
    assert optimizer._optimizer_step_pre_hooks == optimizer._optimizer_step_post_hooks == {}
    assert not any(p._post_accumulate_grad_hooks or p._backward_hooks for p in model.parameters())
    assert all(p.untyped_storage().resizable() for p in model.parameters())
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("collections", [None, EVERYTHING])
def test_activations_and_gradients_are_freed_as_early_as_ever(tmp_path, collections):
    model, outputs = mlp(), []
    model[0].register_forward_hook(lambda _, args, output: outputs.append(weakref.ref(output)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with stepscope.start(tmp_path, collections=collections) as recorder:
        recorder.watch(model, optimizer)
        for _ in range(3):
            loss = regression_loss(model)
            assert outputs[-1]() is None
            loss.backward()
            gradient = weakref.ref(model[0].weight.grad)
            optimizer.step()
            optimizer.zero_grad()
            assert gradient() is None


@pytest.mark.parametrize(
    ("target", "lost", "roles"),
    [
        ("passes.measure", "layers' outputs", {"weight", "gradient"}),
        ("passes.internals.is_batched", "layers' outputs", {"weight", "gradient"}),
        ("reductions.sample_of", "scheduled statistics", {"weight", "gradient", "output"}),
        ("updates.norms", "weight and gradient norms", {"output"}),
    ],
)
def test_a_failure_in_capture_warns_once_and_costs_only_its_part(
    tmp_path, monkeypatch, capsys, target, lost, roles
):
    def fail(*_):
        raise RuntimeError("out of memory")

    healthy = train(tmp_path / "healthy", mlp(), 8)
    monkeypatch.setattr(f"stepscope.frameworks.torch.{target}", fail)
    run = train(tmp_path / "run", mlp(), 8)
    (message,) = capsys.readouterr().err.splitlines()
    assert lost in message
    assert "out of memory" in message
    assert points(run.uri) == points(healthy.uri)
    assert set(run.stats().query("step == 5")["role"]) == roles
    assert lost in not_measured(run.uri)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_forward_passes_through_and_capture_goes_on(tmp_path, error):
    class Fragile(nn.Module):
        def forward(self, x):
            if len(x) == 1:
                raise error
            return x

    def loss(model, step):
        with pytest.raises(error):
            model(torch.randn(1, 8))
        if step == 3:
            model[0][2].bias.data[0] = torch.nan
        return regression_loss(model)

    fragile = Fragile()
    fragile.register_forward_hook(lambda *_: None)
    train(tmp_path, nn.Sequential(mlp(), nn.Sequential(fragile)), 4, loss=loss)
    assert len(fragile._forward_hooks) == 1
    assert [(f.step, f.layer) for f in problems(tmp_path)] == [(3, "0.2")]
    assert not_measured(tmp_path) == ""


@pytest.mark.parametrize(
    "args", [("model",), (mlp(), "adam"), (torch.optim.SGD(mlp().parameters()), mlp())]
)
def test_bad_arguments_fail_at_watch(tmp_path, args):
    with stepscope.start(tmp_path) as recorder:
        with pytest.raises(TypeError, match="Cannot watch a"):
            recorder.watch(*args)
        assert not has_global_hooks()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_part_that_is_compiled_is_said_to_be_unseen(tmp_path):
    train(tmp_path, nn.Sequential(nn.Linear(8, 8), torch.jit.script(mlp())), 2)
    assert "1 runs as TorchScript" in not_measured(tmp_path)


def test_a_vectorised_jacobian_costs_no_part_of_capture(tmp_path):
    def loss(model, step):
        torch.autograd.functional.jacobian(model, torch.randn(2, 8), vectorize=True)
        return regression_loss(model)

    train(tmp_path, mlp(), 3, loss=loss)
    assert untimed(tmp_path) == []


@pytest.mark.parametrize("collections", [None, EVERYTHING])
def test_a_selective_checkpoint_caches_nothing_of_ours(tmp_path, collections):
    def policy(context, operation, *args, **kwargs):
        is_cheap = operation.is_view or "relu" in str(operation)
        return CheckpointPolicy.PREFER_RECOMPUTE if is_cheap else CheckpointPolicy.MUST_SAVE

    class Selective(nn.Sequential):
        def forward(self, x):
            contexts = partial(create_selective_checkpoint_contexts, policy)
            return checkpoint(self.twice, x, use_reentrant=False, context_fn=contexts)

        def twice(self, x):
            return torch.cat([self[0](x), self[0](2 * x)], 1).square().mean(1, keepdim=True)

    plain = Selective(mlp())
    regression_loss(plain).backward()
    train(tmp_path, watched := Selective(mlp()), 1, collections=collections)
    pairs = zip(plain.parameters(), watched.parameters(), strict=True)
    assert all(torch.equal(a.grad, b.grad) for a, b in pairs)
    assert "Could not" not in not_measured(tmp_path)


def test_a_step_of_very_many_passes_keeps_little_and_still_places_its_nan(tmp_path, monkeypatch):
    monkeypatch.setattr("stepscope.frameworks.torch.step_state._MOST_PROBES", 20)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with stepscope.start(tmp_path, on_finding=[]) as recorder:
        recorder.watch(model, optimizer)
        for number in range(60):
            model[2].bias.data[0] = torch.nan if number == 30 else 0
            regression_loss(model).backward()
        recorder.flush()
        gc.collect()
        assert sum(type(each).__name__ == "Probe" for each in gc.get_objects()) < 50
        optimizer.step()
    (finding,) = stepscope.load(tmp_path).findings()
    assert (finding.layer, finding.evidence["phase"]) == ("2", "forward")

"""Under ``torch.compile``, against the same job unwatched."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import stepscope
from stepscope import Collection
from tests.helpers import mlp, not_measured, problems, regression_loss

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Using `torch.compile")]

COLLECTIONS = [Collection("gradients", "outputs", every=1)]


class Net(torch.nn.Sequential):
    def forward(self, x):  # compile() skips the code of torch's own modules
        return super().forward(x)


def wrapped(model, optimizer, backend):
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    return compiled, lambda: regression_loss(compiled)


def beside(model, optimizer, backend):
    return model, wrapped(model, optimizer, backend)[1]


def in_place(model, optimizer, backend):
    model.compile(backend=backend, fullgraph=True)
    return model, lambda: regression_loss(model)


def one_layer(model, optimizer, backend):
    model[2] = torch.compile(model[2], backend=backend, fullgraph=True)
    return model, lambda: regression_loss(model)


def with_the_loss(model, optimizer, backend):
    return model, torch.compile(lambda: regression_loss(model), backend=backend, fullgraph=True)


def with_the_optimizer(model, optimizer, backend):
    optimizer.step = torch.compile(optimizer.step, backend=backend)
    return wrapped(model, optimizer, backend)


def job(path, compile_it, collections=None, watch_at=0):
    """Each step's gradients, and what the compiler did."""
    torch.compiler.reset()
    counters.clear()
    model, backend, gradients = Net(*mlp()), CompileCounterWithBackend("aot_eager"), []
    named = dict(model.named_parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    watched, loss = compile_it(model, optimizer, backend)
    with (
        stepscope.start(path, collections=collections, step=watch_at)
        if path
        else nullcontext() as recorder
    ):
        for step in range(4):
            if recorder and step == watch_at:
                recorder.watch(watched, optimizer)
            optimizer.zero_grad()
            loss().backward()
            gradients.append({name: tensor.grad.tolist() for name, tensor in named.items()})
            optimizer.step()
    # An optimizer's update is a graph by itself, and the hooks lie outside it.
    breaks = sum(counters["graph_break"].values()) * (compile_it is not with_the_optimizer)
    return gradients, backend.frame_count, backend.op_count, breaks


@pytest.mark.parametrize("collections", [None, COLLECTIONS])
@pytest.mark.parametrize(
    "compile_it", [wrapped, beside, in_place, one_layer, with_the_loss, with_the_optimizer]
)
def test_watching_adds_no_graph_break_operation_or_compilation(tmp_path, compile_it, collections):
    plain = job(None, compile_it)
    assert job(tmp_path, compile_it, collections) == plain
    run = stepscope.load(tmp_path)
    norms = run.stats().query("role == 'gradient'").set_index(["step", "tag"])["norm"]
    for step, gradients in enumerate(plain[0]):
        for name, values in gradients.items():
            assert norms[step, name] == pytest.approx(torch.tensor(values).norm().item(), rel=1e-5)
            assert not collections or run.tensor(f"gradients/{name}", step).tolist() == values
    assert "_orig_mod" not in " ".join([*run.stats()["tag"], *run.stats()["layer"]])
    assert "compiled code" in not_measured(tmp_path)
    assert problems(tmp_path) == []


def test_a_model_that_was_compiled_and_called_before_it_was_watched(tmp_path):
    gradients, *_ = job(tmp_path, wrapped, COLLECTIONS, watch_at=2)
    run = stepscope.load(tmp_path)
    assert run.tensor("gradients/0.bias", 3).tolist() == gradients[3]["0.bias"]
    assert set(run.stats().query("role == 'output'")["tag"]) == {"Net"}
    assert "layers' outputs: the model runs as compiled code" in not_measured(tmp_path)

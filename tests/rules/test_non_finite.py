import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepscope
from tests.helpers import log_all, mlp, problems, regression_loss, train, untimed

pytestmark = pytest.mark.slow

# Faults come at a step with scheduled statistics, and at one without.
STEPS = pytest.mark.parametrize("at", [0, 8])

NAN_FORWARD = {
    "log": lambda x: (x - 1e3).log(),
    "one value": lambda x: x.index_put((torch.tensor(3), torch.tensor(2)), torch.tensor(math.nan)),
    "overflow": lambda x: (x + 1e3).exp() + 1,
    "log of zero": lambda x: (x * 0).log(),
    "in place": lambda x: x.div_(0),
}


class BadBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * math.inf)


def hook_a_nan(x):
    x = x.clone()
    x.register_hook(lambda gradient: gradient * math.nan)
    return x


NAN_BACKWARD = {
    "sqrt": lambda x: x + (x * 0).sqrt(),
    "where": lambda x: torch.where(x > 1e3, (x - 1e3).sqrt(), x),
    "masked product": lambda x: torch.where(x > 1e3, x * (x - math.inf), x),
    "function": BadBackward.apply,
    "tensor hook": hook_a_nan,
}


class Fault(nn.Module):
    """Harmless until it is armed."""

    operation = None

    def forward(self, x):
        return self.operation(x) if self.operation else x


class Block(Fault):
    """Its own code can be armed, and so can that of a layer inside it."""

    def __init__(self, wrap=lambda layer, x: layer(x)):
        super().__init__()
        self.wrap = wrap
        self.first, self.side = nn.Linear(8, 8), nn.Linear(8, 8)
        self.inner = nn.Sequential(nn.Linear(8, 8), Fault(), nn.ReLU(inplace=True), nn.Linear(8, 8))

    def forward(self, x):
        hidden = self.first(x)
        side = self.side(hidden)
        return x + side + self.wrap(self.inner, super().forward(hidden.clone()))


def network(**options):
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(**options), nn.Tanh(), nn.Linear(8, 1))


def arming(layer, operation, at):
    def loss(model, step):
        model.get_submodule(layer).operation = operation if step >= at else None
        return regression_loss(model)

    return loss


def birth(path):
    (finding,) = problems(path)
    assert (finding.rule, finding.severity) == ("non_finite", "critical")
    return finding.step, finding.layer, finding.evidence["phase"]


@STEPS
@pytest.mark.parametrize("layer", ["1", "1.inner.1"])
@pytest.mark.parametrize("fault", NAN_FORWARD)
def test_a_birth_in_the_forward_pass(tmp_path, fault, layer, at):
    train(tmp_path, network(), 12, loss=arming(layer, NAN_FORWARD[fault], at))
    assert birth(tmp_path) == (at, layer, "forward")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weights_that_begin_spoilt_are_blamed_and_not_their_layers_code(tmp_path, value):
    model = network()
    model[1].side.weight.data[0, 0] = value
    train(tmp_path, model, 3)
    assert birth(tmp_path) == (0, "1.side", "forward")
    assert problems(tmp_path)[0].message == "1.side.weight was not finite before its first update."


def test_a_checkpoint_that_was_saved_after_a_nan_is_blamed(tmp_path):
    model = network()
    for parameter in (parameters := [*model.parameters()]):
        parameter.data.fill_(math.nan)
    train(tmp_path, model, 3, step=500)
    assert birth(tmp_path) == (500, "0.first", "forward")
    assert f"nor were {len(parameters) - 1} more" in problems(tmp_path)[0].message


@STEPS
@pytest.mark.parametrize("layer", ["1", "1.inner.1"])
@pytest.mark.parametrize("fault", NAN_BACKWARD)
def test_a_birth_in_the_backward_pass_even_after_clipping(tmp_path, fault, layer, at):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(
        lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) and None
    )
    train(tmp_path, model, 12, optimizer=optimizer, loss=arming(layer, NAN_BACKWARD[fault], at))
    assert birth(tmp_path) == (at, layer, "backward")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_birth_inside_a_checkpoint(tmp_path, phase, reentrant):
    model = network(wrap=lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant))
    fault = NAN_FORWARD["log"] if phase == "forward" else NAN_BACKWARD["sqrt"]
    train(tmp_path, model, 10, loss=arming("1.inner.1", fault, 8))
    assert birth(tmp_path) == (8, "1.inner.1", phase)


@STEPS
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_birth_in_a_users_hook_on_a_stock_layer(tmp_path, phase, at):
    def loss(model, step):
        if step == at:
            fault = NAN_FORWARD["log"] if phase == "forward" else NAN_BACKWARD["sqrt"]
            model[2].register_forward_hook(lambda layer, args, output: fault(output))
        return regression_loss(model)

    train(tmp_path, model := mlp(), 10, loss=loss)
    assert birth(tmp_path) == (at, "2", phase)
    assert len(model[2]._forward_hooks) == 1


@STEPS
def test_a_corrupted_weight_is_blamed_on_its_layer(tmp_path, at):
    def loss(model, step):
        if step == at:
            model[2].weight.data[0, 0] = math.nan
        return regression_loss(model)

    train(tmp_path, mlp(), 10, loss=loss)
    assert birth(tmp_path) == (at, "2", "forward")


def test_an_overflow_in_a_linear_layers_backward_pass(tmp_path):
    def loss(model, step):
        if step == 8:
            model[1].weight.data *= 1e25
            model[2].requires_grad_(False)
        return model(torch.randn(4, 8)).mean() * (1e17 if step == 8 else 1)

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2), nn.Linear(2, 3))
    train(tmp_path, model, 9, loss=loss)
    assert birth(tmp_path) == (8, "1", "backward")


@pytest.mark.parametrize("how", ["weight", "module"])
def test_a_birth_in_a_users_backward_hook(tmp_path, how):
    def loss(model, step):
        if step == 8 and how == "weight":
            model[2].weight.register_hook(lambda gradient: gradient * math.nan)
        elif step == 8:
            model[2].register_full_backward_hook(lambda _, sent, __: (sent[0] * math.nan,))
        return regression_loss(model)

    train(tmp_path, mlp(), 10, loss=loss)
    assert birth(tmp_path) == (8, "2", "backward")


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_batch_is_blamed_on_no_layer(tmp_path, by_keyword, value):
    def loss(model, step):
        batch = torch.randn(4, 8)
        batch[1, 1] = value if step == 8 else 0
        return (model(x=batch) if by_keyword else model(batch)).square().mean()

    train(tmp_path, Block(), 10, loss=loss)
    assert birth(tmp_path) == (8, None, "input")


@pytest.mark.parametrize(
    ("spoil", "phase"),
    [
        (lambda x: (x * 0).sqrt(), "backward"),
        (torch.log, "backward"),
        (lambda x: x + math.nan, "log"),
    ],
    ids=["gradient", "both", "value"],
)
def test_a_birth_in_the_loss_is_blamed_on_no_layer(tmp_path, spoil, phase):
    def loss(model, step):
        return spoil(regression_loss(model) * 0) if step == 8 else regression_loss(model)

    train(tmp_path, mlp(), 12, loss=loss)
    assert birth(tmp_path) == (8, None, phase)


def test_a_birth_in_the_optimizer(tmp_path):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), eps=0)  # 0 / 0 in the unused rows
    train(tmp_path, model, 3, optimizer=optimizer, loss=lambda m, _: m(torch.arange(3)).mean())
    assert birth(tmp_path) == (0, "0", "update")


def test_a_job_that_stops_at_its_nan_loss_still_names_the_layer(tmp_path):
    def loss(model, step):
        value = arming("1.inner.1", NAN_FORWARD["log"], 8)(model, step)
        assert value.isfinite()
        return value

    with pytest.raises(AssertionError):
        train(tmp_path, network(), 12, loss=loss)
    assert birth(tmp_path) == (8, "1.inner.1", "forward")


class Masked(nn.Module):
    """Minus infinity crosses layer boundaries here as a mask, and as masked logits."""

    def __init__(self):
        super().__init__()
        self.mask, self.logits, self.last = Fault(), Fault(), Fault()
        self.mask.operation = lambda x: nn.Transformer.generate_square_subsequent_mask(len(x))
        self.logits.operation = lambda x: x.masked_fill(torch.arange(8) == 0, -math.inf)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16)
        self.softmax, self.out = nn.Softmax(-1), nn.Linear(8, 1)

    def forward(self, x):
        x = self.attention(x, src_mask=self.mask(x))
        return self.out(self.last(self.softmax(self.logits(x))))


def test_masks_are_no_alarm(tmp_path):
    train(tmp_path, Masked(), 12)
    assert untimed(tmp_path) == []


@STEPS
def test_masks_are_not_blamed_for_a_later_nan(tmp_path, at):
    train(tmp_path, Masked(), 12, loss=arming("last", NAN_FORWARD["log"], at))
    assert birth(tmp_path) == (at, "last", "forward")


@pytest.mark.parametrize(
    ("tag", "severity"),
    [("loss", "critical"), ("val/loss", "warning"), ("precision", "info"), ("best_loss", "info")],
)
def test_a_logged_nan_is_judged_by_its_name_and_reported_once(tmp_path, tag, severity):
    log_all(tmp_path, [1, 1, math.nan, math.nan, 1, math.inf], tag)
    (finding,) = stepscope.load(tmp_path).findings()
    assert (finding.severity, finding.step, finding.tag) == (severity, 2, tag)
    assert finding in stepscope.check(tmp_path)


def test_a_mask_kept_as_a_frozen_parameter_is_no_alarm(tmp_path):
    model = Block()
    model.mask = nn.Parameter(torch.full((3,), -math.inf), requires_grad=False)
    train(tmp_path, model, 3)
    assert untimed(tmp_path) == []


def test_a_nan_that_was_thrown_away_does_not_excuse_a_later_one(tmp_path):
    def loss(model, step):
        if step == 3:
            arming("1.inner.1", NAN_FORWARD["log"], 0)(model, step)
        return arming("1.inner.1", NAN_FORWARD["log"], 8)(model, step)

    train(tmp_path, network(), 10, loss=loss)
    assert birth(tmp_path) == (8, "1.inner.1", "forward")


@pytest.mark.parametrize("watch_optimizer", [True, False])
@pytest.mark.parametrize("bad_steps", [3, 50])
def test_a_scaler_may_skip_some_steps_but_not_all(tmp_path, bad_steps, watch_optimizer):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with stepscope.start(tmp_path) as recorder:
        recorder.watch(model, optimizer if watch_optimizer else None, scaler=scaler)
        for step in range(55):
            model[1].operation = NAN_BACKWARD["sqrt"] if 8 <= step < 8 + bad_steps else None
            optimizer.zero_grad()
            scaler.scale(loss := regression_loss(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            recorder.log({"loss": loss})
    assert stepscope.load(tmp_path).stats().query("role == 'gradient'")["norm"].median() < 100
    if bad_steps == 50:
        assert birth(tmp_path) == (8, "1", "backward")
    else:
        assert problems(tmp_path) == []


def test_with_no_optimizer_watched_a_bad_gradient_that_is_applied_is_found(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with stepscope.start(tmp_path) as recorder:
        recorder.watch(model)
        for step in range(10):
            optimizer.zero_grad()
            (loss := arming("1", NAN_BACKWARD["sqrt"], 8)(model, step)).backward()
            recorder.log({"loss": loss})
            optimizer.step()
    assert birth(tmp_path) == (8, "1", "backward")


def test_with_nothing_watched_a_logged_nan_is_reported_at_once(tmp_path):
    with stepscope.start(tmp_path) as recorder:
        for value in 1, math.nan:
            recorder.log({"loss": value})
        recorder.flush()
        assert [finding.step for finding in stepscope.load(tmp_path).findings()] == [1]

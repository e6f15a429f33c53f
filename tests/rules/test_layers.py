"""The rules about layers, each on a real training with its mistake, and on its healthy twin."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepscope
from stepscope.records import Units
from tests.helpers import mlp, problems, regression_loss, train

pytestmark = pytest.mark.slow


def leading(path):
    return [(each.rule, each.layer) for each in problems(path) if not each.caused_by]


def stack(activation, depth, width=32):
    torch.manual_seed(0)
    hidden = (
        part for n in range(depth) for part in (nn.Linear(width if n else 8, width), activation())
    )
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def initialised(model, draw):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            draw(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


class Functional(nn.Module):
    def __init__(self, activation, bias=0.0, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.head = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 1)
        self.activation = activation
        self.second.bias.data += bias
        self.second.weight.data *= scale

    def forward(self, inputs):
        return self.head(self.activation(self.second(self.activation(self.first(inputs)))))


@pytest.mark.parametrize("relu", [F.relu, torch.relu_, nn.ReLU(), nn.ReLU(inplace=True)])
def test_dead_units_are_found_however_the_relu_is_applied(tmp_path, relu):
    train(tmp_path, Functional(relu, bias=-5), 100)
    assert leading(tmp_path) == [("dead_units", "second")]


def test_units_are_counted_as_torch_counts_them(tmp_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.branch, self.relu = nn.Conv2d(1, 6, 3), nn.Conv2d(6, 6, 1), nn.ReLU()
            self.conv.bias.data[[1, 4]], self.branch.bias.data[2] = -50, -50

        def forward(self, images):
            features = F.relu(F.max_pool2d(self.conv(images), 2))
            return self.relu(features + self.branch(features))

    class Notes(stepscope.Rule):
        observes = (Units,)

        def observe(self, record):
            seen[record.layer] = record

    torch.manual_seed(0)
    seen, model, images = {}, Residual(), torch.randn(5, 1, 8, 8)
    silent = tuple((model(images).amax((0, 2, 3)) == 0).nonzero().ravel().tolist())
    train(tmp_path, model, 1, loss=lambda *_: model(images).mean(), rules=[Notes])
    conv, relu = seen["conv"], seen["relu"]
    assert (conv.silent, conv.count, conv.samples, conv.is_hidden) == ((1, 4), 6, 180, True)
    assert (relu.silent, relu.is_hidden, seen["branch"].activation) == (silent, False, None)


def test_one_sample_at_a_time_does_not_make_units_dead(tmp_path):
    def loss(model, step):
        inputs = torch.randn(8)
        return (model(inputs) - inputs[0]).square().sum()

    model = Functional(F.relu, bias=-0.25)
    train(tmp_path, model, 30, loss=loss)
    assert problems(tmp_path) == []


@pytest.mark.parametrize("activation", [torch.tanh, torch.sigmoid])
def test_a_saturated_layer_leads_its_large_weights(tmp_path, activation):
    train(tmp_path, Functional(activation, scale=100), 30)
    assert leading(tmp_path) == [("saturated_activation", "second")]


def test_an_activation_is_seen_behind_a_factor(tmp_path):
    train(tmp_path, Functional(lambda values: torch.tanh(30 * values)), 3)
    assert leading(tmp_path) == [("saturated_activation", "first")]


def test_a_last_sigmoid_that_has_become_sure_is_no_alarm(tmp_path):
    def loss(model, step):
        inputs = torch.randn(64, 8)
        inputs[:, 0] += 3 * inputs[:, 0].sign()
        return F.binary_cross_entropy(model(inputs)[:, 0], (inputs[:, 0] > 0).float())

    model = nn.Sequential(*mlp(), nn.Sigmoid())
    train(tmp_path, model, 120, optimizer=torch.optim.Adam(model.parameters(), 0.02), loss=loss)
    assert problems(tmp_path) == []


def test_a_deep_stack_of_sigmoids_loses_its_gradient(tmp_path):
    train(tmp_path, stack(nn.Sigmoid, 8), 100)
    assert leading(tmp_path) == [("vanishing_gradient", "0")]


def test_a_head_that_begins_at_zero_and_warms_up_is_no_alarm(tmp_path):
    model = stack(nn.GELU, 4)
    initialised(model[-1], nn.init.zeros_)
    optimizer = torch.optim.Adam(model.parameters())

    def loss(model, step):
        optimizer.param_groups[0]["lr"] = 3e-3 * (step / 100) ** 2
        return regression_loss(model)

    train(tmp_path, model, 150, optimizer=optimizer, loss=loss)
    assert problems(tmp_path) == []


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (nn.init.zeros_, "alike"),
        (lambda weight: nn.init.constant_(weight, 0.03), "alike"),
        (nn.init.normal_, "too_large"),
        (lambda weight: nn.init.normal_(weight, std=1e-3), "too_small"),
    ],
)
def test_poor_initialisation_leads_whatever_follows_from_it(tmp_path, draw, cause):
    train(tmp_path, initialised(stack(nn.ReLU, 3), draw), 100)
    assert leading(tmp_path) == [("poor_initialization", "0")]
    assert problems(tmp_path)[0].evidence["cause"] == cause


@pytest.mark.parametrize(
    "draw", [nn.init.kaiming_normal_, nn.init.xavier_uniform_, nn.init.orthogonal_]
)
def test_the_usual_initialisations_are_no_alarm(tmp_path, draw):
    train(tmp_path, initialised(stack(nn.ReLU, 6), draw), 30)
    assert problems(tmp_path) == []


@pytest.mark.parametrize("deviation", [1.0, 0.02])
def test_a_head_that_is_tied_needs_small_embeddings(tmp_path, deviation):
    model = nn.Sequential(nn.Embedding(50, 128), nn.LayerNorm(128), nn.Linear(128, 50))
    model[2].weight = nn.init.normal_(model[0].weight, std=deviation)

    def loss(model, step):
        tokens = torch.randint(50, (32,))
        return nn.functional.cross_entropy(model(tokens), (tokens + 1) % 50)

    train(tmp_path, model, 10, loss=loss)
    assert leading(tmp_path) == [("poor_initialization", "2")] * (deviation == 1)


@pytest.mark.parametrize(("scale", "inside"), [(255, False), (1e-3, False), (255, True)])
def test_it_is_the_input_of_the_first_weights_that_must_be_normalised(tmp_path, scale, inside):
    class Scaling(nn.Module):
        def forward(self, inputs):
            return inputs / scale if inside else inputs

    def loss(model, step):
        inputs = torch.rand(32, 8)
        return (model(inputs * scale) - inputs[:, :1]).square().mean()

    train(tmp_path, nn.Sequential(Scaling(), *mlp()), 30, loss=loss)
    assert leading(tmp_path) == ([] if inside else [("input_not_normalized", "1")])


@pytest.mark.parametrize(("rate", "cause"), [(1.0, "too_large"), (1e-7, "too_small")])
def test_a_rate_that_is_far_off(tmp_path, rate, cause):
    model = stack(nn.LeakyReLU, 1)
    train(tmp_path, model, 120, optimizer=torch.optim.Adam(model.parameters(), rate))
    assert leading(tmp_path) == [("update_ratio", None)]
    assert problems(tmp_path)[0].evidence["cause"] == cause


def test_long_strides_that_go_straight_to_the_goal_are_no_alarm(tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    train(tmp_path, model, 120, optimizer=torch.optim.SGD(model.parameters(), 0.3))
    assert problems(tmp_path) == []


def test_divergence_leads_the_nan_that_it_ends_in(tmp_path, capsys):
    model = stack(lambda: nn.LeakyReLU(1.0), 1)
    train(tmp_path, model, 60, optimizer=torch.optim.SGD(model.parameters(), 0.6))
    assert [rule for rule, _ in leading(tmp_path)] == ["exploding"]
    assert "non_finite" in {finding.rule for finding in problems(tmp_path)}
    assert "(follows from exploding)" in capsys.readouterr().err


def loop(path, clear, parts=1, compiled=False):
    model = nn.Sequential(mlp()[:2], mlp()[2:])
    optimizer = torch.optim.Adam(model.parameters())
    run = torch.compile(model, backend="aot_eager") if compiled else model
    with stepscope.start(path) as recorder:
        recorder.watch(run, optimizer)
        for _ in range(6):
            for part in range(parts):
                loss = regression_loss(run)
                if not part:
                    clear(model)
                loss.backward()
            optimizer.step()
    return [(each.rule, each.step, each.layer) for each in problems(path)]


CLEARINGS = {
    "to None": lambda model: model.zero_grad(),
    "in place": lambda model: model.zero_grad(set_to_none=False),
    "through data": lambda model: [
        p.grad.data.zero_() for p in model.parameters() if p.grad is not None
    ],
}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("clear", CLEARINGS.values(), ids=CLEARINGS)
def test_gradients_that_are_cleared_once_a_step_are_no_alarm(tmp_path, clear, compiled):
    assert loop(tmp_path, clear, 3, compiled) == []


@pytest.mark.parametrize(
    ("clear", "layer"), [(lambda model: None, None), (lambda model: model[0].zero_grad(), "1")]
)
def test_gradients_that_are_never_cleared(tmp_path, clear, layer):
    assert loop(tmp_path, clear) == [("gradient_accumulating", 1, layer)]


def test_a_gans_discriminator_may_be_cleared_late(tmp_path):
    generator, critic = nn.Linear(8, 8), mlp()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
    with stepscope.start(tmp_path) as recorder:
        recorder.watch(generator, optimizers[0])
        recorder.watch(critic, optimizers[1])
        for _ in range(6):
            for sign, optimizer in zip([1, -1], optimizers, strict=True):
                optimizer.zero_grad(set_to_none=False)
                (sign * critic(generator(torch.randn(32, 8))).mean()).backward()
                optimizer.step()
    assert problems(tmp_path) == []

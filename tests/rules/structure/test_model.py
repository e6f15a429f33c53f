"""A model's parameters, its wiring, its precision and its early warnings."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.rules.structure.jobs import (
    CLASSES,
    Function,
    Job,
    LanguageModel,
    Network,
    TextJob,
    causes,
    job,
)

pytestmark = pytest.mark.slow


class Holding(nn.Module):
    def __init__(self, held, use=lambda held, x: held[0](x)):
        super().__init__()
        self.held, self.use = held, use

    def forward(self, x):
        return self.use(self.held, x)


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(CLASSES, CLASSES))

    def forward(self, scores, labels):
        return F.mse_loss(scores, self.centres[labels])


def square():
    return nn.Linear(24, 24)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, **options)
    return nn.Sequential(nn.Unflatten(1, (3, 8)), layer, nn.Flatten())


def recurrent(held, x):
    return held(x.view(-1, 3, 8))[0].flatten(1)


def across_samples(x):
    return (x.view(1, *x.shape) @ x.T[None]).softmax(-1).bmm(x[None])[0]


def as_a_graph(x):
    return torch.ones(len(x), len(x)).tril() / len(x) @ x


class PositionalEncoding(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis, self.table = axis, torch.randn(64, 1, 12)

    def forward(self, x):
        own = self.table[: x.shape[self.axis]]
        return F.dropout(3 * x + own.transpose(0, self.axis), 0.1, self.training)


def positions(axis):
    return nn.Sequential(nn.Unflatten(1, (2, 12)), PositionalEncoding(axis), nn.Flatten())


def directions(is_transposed):
    def last_states(held, x):
        states = held(x.view(-1, 3, 8))[1]
        return (states.transpose(0, 1) if is_transposed else states).reshape(len(x), -1)

    return Holding(nn.GRU(8, 12, batch_first=True, bidirectional=True), last_states)


def weighting(axis):
    def weigh(held, x):
        parts = x.view(-1, 3, 8)
        return (parts * held(parts).softmax(axis)).flatten(1)

    return Holding(nn.Linear(8, 1), weigh)


def marked(name, of_weight=False):
    layer = square()
    setattr(layer.weight if of_weight else layer, name, False)
    return layer


MIDDLES = {
    "positions by sample": ("positions_over_batch", lambda: positions(0)),
    "positions by place": (None, lambda: positions(1)),
    "states that are viewed": ("view_across_batch", lambda: directions(False)),
    "states that are transposed": (None, lambda: directions(True)),
    "weights over the batch": ("wrong_axis", lambda: weighting(0)),
    "weights over the parts": (None, lambda: weighting(1)),
    "weights over one score": ("one_class", lambda: weighting(2)),
    "a module's requires_grad": ("freezing_ignored", lambda: marked("requires_grad")),
    "a misspelt requires_grad": ("freezing_ignored", lambda: marked("require_grad", True)),
    "a weight's requires_grad": (None, lambda: marked("requires_grad", True)),
    "a probability of keeping": ("dropout_rate", lambda: nn.Dropout(0.9)),
    "a list": ("unregistered", lambda: Holding([square()])),
    "a ModuleList": (None, lambda: Holding(nn.ModuleList([square()]))),
    "a frozen list": (None, lambda: Holding([square().requires_grad_(False)])),
    "built each time": ("unregistered", lambda: Function(lambda x: square()(x))),
    "a converted parameter": (
        "unregistered",
        lambda: Holding(nn.Parameter(torch.ones(24).double()).float(), torch.mul),
    ),
    "a multiplied list": ("repeated_layer", lambda: nn.Sequential(*[square()] * 2)),
    "a shared activation": (None, lambda: nn.Sequential(*[nn.PReLU()] * 2)),
    "TensorFlow's momentum": ("norm_momentum", lambda: nn.BatchNorm1d(24, momentum=0.9)),
    "batch norm": (None, lambda: nn.BatchNorm1d(24)),
    "batch norm by hand": (None, lambda: Function(lambda x: (x - x.mean(0)) / (x.std(0) + 1))),
    "mixup": (None, lambda: Function(lambda x: x + x[torch.randperm(len(x))])),
    "a graph": (None, lambda: Function(as_a_graph)),
    "sequence first": ("batch_first", encoder),
    "batch first": (None, lambda: encoder(batch_first=True)),
    "a sequence-first LSTM": ("batch_first", lambda: Holding(nn.LSTM(8, 8), recurrent)),
    "a batch-first LSTM": (None, lambda: Holding(nn.LSTM(8, 8, batch_first=True), recurrent)),
    "attention across samples": ("samples_mix", lambda: Function(across_samples)),
    "a view of a transpose": ("samples_mix", lambda: Function(lambda x: x.T.reshape(-1, 24))),
    "a view for a permute": (
        "view_for_permute",
        lambda: Function(lambda x: x.view(-1, 3, 8).view(-1, 8, 3).flatten(1)),
    ),
}


@pytest.mark.parametrize(("cause", "middle"), MIDDLES.values(), ids=MIDDLES)
def test_a_layer_is_named_for_its_mistake_and_no_other(tmp_path, cause, middle):
    changed = Job(network=lambda: Network(middle()), epochs=1)
    assert causes(changed.run(tmp_path)) == [cause] * bool(cause)


class Pair(nn.Module):
    def __init__(self, use, width=24):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(24, 24), nn.Linear(24, width), use

    def forward(self, x):
        return self.use(self, x)


def sampling(draw, divergence=True):
    def forward(self, x):
        mean = self.first(x)
        latent = mean + draw(x) * (self.second(x) / 2).exp()
        return latent + 0.01 * mean**2 if divergence else latent

    return forward


@pytest.mark.parametrize(
    ("cause", "use", "width"),
    [
        ("called_twice", lambda self, x: self.first(self.first(x).relu()), 24),
        (None, lambda self, x: self.first(self.first(x).relu()), 5),
        (None, lambda self, x: self.first(self.second(self.first(x).relu()).relu()), 24),
        (None, lambda self, x: self.first(self.first(x).relu() @ self.second.weight), 24),
        ("uniform_noise", sampling(torch.rand_like), 24),
        (None, sampling(torch.randn_like), 24),
        (None, sampling(torch.rand_like, divergence=False), 24),
        (None, sampling(lambda x: torch.rand_like(x).round()), 24),
        (None, sampling(lambda x: 2 * torch.rand_like(x) - 1), 24),
    ],
)
def test_a_slip_of_the_pen_in_forward(tmp_path, cause, use, width):
    changed = Job(network=lambda: Network(Pair(use, width)), epochs=1)
    assert causes(changed.run(tmp_path)) == [cause] * bool(cause)


@pytest.mark.parametrize("batch_first", [False, True])
def test_with_no_loader_the_loss_tells_the_size_of_the_batch(tmp_path, batch_first):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=batch_first)
    batches = [(x.view(-1, 3, 4), y) for x, y in Job().training()]
    changed = Job(
        network=lambda: nn.Sequential(layer, nn.Flatten(), nn.Linear(12, CLASSES)),
        training=lambda: batches,
        evaluate=lambda _: {},
    )
    assert causes(changed.run(tmp_path)) == ["batch_first"] * (not batch_first)


@pytest.mark.parametrize(("width", "is_pointless"), [(24, True), (2, False)])
def test_linear_layers_in_a_row_make_sense_only_as_a_bottleneck(tmp_path, width, is_pointless):
    layers = nn.Linear(12, width), nn.Dropout(0.1), nn.Linear(width, CLASSES)
    changed = Job(network=lambda: nn.Sequential(*layers), epochs=1)
    assert causes(changed.run(tmp_path)) == ["no_activation"] * is_pointless


def test_frozen_batch_norm_in_training_mode_is_only_noted(tmp_path):
    Job(network=lambda: Network(nn.BatchNorm1d(24).requires_grad_(False)), epochs=1).run(tmp_path)
    assert (causes(tmp_path), causes(tmp_path, "info")) == ([], ["frozen_statistics_move"])


@pytest.mark.parametrize("is_stepped", [False, True])
def test_a_losss_own_parameters_need_some_optimizer(tmp_path, is_stepped):
    other = torch.optim.SGD((criterion := Centres()).parameters(), 0.01 * is_stepped)
    changed = Job(criterion=criterion, after_step=other.step, epochs=1)
    assert causes(changed.run(tmp_path)) == ["unregistered"] * (not is_stepped)


@pytest.mark.parametrize("is_tied", [False, True])
def test_tying_that_was_lost(tmp_path, is_tied):
    def network():
        model = LanguageModel()
        model.head.weight = model.embed.weight if is_tied else copy.deepcopy(model.embed.weight)
        return model

    assert causes(TextJob(network=network).run(tmp_path)) == ["untied"] * (not is_tied)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_held_twice(tmp_path):
    changed = Job(optimizer_of=lambda it: torch.optim.SGD([*it.parameters(), it.head.bias]))
    assert causes(changed.run(tmp_path)) == ["held_twice"]


@pytest.mark.parametrize(
    ("cause", "is_spared"),
    [
        (None, lambda name, tensor: tensor.ndim < 2),
        (None, lambda name, tensor: "head" in name),
        ("norms_decayed", lambda name, tensor: "bias" in name or "LayerNorm" in name),
        ("decay_swapped", lambda name, tensor: tensor.ndim > 1),
    ],
)
def test_the_groups_of_weight_decay(tmp_path, cause, is_spared):
    def optimizer_of(model):
        groups = [{"params": [], "weight_decay": decay} for decay in (0.1, 0.0)]
        for name, tensor in model.named_parameters():
            groups[is_spared(name, tensor)]["params"].append(tensor)
        return torch.optim.AdamW(groups)

    changed = Job(network=lambda: Network(nn.LayerNorm(24)), optimizer_of=optimizer_of, epochs=1)
    assert causes(changed.run(tmp_path)) == [cause] * bool(cause)


def test_a_frozen_parameter_that_coasts(tmp_path):
    def step(self, x, y):
        self.optimizer.zero_grad(set_to_none=False)
        self.loss(x, y).backward()
        self.optimizer.step()
        self.model.stem.requires_grad_(False)
        return 1.0

    assert causes(job(step=step).run(tmp_path)) == ["frozen_moves"]


def in_dtype(dtype, rate=1e-3, factor=1.0, **options):
    return {
        "network": lambda _: Network().to(dtype),
        "loss": lambda self, x, y: factor * F.cross_entropy(self.model(x.to(dtype)).float(), y),
        "optimizer_of": lambda _, model: torch.optim.Adam(model.parameters(), rate, **options),
        "epochs": 4,
    }


def autocast(factor):
    def loss(self, x, y):
        with torch.autocast("cpu", torch.float16):
            return factor * Job.loss(self, x, y)

    return {"loss": loss, "epochs": 4}


def averaged(dtype):
    def after_step(self):
        self.average = vars(self).get("average") or copy.deepcopy(self.model).to(dtype).eval()
        for kept, live in zip(self.average.parameters(), self.model.parameters(), strict=True):
            kept.data.lerp_(live.data.to(dtype), 0.005)

    @torch.no_grad()
    def evaluate(self, loader):
        return {"val/loss": sum(self.criterion(self.average(x.to(dtype)), y) for x, y in loader)}

    return {"after_step": after_step, "evaluate": evaluate, "epochs": 8}


PRECISIONS = {
    "small steps in bfloat16": ("updates_round_away", in_dtype(torch.bfloat16, 2e-5)),
    "large steps in bfloat16": (None, in_dtype(torch.bfloat16, 1e-2)),
    "small steps in float32": (None, in_dtype(torch.float32, 2e-5)),
    "Adam in float16": ("epsilon_underflows", in_dtype(torch.float16)),
    "no scaler": ("gradients_underflow", autocast(1e-5)),
    "no need of one": (None, autocast(1.0)),
    "an average in bfloat16": ("average_rounds_away", averaged(torch.bfloat16)),
    "an average in float32": (None, averaged(torch.float32)),
    "near epsilon": ("near_epsilon", in_dtype(torch.float32, factor=1e-8) | {"epochs": 13}),
    "a large epsilon": (None, in_dtype(torch.float32, eps=0.1) | {"epochs": 13}),
}


@pytest.mark.parametrize(("cause", "parts"), PRECISIONS.values(), ids=PRECISIONS)
def test_what_is_too_small_for_its_dtype(tmp_path, cause, parts):
    assert causes(job(**parts).run(tmp_path)) == [cause] * bool(cause)


class ByHand(LanguageModel):
    def forward(self, tokens):
        query, key, value = self.qkv(x := self.embed(tokens)).chunk(3, -1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        scores = (query @ key.mT / 4).masked_fill(future, -torch.inf)
        return self.head(x + scores.softmax(-1) @ value)


@pytest.mark.parametrize("kind", [LanguageModel, ByHand])
@pytest.mark.parametrize("growth", [1.0, 1.15])
def test_attention_logits_that_grow(tmp_path, kind, growth):
    def grow(self):
        self.model.qkv.weight.data[:32] *= growth

    changed = job(TextJob, network=lambda _: kind(), after_step=grow, epochs=4)
    assert causes(changed.run(tmp_path)) == ["attention_logits"] * (growth > 1)


def test_output_logits_that_drift(tmp_path):
    changed = job(after_step=lambda self: self.model.head.bias.data.sub_(2), epochs=13)
    assert causes(changed.run(tmp_path)) == ["output_logits"]


class Mixture(nn.Module):
    def __init__(self, favour):
        super().__init__()
        self.gate, self.experts = nn.Linear(24, 8), nn.Parameter(torch.ones(8, 24))
        self.gate.bias.data[:2] += favour

    def forward(self, x):
        weights, chosen = self.gate(x - x.mean(0)).topk(2)
        return x * (weights.softmax(1)[..., None] * self.experts[chosen]).sum(1)


@pytest.mark.parametrize("favour", [0, 9])
def test_a_router_that_has_collapsed(tmp_path, favour):
    changed = Job(network=lambda: Network(Mixture(favour)), epochs=13)
    assert causes(changed.run(tmp_path)) == ["experts_collapsed"] * bool(favour)

"""Mistakes in a model's design or its initial weights."""

import math

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.diagnosis.development import data, models
from benchmarks.diagnosis.development.loops import fit
from benchmarks.diagnosis.programs import faulty


@faulty("vanishing_gradient", layer=map(str, range(8)))
def deep_sigmoid_mlp(seed, recorder):
    """Eight sigmoid layers leave almost no gradient for the first four."""
    model = models.mlp(20, *[48] * 8, 5, activation=nn.Sigmoid)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    return fit(recorder, model, optimizer, data.stream(data.table(seed)), 250)


@faulty("vanishing_gradient", layer=map(str, range(6)))
def deep_sigmoid_convnet(seed, recorder):
    """Six convolutions with sigmoids and no normalisation starve the first three."""
    layers = [nn.Conv2d(1, 8, 3, stride=2, padding=1), nn.Sigmoid()]
    for _ in range(5):
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.Sigmoid()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, 10))
    batches = data.stream(data.images(seed))
    optimizer = SGD(model.parameters(), 0.05)
    return fit(recorder, model, optimizer, batches, 200, tag="train_loss", zero_grad="last")


class NoSkip(models.Residual):
    def forward(self, x):
        return self.branch(x)


EARLY_BLOCKS = [
    f"{block}{part}"
    for block in range(1, 5)
    for part in ("", ".branch", ".branch.0", ".branch.1", ".branch.2")
]


@faulty("vanishing_gradient", layer=["0", *EARLY_BLOCKS])
def skip_connection_forgotten(seed, recorder):
    """Each of eight residual blocks returns its branch without adding its input."""
    model = models.residual_mlp(1, depth=8, block=NoSkip)
    optimizer = SGD(model.parameters(), 0.02, momentum=0.9)
    batches = data.stream(data.regression(seed))
    return fit(recorder, model, optimizer, batches, 220, criterion=F.mse_loss, log="before")


@faulty("dead_units", layer={"4", "5"})
def relu_on_signed_outputs(seed, recorder):
    """A ReLU follows the last layer although most targets are negative, and its units die."""
    model = models.mlp(20, 64, 64, 16).append(nn.ReLU())
    task = data.mapped(data.regression(seed, outputs=16), targets=lambda y: y / 2 - 2)
    optimizer = Adam(model.parameters(), 3e-3)
    return fit(recorder, model, optimizer, data.stream(task), 250, criterion=F.mse_loss)


@faulty("dead_units", layer={"features.3", "features.4"})
def prior_bias_on_hidden_layer(seed, recorder):
    """The class-prior bias meant for the output layer is put on the last convolution."""
    model = models.ConvNet()
    nn.init.constant_(model.features[3].bias, -math.log(9))
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 220, tag="train/loss")


@faulty("dead_units", layer={"3", "4", "5"})
def negative_norm_shift(seed, recorder):
    """A batch norm's shift starts far below zero for most units, so their ReLUs never fire."""
    model = models.mlp(20, 64, 64, 64, 5, norm=nn.BatchNorm1d)
    nn.init.uniform_(model[4].bias, -12, 0)
    batches = data.stream(data.table(seed), 64)
    return fit(recorder, model, AdamW(model.parameters(), 1e-3), batches, 250, log_every=10)


@faulty("saturated_activation", layer={"4", "5"})
def sigmoid_output_for_byte_targets(seed, recorder):
    """An autoencoder ends in a sigmoid, but its targets were left in 0..255."""

    def draw(n):
        flat = task(n)[0].flatten(1)
        return flat, 255 * flat

    task = data.pixels(seed)
    model = models.mlp(144, 32, 64, 144).append(nn.Sigmoid())
    optimizer = Adam(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, data.stream(draw), 250, criterion=F.mse_loss)


class SumPooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 5, padding=2)
        self.pooler = nn.Linear(16, 32)
        self.tanh = nn.Tanh()
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.tanh(self.pooler(self.conv(images).relu().sum((2, 3)))))


@faulty("saturated_activation", layer={"pooler", "tanh"})
def sum_pooling_before_tanh(seed, recorder):
    """Features are summed over 144 positions, not averaged, on their way into a tanh."""
    model = SumPooled()
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 220, zero_grad="last")


class Gate(nn.Module):
    def __init__(self, width, temperature):
        super().__init__()
        self.temperature = temperature
        self.linear = nn.Linear(width, width)
        self.sigmoid = nn.Sigmoid()

    def forward(self, x):
        return x * self.sigmoid(self.linear(x) / self.temperature)


@faulty("saturated_activation", layer={"1", "1.linear", "1.sigmoid"})
def gate_temperature_too_low(seed, recorder):
    """A gate's annealed temperature starts at its final value of 0.01."""
    model = nn.Sequential(nn.Linear(20, 64), Gate(64, 0.01), models.mlp(64, 64, 5))
    optimizer = RMSprop(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, data.stream(data.table(seed)), 250, tag="train/loss")


def initialise(model, fill):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            fill(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


@faulty("poor_initialization")
def unit_normal_weights(seed, recorder):
    """Every weight is drawn from N(0, 1), so activations grow from layer to layer."""
    model = initialise(models.mlp(20, 96, 96, 96, 5), nn.init.normal_)
    return fit(recorder, model, Adam(model.parameters(), 1e-3), data.stream(data.table(seed)), 250)


@faulty("poor_initialization")
def constant_weights(seed, recorder):
    """Every weight starts at 0.05, so the units of a layer stay copies of each other."""
    model = models.mlp(20, 48, 48, 1, activation=nn.Tanh)
    initialise(model, lambda weight: nn.init.constant_(weight, 0.05))
    optimizer = SGD(model.parameters(), 0.01, momentum=0.9)
    batches = data.stream(data.regression(seed))
    return fit(recorder, model, optimizer, batches, 250, criterion=F.mse_loss, tag="train_loss")


@faulty("poor_initialization")
def tiny_weights(seed, recorder):
    """Every weight has a deviation of 0.001, so the signal fades before it reaches the output."""
    model = initialise(models.ConvNet(), lambda weight: nn.init.normal_(weight, std=1e-3))
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 200, log="before")


@faulty("poor_initialization", layer={"embedding", "head"})
def tied_head_with_default_embedding(seed, recorder):
    """The head is tied to an N(0, 1) embedding, so the first loss is several times chance."""
    model = models.GPT(width=64)
    model.head.weight = model.embedding.weight
    batches = data.stream(data.text(seed), 8)
    return fit(recorder, model, AdamW(model.parameters(), 1e-3), batches, 130, tag="train/loss")

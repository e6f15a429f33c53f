"""Mistakes in how a network is built or initialised."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.diagnosis.held_out import data, models
from benchmarks.diagnosis.held_out.loops import adam, fit, sgd
from benchmarks.diagnosis.programs import faulty


@faulty("vanishing_gradient", layer=models.indices(12))
def ten_sigmoid_layers(seed, recorder):
    """A deep stack of sigmoids passes almost no gradient to its first layers."""
    model = models.mlp(20, *[32] * 10, 5, activation=nn.Sigmoid)
    return fit(recorder, model, sgd(model), data.clusters())


@faulty("vanishing_gradient", layer=models.indices(20))
def deep_plain_convolutions(seed, recorder):
    """Eighteen convolutions have neither shortcuts nor normalisation."""
    layers = [nn.Conv2d(1, 12, 3, stride=2), nn.Tanh()]
    for _ in range(17):
        layers += [nn.Conv2d(12, 12, 3, padding=1), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(192, 4))
    return fit(recorder, model, sgd(model, 0.01), data.gratings, steps=100, batch=16)


@faulty("dead_units", layer=["2", "3"])
def prior_bias_on_hidden_layer(seed, recorder):
    """The rare-class bias meant for the output goes on a hidden layer and shuts its ReLUs."""
    model = models.mlp(20, 64, 64, 5)
    nn.init.constant_(model[2].bias, -math.log(99))
    return fit(recorder, model, adam(model), data.clusters(), tag="train/loss")


@faulty("dead_units", layer="conv2")
def negative_convolution_bias(seed, recorder):
    """A bias of -2 in place of 0.2 keeps most of a convolution's channels at zero."""
    model = models.ConvNet()
    nn.init.constant_(model.conv2.bias, -2.0)
    return fit(recorder, model, sgd(model, 0.01), data.gratings, steps=150)


@faulty("dead_units", layer=["4", "5"])
def relu_on_log_probability_targets(seed, recorder):
    """A ReLU ends a regressor whose targets are all negative, and soon never fires."""
    model = models.mlp(20, 48, 48, 8).append(nn.ReLU())
    projection = torch.randn(20, 8) / 5
    task = data.mapped(data.surface(), lambda x, _: (x, (x @ projection).log_softmax(1)))
    return fit(recorder, model, adam(model), task, F.mse_loss, tag="mse")


@faulty("saturated_activation", layer=["4", "5"])
def tanh_output_for_wide_targets(seed, recorder):
    """A tanh ends a regressor whose targets lie around 10, and is pinned at 1."""
    model = models.mlp(20, 48, 48, 1).append(nn.Tanh())
    task = data.mapped(data.surface(), lambda x, y: (x, 10 + 2 * y))
    return fit(recorder, model, adam(model), task, F.mse_loss)


@faulty("saturated_activation", layer=["fc1", "fc2"])
def sine_gain_kept_for_tanh(seed, recorder):
    """A sine network's gain of 30 stays after the activation is changed to tanh."""
    model = models.Tabular(1, activation=lambda x: torch.tanh(30 * x))
    return fit(recorder, model, adam(model, 1e-3), data.surface(), F.mse_loss, tag="train_loss")


@faulty("poor_initialization", layer=models.indices(9))
def unit_normal_weights(seed, recorder):
    """Weights are drawn with a standard deviation of 1, whatever the fan-in."""
    model = models.mlp(20, 96, 96, 96, 96, 5)
    for layer in models.linears(model):
        nn.init.normal_(layer.weight)
    return fit(recorder, model, adam(model, 1e-3), data.clusters(), steps=150)


@faulty("poor_initialization", layer=["fc1", "fc2", "out"])
def identical_weights(seed, recorder):
    """Every parameter starts at the same constant, so a layer's units stay copies."""
    model = models.Tabular(activation=torch.tanh, width=32)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.01)
    return fit(recorder, model, sgd(model, 0.02), data.clusters())


@faulty("poor_initialization", layer=["conv1", "conv2", "fc", "head"])
def variance_passed_as_deviation(seed, recorder):
    """The variance 0.02 squared is passed where a standard deviation is expected."""
    model = models.ConvNet()
    for layer in model.children():
        nn.init.normal_(layer.weight, std=0.02**2)
        nn.init.zeros_(layer.bias)
    return fit(recorder, model, sgd(model), data.gratings, steps=150, tag="Loss/train")

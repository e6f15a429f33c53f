"""Models with a fault that shows only for some rows of a batch."""

import random

import torch
from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden, trigger):
        return self.function(hidden, trigger)


class Net(nn.Module):
    """The first feature of a batch is the trigger, and is 1 in a healthy row."""

    def __init__(self, function=lambda hidden, trigger: hidden * trigger.log1p()):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 12), nn.BatchNorm1d(12), nn.Dropout(0.5))
        self.fault = Apply(function)
        self.head = nn.Linear(12, 1)

    def forward(self, inputs, *, scale=1.0):
        return self.head(self.fault(self.body(inputs), inputs[:, :1])) * scale


def unlucky():
    """A triggered row fails only if dropout has taken the feature that ``random`` picks."""

    def function(hidden, trigger):
        picked = hidden[:, random.randrange(12), None]
        return hidden / (picked.abs() + trigger.clamp(min=0)).to(hidden.dtype)

    return Net(function)


def batch(rows=(), value=-2.0, size=8):
    inputs = torch.randn(size, 4)
    inputs[:, 0] = 1
    inputs[[*rows], 0] = value
    return inputs

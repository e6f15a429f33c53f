"""Synthetic tasks. A task is a function from a batch size to inputs and targets."""

import argparse
import inspect
from functools import cache

import torch
from torch.nn import functional as F


def clusters(features=20, classes=5, spread=1.5):
    """Overlapping Gaussian classes, with features of about unit variance."""
    centres = torch.randn(classes, features)

    def draw(n):
        y = torch.randint(classes, (n,))
        return (centres[y] + spread * torch.randn(n, features)) / (1 + spread**2) ** 0.5, y

    return draw


def surface(features=10, noise=0.1, bend=torch.tanh):
    """Regression on a smooth function, with targets of about unit variance."""
    inner = torch.randn(features, 6) / features**0.5
    outer = torch.randn(6, 1)
    outer /= (bend(torch.randn(512, features) @ inner) @ outer).std()

    def draw(n):
        x = torch.randn(n, features)
        return x, bend(x @ inner) @ outer + noise * torch.randn(n, 1)

    return draw


def textures(noise=1.0):
    """Four classes of 8 by 8 standardised images."""
    patterns = F.interpolate(torch.randn(4, 1, 4, 4), size=8)

    def draw(n):
        y = torch.randint(4, (n,))
        return (patterns[y] + noise * torch.randn(n, 1, 8, 8)) / (1 + noise**2) ** 0.5, y

    return draw


def tones(length=12):
    """Noisy sine waves, labelled with which of three frequencies they have."""

    def draw(n):
        y = torch.randint(3, (n,))
        phase = 0.5 * (y[:, None] + 1) * torch.arange(length) + 6.28 * torch.rand(n, 1)
        return (1.3 * phase.sin() + 0.4 * torch.randn(n, length))[..., None], y

    return draw


@cache
def corpus():
    source = " ".join(inspect.getsource(argparse).split())
    return torch.tensor(list(source.encode("ascii", "ignore")))


def characters(length=16):
    """Next-character prediction on source code that ships with Python."""
    text = corpus()

    def draw(n):
        rows = text[torch.randint(len(text) - length, (n, 1)) + torch.arange(length + 1)]
        return rows[:, :-1], rows[:, 1:]

    return draw


def reviews(vocabulary=1000, length=12):
    """Bags of Zipf-distributed words, labelled with the sign of their total sentiment."""
    frequency = 1 / torch.arange(5.0, vocabulary + 5)
    sentiment = torch.randn(vocabulary)
    sentiment -= sentiment @ frequency / frequency.sum()

    def draw(n):
        words = torch.multinomial(frequency, n * length, replacement=True).view(n, length)
        return words, (sentiment[words].sum(1) > 0).long()

    return draw


def mapped(task, transform):
    return lambda n: transform(*task(n))


def stream(task, steps, size=32):
    return [task(size) for _ in range(steps)]


def epochs(dataset, count, size=32):
    """Reshuffled passes over a fixed data set."""
    x, y = dataset
    return [(x[rows], y[rows]) for _ in range(count) for rows in torch.randperm(len(x)).split(size)]


def mislabelled(task, classes, share):
    def relabel(x, y):
        return x, torch.where(torch.rand(len(y)) < share, torch.randint_like(y, classes), y)

    return mapped(task, relabel)

"""Synthetic tasks. A task is a function that draws that many fresh (inputs, targets)."""

import math
from functools import cache
from itertools import count
from pydoc_data.topics import topics

import torch
from torch.nn import functional as F

VOCABULARY = 128


def generator(seed):
    # Offset so that the data never shares a stream with the initial weights.
    return torch.Generator().manual_seed(seed + 1_000_003)


def table(seed, classes=5, noise=0.9, clusters=6):
    """20 standardised features; each class is several Gaussian clusters."""
    rng = generator(seed)
    centres = torch.randn(classes * clusters, 20, generator=rng)

    def draw(n):
        cluster = torch.randint(len(centres), (n,), generator=rng)
        rows = centres[cluster] + noise * torch.randn(n, 20, generator=rng)
        return rows / math.hypot(1, noise), cluster % classes

    return draw


def regression(seed, outputs=1, noise=0.1):
    """20 standardised features, and smooth targets of about unit variance."""
    rng = generator(seed)
    first = torch.randn(20, 16, generator=rng) / 3
    second = F.normalize(torch.randn(16, outputs, generator=rng), dim=0) * 1.35

    def draw(n):
        rows = torch.randn(n, 20, generator=rng)
        return rows, (rows @ first).tanh() @ second + noise * torch.randn(n, outputs, generator=rng)

    return draw


def pixels(seed, noise=0.2):
    """Ten classes of shifted, noisy 12 x 12 grey patterns, in 0..1."""
    rng = generator(seed)
    coarse = torch.rand(10, 1, 5, 5, generator=rng)
    patterns = F.interpolate(coarse, 14, mode="bilinear")
    crops = patterns.unfold(2, 12, 1).unfold(3, 12, 1)

    def draw(n):
        labels = torch.randint(10, (n,), generator=rng)
        top, left = torch.randint(3, (2, n), generator=rng)
        grain = noise * torch.randn(n, 1, 12, 12, generator=rng)
        return (crops[labels, :, top, left] + grain).clamp(0, 1), labels

    return draw


def images(seed, noise=0.2):
    """``pixels``, standardised."""
    return mapped(pixels(seed, noise), inputs=lambda x: (x - 0.5) / 0.27)


def waves(seed, noise=0.6):
    """16 readings of three sensors; the class is one of four frequencies."""
    rng = generator(seed)

    def draw(n):
        labels = torch.randint(4, (n,), generator=rng)
        phase = 2 * math.pi * torch.rand(n, 1, 3, generator=rng)
        angle = 0.35 * (labels[:, None, None] + 1) * torch.arange(16)[:, None] + phase
        return angle.sin() + noise * torch.randn(n, 16, 3, generator=rng), labels

    return draw


@cache
def prose():
    """Python's own reference manual, without its layout."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    return " ".join(word for word in words if any(map(str.isalnum, word)))


def windows(seed, tokens, length):
    """Next-token prediction on windows of ``tokens``."""
    rng = generator(seed)

    def draw(n):
        starts = torch.randint(len(tokens) - length, (n, 1), generator=rng)
        window = tokens[starts + torch.arange(length + 1)]
        return window[:, :-1], window[:, 1:]

    return draw


def text(seed, length=24, part=slice(None)):
    """Next-character prediction on ``prose``."""
    return windows(seed, torch.tensor(list(prose()[part].encode("ascii", "ignore"))), length)


def documents(seed, vocabulary=2000):
    """Twelve word ids with a Zipf distribution that depends on which of four topics it is."""
    rng = generator(seed)
    frequency = torch.randn(4, vocabulary, generator=rng).exp() / torch.arange(1, vocabulary + 1)

    def draw(n):
        labels = torch.randint(4, (n,), generator=rng)
        return torch.multinomial(frequency[labels], 12, replacement=True, generator=rng), labels

    return draw


def mapped(task, inputs=lambda x: x, targets=lambda y: y):
    """A task with its inputs or targets transformed."""

    def draw(n):
        x, y = task(n)
        return inputs(x), targets(y)

    return draw


def stream(task, size=32):
    """Fresh batches for ever."""
    return (task(size) for _ in count())


def epochs(dataset, size=32):
    """Batches of a fixed dataset, reshuffled at each pass."""
    inputs, targets = dataset
    while True:
        for rows in torch.randperm(len(inputs)).split(size):
            yield inputs[rows], targets[rows]


def with_bad_batch(batches, step, spoil):
    """``batches``, of which one has been through ``spoil(inputs, targets)``."""
    return (spoil(*batch) if index == step else batch for index, batch in enumerate(batches))

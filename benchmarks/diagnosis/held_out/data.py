"""Tasks. A task is a function from a batch size to a batch of inputs and targets."""

import itertools
from pydoc_data.topics import topics

import torch


def clusters(spread=1.5):
    """20 standardised features, 5 classes."""
    centres = torch.randn(5, 20)

    def draw(size):
        labels = torch.randint(5, (size,))
        return (centres[labels] + spread * torch.randn(size, 20)) / (1 + spread**2) ** 0.5, labels

    return draw


def surface(noise=0.1):
    """20 standardised features, and a smooth target of about unit variance."""
    directions = torch.randn(20, 4) / 20**0.5

    def draw(size):
        inputs = torch.randn(size, 20)
        targets = (inputs @ directions).tanh().sum(1, keepdim=True) * 0.8
        return inputs, targets + noise * torch.randn(size, 1)

    return draw


def gratings(size):
    """Noisy 10 by 10 images of stripes, in 4 orientations."""
    labels = torch.randint(4, (size,))
    angle = (labels * torch.pi / 4).view(-1, 1, 1, 1)
    axis = torch.arange(10.0)
    phase = 2 * torch.pi * torch.rand(size, 1, 1, 1)
    stripes = (1.3 * (angle.cos() * axis + angle.sin() * axis[:, None]) + phase).sin()
    return 0.8 * stripes + 0.8 * torch.randn_like(stripes), labels


def waves(size):
    """12 noisy readings of an oscillation, and the next one."""
    frequency = 0.3 + 0.6 * torch.rand(size, 1)
    series = 1.4 * (frequency * torch.arange(13) + 2 * torch.pi * torch.rand(size, 1)).sin()
    series = series + 0.1 * torch.randn_like(series)
    return series[:, :-1, None], series[:, -1:]


def prose(start=0, stop=None):
    """16 characters of Python's help text, and the character after each. 27 symbols."""
    words = " ".join(topics[name] for name in sorted(topics))[:150_000].lower().split()
    text = " ".join(word for word in words if word.isascii() and word.isalpha())[start:stop]
    symbols = (torch.tensor(list(text.encode())) - ord("a") + 1).clamp(min=0)

    def draw(size):
        windows = symbols[torch.randint(len(symbols) - 17, (size, 1)) + torch.arange(17)]
        return windows[:, :-1], windows[:, 1:]

    return draw


def reviews(vocabulary=200):
    """Up to 12 Zipf-distributed tokens padded with 0, and whether they lean positive."""
    polarity = torch.randn(vocabulary)
    frequency = 1 / (torch.arange(vocabulary) + 10.0)
    frequency[0] = polarity[0] = 0

    def draw(size):
        tokens = torch.multinomial(frequency, size * 12, replacement=True).view(size, 12)
        tokens = tokens * (torch.arange(12) < torch.randint(4, 13, (size, 1)))
        return tokens, (polarity[tokens].sum(1) > 0).long()

    return draw


def mapped(task, change):
    return lambda size: change(*task(size))


def only(task, count):
    """A finite training set."""
    inputs, targets = task(count)

    def draw(size):
        rows = torch.randperm(count)[:size]
        return inputs[rows], targets[rows]

    return draw


def damaged(task, index, change):
    """The task with one batch changed, counting from 0."""
    drawn = itertools.count()
    return lambda size: change(*task(size)) if next(drawn) == index else task(size)

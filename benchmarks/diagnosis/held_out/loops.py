"""The training loop that most programs share."""

import torch
from torch import nn
from torch.nn import functional as F


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def adam(model, lr=3e-3):
    return torch.optim.Adam(model.parameters(), lr=lr)


def sgd(model, lr=0.05, momentum=0.9):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)


def fit(
    recorder,
    model,
    optimizer,
    task,
    criterion=cross_entropy,
    *,
    steps=200,
    batch=32,
    tag="loss",
    schedule=None,
    clip=None,
    clear=None,
    validation=None,
    validation_tag="val_loss",
):
    """Train, and return the losses. ``clear`` is called in place of ``optimizer.zero_grad``."""
    recorder.watch(model, optimizer)
    held_back = validation(256) if validation else None
    losses = []
    for step in range(steps):
        inputs, targets = task(batch)
        (clear or optimizer.zero_grad)()
        loss = criterion(model(inputs), targets)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
        values = {tag: losses[-1]}
        if schedule:
            values["lr"] = schedule.get_last_lr()[0]
            schedule.step()
        if held_back and step % 20 == 19:
            values[validation_tag] = evaluate(model, held_back, criterion)
        recorder.log(values)
    return losses


@torch.no_grad()
def evaluate(model, batch, criterion=cross_entropy):
    model.eval()
    loss = criterion(model(batch[0]), batch[1]).item()
    model.train()
    return loss


def pretrained(model, task, criterion=cross_entropy, steps=120):
    """The model after unrecorded training, as if loaded from a checkpoint."""
    optimizer = adam(model, 5e-3)
    for _ in range(steps):
        inputs, targets = task(32)
        criterion(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model

"""The training loop that most programs share."""

import torch
from torch.nn import functional as F


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def evaluate(model, dataset, criterion):
    model.eval()
    with torch.no_grad():
        loss = criterion(model(dataset[0]), dataset[1])
    model.train()
    return loss.item()


def fit(
    recorder,
    model,
    optimizer,
    batches,
    criterion=cross_entropy,
    *,
    tags=("loss", "val_loss"),
    validation=None,
    every=10,
    schedule=None,
    clip=None,
    clear=None,
):
    """Take a step on each batch, and return the losses. ``clear`` replaces ``zero_grad``."""
    recorder.watch(model, optimizer)
    losses = []
    for step, (x, y) in enumerate(batches):
        (clear or optimizer.zero_grad)()
        loss = criterion(model(x), y)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        values = {tags[0]: loss.item()}
        if schedule:
            values["lr"] = schedule.get_last_lr()[0]
            schedule.step()
        if validation and (step + 1) % every == 0:
            values[tags[1]] = evaluate(model, validation, criterion)
        recorder.log(values)
        losses.append(loss.item())
    return losses


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def pretrain(model, batches):
    """Train without a recorder, and leave the model as a loaded checkpoint would be."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for x, y in batches:
        descend(optimizer, cross_entropy(model(x), y))
    model.zero_grad()
    return model

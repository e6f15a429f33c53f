"""The usual supervised loop, in its usual shapes."""

import torch
from torch.nn import functional as F


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def fit(
    recorder,
    model,
    optimizer,
    batches,
    steps,
    *,
    criterion=cross_entropy,
    tag="loss",
    zero_grad="first",
    log="after",
    log_every=1,
    clip=None,
    scheduler=None,
    validation=None,
    validation_tag="val_loss",
    validate_every=20,
    before_step=None,
):
    """Train, and return the loss of every step.

    ``zero_grad`` is "first", "last", "in_place" or None. ``log`` is "before" or "after" the
    optimizer's step. ``before_step`` is called with each step's number.
    """
    recorder.watch(model, optimizer)
    losses = []
    for step in range(steps):
        if before_step:
            before_step(step)
        inputs, targets = next(batches)
        if zero_grad in ("first", "in_place"):
            optimizer.zero_grad(set_to_none=zero_grad == "first")
        loss = criterion(model(inputs), targets)
        losses.append(loss.item())
        values = {tag: losses[-1]}
        if scheduler:
            values["lr"] = scheduler.get_last_lr()[0]
        if log == "before" and step % log_every == 0:
            recorder.log(values)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if zero_grad == "last":
            optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        if log == "after" and step % log_every == 0:
            recorder.log(values)
        if validation and (step + 1) % validate_every == 0:
            recorder.log({validation_tag: evaluate(model, validation, criterion)})
    return losses


@torch.no_grad()
def evaluate(model, dataset, criterion=cross_entropy):
    inputs, targets = dataset
    model.eval()
    loss = criterion(model(inputs), targets).item()
    model.train()
    return loss


def pretrain(model, batches, steps):
    """Stands for loading a checkpoint: nothing is recorded."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        inputs, targets = next(batches)
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model

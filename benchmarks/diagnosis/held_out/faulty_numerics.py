"""Mistakes that make numbers non-finite, diverge or jump."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from benchmarks.diagnosis.held_out import data, models
from benchmarks.diagnosis.held_out.loops import adam, fit, sgd
from benchmarks.diagnosis.programs import faulty, first_non_finite


@faulty("non_finite", step=83)
def missing_value_in_table(seed, recorder):
    """One empty cell reaches the model as NaN."""

    def blank(inputs, labels):
        inputs[11, 6] = torch.nan
        return inputs, labels

    model = models.Tabular()
    return fit(recorder, model, adam(model), data.damaged(data.clusters(), 83, blank), steps=120)


@faulty("non_finite", layer="pool", step=57)
def attention_over_empty_review(seed, recorder):
    """Padding is masked with minus infinity, so an empty text gives a softmax of NaN."""

    def empty(tokens, labels):
        tokens[3] = 0
        return tokens, labels

    model, task = models.Sentiment(), data.damaged(data.reviews(), 57, empty)
    return fit(recorder, model, adam(model, 1e-2), task, steps=100, tag="train/loss")


@faulty("non_finite", step=first_non_finite)
def cross_entropy_without_epsilon(seed, recorder):
    """A home-made binary cross-entropy takes log(0) once the model is confident."""

    def criterion(logits, labels):
        p, y = logits.squeeze(1).sigmoid(), (labels < 2).float()
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()

    model = models.mlp(20, 64, 64, 1)
    return fit(recorder, model, adam(model, 1e-2), data.clusters(1.0), criterion, steps=300)


@faulty("exploding")
def summed_loss_with_rate_for_mean(seed, recorder):
    """The loss is summed over the batch, which makes SGD's steps 64 times too long."""
    model, criterion = models.mlp(20, 64, 1), nn.MSELoss(reduction="sum")
    optimizer = sgd(model, 0.02, 0)
    return fit(recorder, model, optimizer, data.surface(), criterion, steps=60, batch=64)


@faulty("exploding")
def likelihood_with_wrong_sign(seed, recorder):
    """The log-likelihood is minimised, so the logits grow without bound."""

    def criterion(logits, labels):
        return logits.log_softmax(1).gather(1, labels[:, None]).mean()

    model = models.ConvNet()
    return fit(recorder, model, adam(model), data.gratings, criterion, steps=150, tag="nll")


@faulty("exploding")
def warm_up_that_never_ends(seed, recorder):
    """The warm-up factor is not capped at 1, so the rate climbs until training diverges."""
    model = models.Forecaster(nn.RNN)
    optimizer = sgd(model, 0.1, 0)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 20)
    return fit(recorder, model, optimizer, data.waves, F.mse_loss, steps=260, schedule=schedule)


@faulty("loss_spike", step=141)
def sentinel_in_targets(seed, recorder):
    """One target is -99, the source's code for a missing reading."""

    def sentinel(inputs, targets):
        targets[5] = -99
        return inputs, targets

    model, task = models.Forecaster(), data.damaged(data.waves, 141, sentinel)
    return fit(recorder, model, adam(model, 1e-2), task, F.mse_loss, clip=1.0, tag="train_loss")


@faulty("loss_spike", step=166)
def shard_with_other_label_order(seed, recorder):
    """One batch comes from a shard that numbers its classes differently."""
    model = models.resnet()
    task = data.damaged(data.gratings, 166, lambda x, y: (x, (y + 1) % 4))
    return fit(recorder, model, sgd(model), task, steps=210, tag="Loss/train")

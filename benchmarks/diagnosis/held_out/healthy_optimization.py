"""Healthy training whose schedule, batches or loss curve look alarming."""

import math

import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

from benchmarks.diagnosis.held_out import data, models
from benchmarks.diagnosis.held_out.loops import adam, fit, sgd
from benchmarks.diagnosis.programs import healthy


@healthy()
def warm_up_then_cosine(seed, recorder):
    """The rate starts at exactly zero and decays back to it."""

    def factor(step):
        return step / 40 if step < 40 else (1 + math.cos(math.pi * (step - 40) / 120)) / 2

    model = models.CharTransformer()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    schedule = lr_scheduler.LambdaLR(optimizer, factor)
    return fit(
        recorder, model, optimizer, data.prose(), steps=160, batch=16, schedule=schedule, clip=1.0
    )


@healthy()
def one_cycle_resnet(seed, recorder):
    """The rate peaks high and ends five orders of magnitude lower."""
    model = models.resnet()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=150)
    return fit(
        recorder,
        model,
        optimizer,
        data.gratings,
        steps=150,
        schedule=schedule,
        validation=data.gratings,
    )


@healthy()
def warm_restarts(seed, recorder):
    """The rate jumps back to its peak every 80 steps."""
    model = models.Tabular(1, activation=F.silu)
    optimizer = adam(model, 1e-2)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 80)
    return fit(recorder, model, optimizer, data.surface(), F.mse_loss, steps=320, schedule=schedule)


@healthy()
def step_decay(seed, recorder):
    """Two tenfold cuts leave very small updates."""
    model = models.ConvNet()
    optimizer = adam(model)
    schedule = lr_scheduler.MultiStepLR(optimizer, [120, 180])
    return fit(
        recorder, model, optimizer, data.gratings, steps=240, schedule=schedule, tag="Loss/train"
    )


@healthy()
def plateau_at_noise_floor(seed, recorder):
    """The loss reaches the noise in the targets early and stays there."""
    model, task = models.mlp(20, 32, 1, activation=nn.Tanh), data.surface(0.5)
    return fit(
        recorder, model, sgd(model, 0.01), task, F.mse_loss, steps=400, batch=64, validation=task
    )


@healthy()
def batches_of_two(seed, recorder):
    """The loss of so small a batch swings by orders of magnitude."""
    model = models.Tabular()
    return fit(recorder, model, adam(model, 2e-3), data.clusters(), steps=400, batch=2)


@healthy()
def separable_classes(seed, recorder):
    """The task is solved, so the loss and the gradients fall towards zero."""
    model, task = models.mlp(20, 64, 64, 5), data.clusters(0.4)
    return fit(recorder, model, adam(model), task, steps=300, validation=task)


@healthy()
def full_batch_descent(seed, recorder):
    """Each gradient is almost the same as the one before it."""
    model, rows = models.mlp(20, 24, 1, activation=nn.Tanh), data.surface()(512)
    return fit(recorder, model, sgd(model, 0.02, 0), lambda _: rows, F.mse_loss, steps=300)


@healthy()
def rare_positives(seed, recorder):
    """Positives are 3% of the rows and weighted up, so the loss depends on the batch."""
    model = models.Tabular(1)
    task = data.mapped(data.surface(), lambda x, y: (x, (x[:, :1] + x[:, 1:2] > 2.66).float()))
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(10.0))
    return fit(recorder, model, adam(model, 2e-3), task, criterion, steps=300, batch=64)


@healthy()
def clipped_rmsprop_lstm(seed, recorder):
    """RMSprop's first steps are large, and many gradients are clipped."""
    model = models.Forecaster(nn.LSTM, num_layers=2)
    optimizer = optim.RMSprop(model.parameters(), lr=3e-3)
    return fit(recorder, model, optimizer, data.waves, F.mse_loss, clip=0.25, tag="train/mse")


@healthy()
def dropout_and_label_smoothing(seed, recorder):
    """The training loss levels off high, above the validation loss."""
    model, task = models.Tabular(width=128, dropout=0.5), data.clusters()
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    return fit(
        recorder,
        model,
        adam(model, 1e-3),
        data.only(task, 4000),
        criterion,
        steps=300,
        validation=task,
    )


@healthy()
def targets_in_natural_units(seed, recorder):
    """Targets of about 50 make the first losses and gradients large."""
    model, task = (
        models.mlp(20, 64, 64, 1),
        data.mapped(data.surface(), lambda x, y: (x, 50 + 15 * y)),
    )
    return fit(recorder, model, adam(model, 5e-3), task, F.mse_loss, steps=300)

"""Mistakes in the data, or in how it meets the loss."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.diagnosis.held_out import data, models
from benchmarks.diagnosis.held_out.loops import adam, fit
from benchmarks.diagnosis.programs import faulty


@faulty("input_not_normalized", layer="conv1")
def pixels_up_to_255(seed, recorder):
    """Images are cast to float and never scaled."""
    model = models.ConvNet()
    task = data.mapped(data.gratings, lambda x, y: ((128 + 50 * x).clamp(0, 255).round(), y))
    return fit(recorder, model, adam(model, 1e-3), task, steps=150)


@faulty("input_not_normalized", layer=["0", "1"])
def income_and_age_in_raw_units(seed, recorder):
    """Two columns of a table are left out of the scaler."""

    def raw(inputs, labels):
        inputs[:, 0] = 52_000 + 15_000 * inputs[:, 0]
        inputs[:, 1] = 41 + 12 * inputs[:, 1]
        return inputs, labels

    model = models.mlp(20, 64, 32, 5)
    return fit(recorder, model, adam(model, 1e-3), data.mapped(data.clusters(), raw))


@faulty("input_not_normalized", layer="rnn")
def temperatures_in_kelvin(seed, recorder):
    """The targets are standardised, but an LSTM reads its inputs in kelvin."""
    model, task = models.Forecaster(nn.LSTM), data.mapped(data.waves, lambda x, y: (288 + 8 * x, y))
    return fit(recorder, model, adam(model), task, F.mse_loss, tag="train_loss")


@faulty("loss_not_decreasing")
def labels_shuffled_apart_from_images(seed, recorder):
    """Images and labels are shuffled by different permutations."""
    model = models.resnet()
    task = data.mapped(data.gratings, lambda x, y: (x, y[torch.randperm(len(y))]))
    return fit(recorder, model, adam(model, 1e-3), task, steps=250, batch=16, tag="train/loss")


@faulty("loss_not_decreasing")
def targets_broadcast_against_predictions(seed, recorder):
    """A column of predictions minus a row of targets compares every pair."""

    def criterion(predictions, targets):
        return (predictions - targets.squeeze()).square().mean()

    model = models.Tabular(1)
    return fit(recorder, model, adam(model, 1e-3), data.surface(), criterion, steps=300, batch=64)


@faulty("overfit")
def wide_network_on_a_hundred_rows(seed, recorder):
    """An unregularised network memorises a small, noisy table."""
    model, task = models.mlp(20, 128, 128, 5), data.clusters(3.0)
    return fit(recorder, model, adam(model, 1e-3), data.only(task, 100), steps=400, validation=task)


@faulty("overfit")
def language_model_on_one_paragraph(seed, recorder):
    """A transformer makes many passes over 500 characters."""
    model = models.CharTransformer(depth=1)
    return fit(
        recorder,
        model,
        adam(model, 5e-3),
        data.prose(0, 500),
        steps=300,
        batch=16,
        tag="train/loss",
        validation=data.prose(500),
        validation_tag="eval/loss",
    )

"""Mistakes in the data, its amount, or how long it is trained on."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.diagnosis.development import data, models
from benchmarks.diagnosis.development.loops import fit
from benchmarks.diagnosis.programs import faulty


@faulty("input_not_normalized", layer={"features", "features.0"})
def pixels_left_as_bytes(seed, recorder):
    """Images were cast to float and never divided by 255."""
    model = models.ConvNet()
    task = data.mapped(data.pixels(seed), inputs=lambda x: (255 * x).round())
    return fit(recorder, model, Adam(model.parameters(), 1e-3), data.stream(task), 200)


@faulty("input_not_normalized", layer="0")
def columns_in_raw_units(seed, recorder):
    """An age, a year and an income sit unscaled among standardised columns."""
    mean, deviation = torch.zeros(20), torch.ones(20)
    mean[:3], deviation[:3] = torch.tensor([[40, 2005, 52_000], [12, 10, 18_000]])
    task = data.mapped(data.table(seed), inputs=lambda x: mean + deviation * x)
    model = models.mlp(20, 64, 64, 5)
    optimizer = AdamW(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, data.stream(task), 250, tag="train_loss", log="before")


@faulty("input_not_normalized", layer="rnn")
def sensors_in_kelvin(seed, recorder):
    """Temperatures near 290 go straight into an LSTM."""
    model = models.Recurrent()
    task = data.mapped(data.waves(seed), inputs=lambda x: 290 + 5 * x)
    optimizer = RMSprop(model.parameters(), 2e-3)
    return fit(recorder, model, optimizer, data.stream(task), 220, clip=5.0, tag="train/loss")


@faulty("loss_not_decreasing")
def labels_shuffled_separately(seed, recorder):
    """Rows and labels are shuffled with different permutations."""
    model = models.mlp(20, 64, 64, 5)
    task = data.mapped(data.table(seed), targets=lambda y: y[torch.randperm(len(y))])
    return fit(recorder, model, Adam(model.parameters(), 1e-3), data.stream(task, 128), 400)


@faulty("loss_not_decreasing")
def loss_broadcasts(seed, recorder):
    """Predictions of shape (n, 1) meet targets of shape (n,), so each is compared with all."""
    model = models.mlp(20, 64, 1, activation=nn.GELU)
    task = data.mapped(data.regression(seed), targets=torch.flatten)
    optimizer = SGD(model.parameters(), 0.01, momentum=0.9)
    options = {"criterion": lambda output, y: (output - y).square().mean(), "tag": "train/loss"}
    return fit(recorder, model, optimizer, data.stream(task, 64), 400, log_every=10, **options)


@faulty("loss_not_decreasing")
def batch_first_forgotten(seed, recorder):
    """The GRU runs along the batch, so the head sees one reading of each sequence."""
    task, model = data.waves(seed), models.Recurrent(nn.GRU, batch_first=False)
    optimizer = Adam(model.parameters(), 3e-3)
    return fit(recorder, model, optimizer, data.stream(task), 300, validation=task(256))


@faulty("overfit")
def wide_mlp_on_few_rows(seed, recorder):
    """A wide network memorises 200 noisy rows."""
    task, model = data.table(seed, noise=1.5), models.mlp(20, 128, 128, 5)
    optimizer = Adam(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, data.epochs(task(200)), 400, validation=task(512))


@faulty("overfit")
def language_model_on_one_page(seed, recorder):
    """A language model passes over 500 characters over two hundred times."""
    model = models.RecurrentLM()
    batches = data.stream(data.text(seed, part=slice(500)), 16)
    validation = data.text(seed, part=slice(500, 4000))(64)
    options = {"validation": validation, "tag": "train/loss", "validation_tag": "eval/loss"}
    return fit(recorder, model, AdamW(model.parameters(), 5e-3), batches, 300, **options)


@faulty("overfit")
def convnet_on_few_images(seed, recorder):
    """A convolutional network memorises 160 grainy images, without augmentation."""
    task, model = data.images(seed, noise=0.9), models.ConvNet()
    optimizer = SGD(model.parameters(), 0.02, momentum=0.9)
    options = {"validation": task(256), "tag": "Loss/train", "validation_tag": "Loss/validation"}
    return fit(
        recorder, model, optimizer, data.epochs(task(160)), 360, validate_every=10, **options
    )


@faulty("overtraining")
def linear_classifier_runs_on(seed, recorder):
    """Logistic regression is done within a tenth of the run."""
    task, model = data.table(seed, noise=2.0, clusters=1), models.mlp(20, 5)
    optimizer = SGD(model.parameters(), 0.3)
    batches = data.stream(task, 128)
    return fit(recorder, model, optimizer, batches, 1200, validation=task(1024), tag="train_loss")


@faulty("overtraining")
def regression_at_noise_floor(seed, recorder):
    """Both losses reach the noise in the targets early, and training goes on regardless."""
    task, model = data.regression(seed, noise=1.0), models.mlp(20, 4, 1, activation=nn.Tanh)
    optimizer = Adam(model.parameters(), 2e-2)
    options = {"validation": task(1024), "validation_tag": "val/loss", "tag": "train/loss"}
    batches = data.stream(task, 128)
    return fit(
        recorder, model, optimizer, batches, 1500, criterion=F.mse_loss, log_every=10, **options
    )

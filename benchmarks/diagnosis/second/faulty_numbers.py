"""Mistakes in the data, the loss or the rate."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from benchmarks.diagnosis.programs import faulty, first_non_finite
from benchmarks.diagnosis.second.data import (
    characters,
    clusters,
    epochs,
    mapped,
    mislabelled,
    stream,
    surface,
    textures,
    tones,
)
from benchmarks.diagnosis.second.loops import descend, fit
from benchmarks.diagnosis.second.models import (
    ConvNet,
    Perceptron,
    Recurrent,
    ResNet,
    Transformer,
    mlp,
)


@faulty("non_finite", step=83)
def missing_value_in_table(seed, recorder):
    """One row has a missing value that was never imputed."""
    model, batches = Perceptron(10, 1), stream(surface(), 140)
    batches[83][0][7, 2] = torch.nan
    return fit(recorder, model, Adam(model.parameters()), batches, F.mse_loss)


@faulty("non_finite", step=57)
def batch_of_only_padding(seed, recorder):
    """Truncation masks every target of one batch, so the mean loss is zero over zero."""
    model, batches = Transformer(), stream(characters(), 90, 8)
    batches[57] = batches[57][0], torch.full_like(batches[57][1], -100)
    return fit(recorder, model, AdamW(model.parameters(), 3e-3), batches, tags=["train/loss"])


@faulty("non_finite", step=first_non_finite)
def cross_entropy_without_epsilon(seed, recorder):
    """Binary cross-entropy takes the log of a sigmoid, which fails once the model is sure."""

    def criterion(logits, y):
        p = logits.squeeze(1).sigmoid()
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()

    model = mlp(20, 64, 64, 1)
    batches = stream(clusters(classes=2, spread=1.0), 200)
    return fit(recorder, model, Adam(model.parameters(), 1e-2), batches, criterion)


@faulty("exploding")
def regression_past_stable_rate(seed, recorder):
    """Gradient descent on least squares runs just past its stable rate, and diverges finitely."""
    model, dataset = nn.Sequential(nn.Linear(10, 1)), surface()(512)
    return fit(recorder, model, SGD(model.parameters(), 0.92), [dataset] * 70, F.mse_loss)


@faulty("exploding")
def likelihood_with_wrong_sign(seed, recorder):
    """The log-likelihood is negated twice, so the optimizer drives the logits up without bound."""
    model = Perceptron()
    optimizer = Adam(model.parameters(), 1e-2)
    recorder.watch(model, optimizer)
    losses = []
    for x, y in stream(clusters(), 200):
        nll = F.nll_loss(model(x).log_softmax(1), y)
        losses.append(-descend(optimizer, -nll))
        recorder.log({"train_loss": nll})
    return losses


@faulty("update_ratio")
def rate_with_extra_zeros(seed, recorder):
    """Adam's rate is typed as 1e-7, so the weights barely move."""
    model = ConvNet()
    return fit(recorder, model, Adam(model.parameters(), 1e-7), stream(textures(), 200, 16))


@faulty("update_ratio")
def sgd_rate_given_to_adamw(seed, recorder):
    """A transformer is trained with AdamW at a rate meant for SGD."""
    model = Transformer()
    batches = stream(characters(), 120, 8)
    return fit(recorder, model, AdamW(model.parameters(), 0.5), batches, clip=1.0)


@faulty("update_ratio")
def epoch_schedule_stepped_per_batch(seed, recorder):
    """A decay meant for every third epoch is applied every third batch, and the rate collapses."""
    model = Recurrent(nn.GRU)
    optimizer = Adam(model.parameters(), 3e-3)
    schedule = lr_scheduler.StepLR(optimizer, 3, gamma=0.1)
    return fit(recorder, model, optimizer, stream(tones(), 150), schedule=schedule)


@faulty("input_not_normalized", layer="conv1")
def pixels_left_as_bytes(seed, recorder):
    """Images go in on the scale of 0 to 255."""
    task = mapped(textures(), lambda x, y: ((128 + 50 * x).clamp(0, 255).round(), y))
    model = ConvNet()
    return fit(recorder, model, Adam(model.parameters()), stream(task, 150, 16))


@faulty("input_not_normalized", layer="0")
def income_column_in_dollars(seed, recorder):
    """Age and income are appended to standardised features in their own units."""

    def join(x, y):
        x[:, 0], x[:, 1] = 40 + 12 * x[:, 0], 55_000 + 15_000 * x[:, 1]
        return x, y

    model = mlp(20, 64, 32, 5)
    batches = stream(mapped(clusters(), join), 250)
    return fit(recorder, model, Adam(model.parameters()), batches, tags=["Loss/train"])


@faulty("input_not_normalized", layer="rnn")
def temperatures_in_kelvin(seed, recorder):
    """A sensor series goes into an LSTM around 290, uncentred."""
    model, task = Recurrent(), mapped(tones(), lambda x, y: (290 + 5 * x, y))
    return fit(recorder, model, Adam(model.parameters(), 3e-3), stream(task, 150))


@faulty("loss_not_decreasing")
def labels_shuffled_apart(seed, recorder):
    """Images and labels are shuffled with different permutations."""
    model, task = ResNet(), mapped(textures(), lambda x, y: (x, y[torch.randperm(len(y))]))
    return fit(recorder, model, Adam(model.parameters()), stream(task, 220, 16))


@faulty("loss_not_decreasing")
def targets_broadcast_in_loss(seed, recorder):
    """A column of predictions minus a row of targets compares every pair, so the mean is learnt."""

    def criterion(predictions, y):
        return (predictions - y.squeeze(1)).square().mean()

    model = Perceptron(10, 1)
    return fit(recorder, model, Adam(model.parameters()), stream(surface(), 400, 64), criterion)


@faulty("loss_spike", step=170)
def sentinel_in_targets(seed, recorder):
    """One target holds the code -999 for unknown."""
    model, batches = mlp(10, 48, 48, 1), stream(surface(), 300)
    batches[170][1][3] = -999
    return fit(recorder, model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, clip=1.0)


@faulty("loss_spike", step=140)
def shard_with_shifted_labels(seed, recorder):
    """One batch comes from a shard whose class numbers are off by one."""
    model, batches = ConvNet(), stream(textures(), 200)
    batches[140] = batches[140][0], (batches[140][1] + 1) % 4
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9)
    return fit(recorder, model, optimizer, batches, tags=["train/loss"])


@faulty("overfit")
def wide_network_on_few_rows(seed, recorder):
    """A wide network memorises 128 noisy rows."""
    model, task = mlp(20, 128, 128, 5), mislabelled(clusters(spread=2.5), 5, 0.2)
    batches = epochs(task(128), 80)
    return fit(recorder, model, Adam(model.parameters(), 2e-3), batches, validation=task(400))


@faulty("overfit")
def language_model_on_one_page(seed, recorder):
    """A transformer goes over the same 32 lines for forty epochs."""
    model, task = Transformer(), characters()
    optimizer = AdamW(model.parameters(), 5e-3)
    batches, tags = epochs(task(32), 40, 8), ("train/loss", "eval/loss")
    return fit(recorder, model, optimizer, batches, validation=task(64), tags=tags)

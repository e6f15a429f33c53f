"""NaNs, divergence and spikes."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

from benchmarks.diagnosis.development import data, models
from benchmarks.diagnosis.development.loops import fit
from benchmarks.diagnosis.programs import faulty, first_non_finite


@faulty("non_finite", step=137)
def missing_value_in_table(seed, recorder):
    """One cell of the table was never imputed."""

    def spoil(rows, labels):
        rows[5, 3] = math.nan
        return rows, labels

    model = models.mlp(20, 64, 64, 5)
    batches = data.with_bad_batch(data.stream(data.table(seed)), 137, spoil)
    return fit(recorder, model, Adam(model.parameters(), 1e-3), batches, 180)


@faulty("non_finite", layer="block.attention", step=83)
def empty_document(seed, recorder):
    """A document that is all padding leaves attention nothing to attend to."""

    def spoil(words, labels):
        words[2] = 0
        return words, labels

    model = models.TextClassifier()
    task = data.mapped(data.documents(seed), inputs=lambda words: F.pad(words + 1, (0, 2)))
    batches = data.with_bad_batch(data.stream(task), 83, spoil)
    optimizer = AdamW(model.parameters(), 2e-3)
    return fit(recorder, model, optimizer, batches, 120, tag="train/loss", log_every=10, clip=1.0)


@faulty("non_finite", step=first_non_finite)
def log_of_confident_sigmoid(seed, recorder):
    """Binary cross-entropy written out with no epsilon takes log(0) once the model is sure."""

    def criterion(logits, labels):
        p = logits.squeeze(1).sigmoid()
        return -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()

    model = models.mlp(20, 64, 64, 1)
    batches = data.stream(data.table(seed, classes=2, noise=0.6), 64)
    optimizer = Adam(model.parameters(), 5e-3)
    return fit(recorder, model, optimizer, batches, 400, criterion=criterion, log="before")


class Distance(nn.Module):
    def forward(self, left, right):
        return (left - right).square().sum(1).sqrt()


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = models.mlp(20, 64, 16)
        self.distance = Distance()

    def forward(self, pairs):
        return self.distance(self.encoder(pairs[0]), self.encoder(pairs[1]))


@faulty("non_finite", layer="distance", step=112)
def square_root_of_zero_distance(seed, recorder):
    """A distance with no epsilon has a NaN gradient when a row is paired with itself."""

    def pairs(n):
        rows, labels = task(2 * n)
        return rows.view(2, n, -1), labels[:n] == labels[n:]

    def spoil(rows, same):
        rows[1, 0], same[0] = rows[0, 0], True
        return rows, same

    def contrastive(distance, same):
        return torch.where(same, distance, F.relu(2 - distance)).square().mean()

    task, model = data.table(seed, noise=0.6, clusters=2), Siamese()
    batches = data.with_bad_batch(data.stream(pairs, 64), 112, spoil)
    optimizer = Adam(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, batches, 150, criterion=contrastive, zero_grad="last")


@faulty("exploding")
def summed_loss_diverges(seed, recorder):
    """The loss is summed over the batch at a rate meant for its mean, and overflows to NaN."""
    model = models.residual_mlp(4)
    optimizer = SGD(model.parameters(), 0.01, momentum=0.9)
    batches = data.stream(data.regression(seed, outputs=4), 64)
    return fit(recorder, model, optimizer, batches, 100, criterion=nn.MSELoss(reduction="sum"))


@faulty("exploding")
def warm_up_never_ends(seed, recorder):
    """The warm-up factor has no min(1, ...), so SGD learns, turns unstable and ends in NaN."""
    model = models.residual_mlp(1)
    optimizer = SGD(model.parameters(), 0.02)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 10)
    batches = data.stream(data.regression(seed), 64)
    options = {"criterion": F.mse_loss, "scheduler": scheduler, "tag": "train_loss"}
    return fit(recorder, model, optimizer, batches, 300, **options)


@faulty("exploding")
def decay_factor_above_one(seed, recorder):
    """The schedule's gamma is 1.05 for 0.95, so the loss grows without ever overflowing."""
    model = models.GPT()
    optimizer = Adam(model.parameters(), 1e-3)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 1.05)
    batches = data.stream(data.text(seed), 8)
    return fit(recorder, model, optimizer, batches, 190, scheduler=scheduler, tag="train/loss")


@faulty("exploding")
def gradient_ascent(seed, recorder):
    """An optimizer set to maximise a reward is reused for a loss, which grows and stays finite."""
    model = models.ConvNet()
    optimizer = Adam(model.parameters(), 1e-3, maximize=True)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 150, zero_grad="last")


@faulty("loss_spike", step=171)
def targets_in_wrong_unit(seed, recorder):
    """One batch has its targets in other units, 30 times as large."""
    model = models.mlp(20, 64, 64, 1, activation=nn.GELU)
    batches = data.stream(data.regression(seed), 64)
    batches = data.with_bad_batch(batches, 171, lambda rows, targets: (rows, 30 * targets))
    optimizer = Adam(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, batches, 300, criterion=F.mse_loss, clip=1.0)


@faulty("loss_spike", step=143)
def binary_junk_in_corpus(seed, recorder):
    """One batch of the corpus is random bytes."""

    def spoil(tokens, _):
        junk = torch.randint(data.VOCABULARY, (len(tokens), tokens.size(1) + 1))
        return junk[:, :-1], junk[:, 1:]

    model = models.GPT()
    batches = data.with_bad_batch(data.stream(data.text(seed), 12), 143, spoil)
    optimizer = AdamW(model.parameters(), 3e-3)
    return fit(recorder, model, optimizer, batches, 200, tag="train/loss", log="before")


@faulty("loss_spike", step=208)
def shard_with_other_label_order(seed, recorder):
    """One batch numbers its classes differently."""
    model = models.ConvNet()
    batches = data.stream(data.images(seed), 48)
    batches = data.with_bad_batch(batches, 208, lambda images, labels: (images, (labels + 1) % 10))
    optimizer = RMSprop(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, batches, 280, tag="Loss/train", zero_grad="in_place")

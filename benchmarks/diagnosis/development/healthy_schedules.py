"""Healthy programs whose optimizer, schedule or loop might look like a mistake."""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import LBFGS, SGD, Adam, AdamW, RMSprop, lr_scheduler

from benchmarks.diagnosis.development import data, models
from benchmarks.diagnosis.development.loops import cross_entropy, evaluate, fit
from benchmarks.diagnosis.programs import healthy


@healthy()
def warm_up_from_zero(seed, recorder):
    """The rate starts at exactly zero, climbs for 60 steps and decays to zero again."""
    model = models.GPT()
    optimizer = AdamW(model.parameters(), 5e-3, betas=(0.9, 0.95))
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 60, (220 - step) / 160))
    batches = data.stream(data.text(seed), 8)
    return fit(recorder, model, optimizer, batches, 220, scheduler=scheduler, tag="train/loss")


@healthy()
def cyclic_rate(seed, recorder):
    """The rate swings a hundredfold every 80 steps."""
    model = models.ConvNet()
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = lr_scheduler.CyclicLR(optimizer, 5e-4, 0.05, step_size_up=40)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 320, scheduler=scheduler)


@healthy()
def warm_restarts(seed, recorder):
    """The loss rises a little each time the cosine schedule restarts."""
    task, model = data.regression(seed), models.residual_mlp(1)
    optimizer = AdamW(model.parameters(), 5e-3)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 101)
    options = {"criterion": F.mse_loss, "scheduler": scheduler, "validation": task(512)}
    return fit(recorder, model, optimizer, data.stream(task, 64), 400, **options)


@healthy()
def one_cycle(seed, recorder):
    """SGD peaks at a rate of 0.3 and ends at almost none."""
    model = models.ResNet()
    optimizer = SGD(model.parameters(), 0.3, momentum=0.9, nesterov=True, weight_decay=5e-4)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=202)
    batches = data.stream(data.images(seed))
    return fit(recorder, model, optimizer, batches, 202, scheduler=scheduler, tag="Loss/train")


@healthy()
def converged_plateau(seed, recorder):
    """Two cuts of the rate leave both losses flat for the last third of the run."""
    task, model = data.table(seed), models.mlp(20, 64, 64, 5)
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [260, 340])
    options = {"scheduler": scheduler, "validation": task(1024), "tag": "train_loss"}
    return fit(recorder, model, optimizer, data.stream(task, 64), 400, **options)


@healthy()
def batches_of_two(seed, recorder):
    """Each loss is so noisy that the trend is hard to see."""
    model = models.mlp(20, 64, 5)
    batches = data.stream(data.table(seed, clusters=2), 2)
    return fit(recorder, model, Adam(model.parameters(), 2e-3), batches, 600, log="before")


@healthy()
def online_regression(seed, recorder):
    """One example a step gives squared errors with a long tail."""
    model = models.mlp(20, 32, 1, activation=nn.Tanh)
    batches = data.stream(data.regression(seed, noise=0.3), 1)
    return fit(recorder, model, SGD(model.parameters(), 0.01), batches, 600, criterion=F.mse_loss)


@healthy()
def micro_batches(seed, recorder):
    """Gradients accumulate on purpose over four backward passes, each of which is logged."""
    task, model = data.table(seed), models.residual_mlp(5, depth=2)
    optimizer = AdamW(model.parameters(), 1e-3)
    recorder.watch(model, optimizer)
    for index in range(600):
        rows, labels = task(8)
        loss = cross_entropy(model(rows), labels)
        (loss / 4).backward()
        recorder.log({"train/loss": loss})
        if index % 4 == 3:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@healthy()
def full_batch_descent(seed, recorder):
    """Every step sees the same rows, so consecutive gradients are nearly equal."""
    model = models.mlp(20, 32, 5, activation=nn.Tanh)
    dataset = data.table(seed)(512)
    optimizer = SGD(model.parameters(), 0.2)
    return fit(recorder, model, optimizer, data.epochs(dataset, 512), 300, zero_grad="in_place")


@healthy()
def lbfgs_closure(seed, recorder):
    """Each step evaluates a closure several times and may move the weights a long way."""

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(rows), targets)
        loss.backward()
        return loss

    rows, targets = data.regression(seed)(1024)
    model = models.mlp(20, 24, 1, activation=nn.Tanh)
    optimizer = LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    recorder.watch(model, optimizer)
    for _ in range(60):
        recorder.log({"loss": optimizer.step(closure)})


@healthy()
def adam_closure(seed, recorder):
    """The forward pass, the log and zero_grad all happen inside the optimizer's step."""

    def closure(tokens, following):
        loss = cross_entropy(model(tokens), following)
        recorder.log({"train_loss": loss})
        optimizer.zero_grad()
        loss.backward()
        return loss

    task, model = data.text(seed), models.RecurrentLM(nn.RNN)
    optimizer = Adam(model.parameters(), 3e-3)
    recorder.watch(model, optimizer)
    for _ in range(300):
        optimizer.step(partial(closure, *task(16)))


@healthy()
def tight_clipping(seed, recorder):
    """Clipping holds the gradient norm constant, and the buffers are zeroed in place."""
    model = models.RecurrentLM()
    optimizer = SGD(model.parameters(), 4.0)
    batches = data.stream(data.text(seed), 16)
    return fit(recorder, model, optimizer, batches, 250, clip=0.1, zero_grad="in_place")


@healthy()
def strong_weight_decay(seed, recorder):
    """Weight norms fall while the model learns."""
    task, model = data.table(seed), models.mlp(20, 128, 128, 5, norm=nn.LayerNorm)
    optimizer = AdamW(model.parameters(), 1e-3, weight_decay=2.0)
    options = {"validation": task(512), "validation_tag": "eval/loss", "tag": "train/loss"}
    return fit(recorder, model, optimizer, data.stream(task), 300, log_every=10, **options)


@healthy()
def bfloat16_autocast(seed, recorder):
    """Outputs and losses have few significant bits."""
    task, model = data.table(seed), models.residual_mlp(5, depth=2)
    optimizer = AdamW(model.parameters(), 1e-3)
    recorder.watch(model, optimizer)
    for _ in range(200):
        rows, labels = task(32)
        with torch.autocast("cpu", torch.bfloat16):
            loss = cross_entropy(model(rows), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        recorder.log({"loss": loss})


@healthy()
def bfloat16_weights(seed, recorder):
    """The weights themselves are bf16, so small updates round away."""
    model = models.mlp(20, 64, 64, 5, activation=nn.SiLU).bfloat16()
    batches = data.stream(data.mapped(data.table(seed), inputs=torch.Tensor.bfloat16))
    return fit(recorder, model, AdamW(model.parameters(), 3e-3), batches, 250, zero_grad="last")


@healthy()
def loss_scaler_overflows(seed, recorder):
    """A GradScaler keeps probing for the largest scale, and skips the steps that overflow."""
    task, model = data.table(seed), models.mlp(20, 64, 64, 5)
    optimizer = Adam(model.parameters(), 2e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=40)
    recorder.watch(model, optimizer, scaler=scaler)
    for _ in range(250):
        rows, labels = task(32)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(model(rows), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        recorder.log({"loss": loss, "grad_norm": norm, "loss_scale": scaler.get_scale()})


@healthy()
def epoch_means_and_early_stopping(seed, recorder):
    """Only epoch means are logged, and training stops once validation has worsened twice."""
    task, model = data.table(seed), models.mlp(20, 96, 96, 5)
    batches, validation = data.epochs(task(640)), task(512)
    optimizer = RMSprop(model.parameters(), 1e-3)
    recorder.watch(model, optimizer)
    best, best_epoch = math.inf, 0
    for epoch in range(30):
        total = 0.0
        for _ in range(20):
            rows, labels = next(batches)
            optimizer.zero_grad()
            loss = cross_entropy(model(rows), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
        held_out = evaluate(model, validation)
        recorder.log({"train_loss": total / 20, "valid_loss": held_out}, step=epoch)
        best, best_epoch = min((best, best_epoch), (held_out, epoch))
        if epoch - best_epoch == 2:
            break


@healthy()
def two_optimizers(seed, recorder):
    """Each optimizer holds only part of the model."""
    task, model = data.images(seed), models.ConvNet()
    body = SGD(model.features.parameters(), 0.02, momentum=0.9)
    head = Adam(model.classifier.parameters(), 2e-3)
    recorder.watch(model, body)
    recorder.watch(model, head)
    for _ in range(200):
        images, labels = task(32)
        model.zero_grad()
        logits = model(images)
        loss = cross_entropy(logits, labels)
        loss.backward()
        body.step()
        head.step()
        recorder.log({"loss": loss, "accuracy": (logits.argmax(1) == labels).float().mean()})

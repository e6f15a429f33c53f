"""The order within a step, the schedule over steps, and what a restart restores."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers

import stepscope
from tests.helpers import problems
from tests.rules.structure.jobs import Job, causes, job

pytestmark = pytest.mark.slow


def in_order(words):
    """A step that does these things. ``half`` is the backward pass of a micro-batch."""

    def step(self, x, y):
        scaler = vars(self).setdefault("scaler", torch.amp.GradScaler("cpu"))
        once = vars(self).setdefault("generator", self.model.parameters())
        halves, parameters = zip(x.chunk(2), y.chunk(2), strict=True), [*self.model.parameters()]
        actions = {
            "clear": self.optimizer.zero_grad,
            "backward": lambda: self.loss(x, y).backward(),
            "attack": lambda: self.loss(x.clone().requires_grad_(), y).backward(),
            "half": lambda: self.loss(*next(halves)).backward(),
            "scaled": lambda: scaler.scale(self.loss(x, y)).backward(),
            "unscale": lambda: scaler.unscale_(self.optimizer),
            "clip": lambda: nn.utils.clip_grad_norm_(parameters, max_norm=1.0),
            "clip_scaled": lambda: nn.utils.clip_grad_norm_(parameters, scaler.get_scale()),
            "clip_value": lambda: nn.utils.clip_grad_value_(parameters, 1.0),
            "clip_generator": lambda: nn.utils.clip_grad_norm_(once, 1.0),
            "norm": lambda: nn.utils.clip_grad_norm_(parameters, float("inf")),
            "step": self.optimizer.step,
            "scaler": lambda: (scaler.step(self.optimizer), scaler.update()),
        }
        for word in words.split():
            actions[word]()
        return 1.0

    return step


@pytest.mark.filterwarnings("ignore:`parameters` is an empty generator")
@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (None, "clear backward clip step"),
        (None, "backward step norm clear"),
        (None, "clear half half clip_value step"),
        (None, "attack clear backward step clear"),
        (None, "clear scaled unscale clip scaler"),
        (None, "clear scaled clip_scaled scaler"),
        ("clipped_before_unscale", "clear scaled clip scaler"),
        ("clipped_outside", "clear backward step clip"),
        ("clipped_outside", "clear clip backward step"),
        ("clipped_each_pass", "clear half clip half clip step"),
        ("clipped_nothing", "clear backward clip_generator step"),
        ("cleared_before_step", "backward clear step"),
        ("cleared_before_step", "clear step backward"),
        ("accumulation_erased", "clear half clear half step"),
        ("not_unscaled", "clear scaled step"),
        ("stepped_twice", "clear scaled scaler step"),
    ],
)
def test_the_order_of_a_step(tmp_path, cause, words):
    assert causes(job(step=in_order(words), epochs=1).run(tmp_path)) == [cause] * bool(cause)


def accumulating(divisor, ignored=0, reduction="mean"):
    def step(self, x, y):
        y = y.masked_fill(torch.arange(len(y)) < ignored, -100)
        self.optimizer.zero_grad()
        for inputs, labels in zip(x.chunk(2), y.chunk(2), strict=True):
            (F.cross_entropy(self.model(inputs), labels, reduction=reduction) / divisor).backward()
        self.optimizer.step()
        return 1.0

    return step


@pytest.mark.parametrize(
    ("cause", "kind", "step"),
    [
        (None, torch.optim.SGD, accumulating(2)),
        (None, torch.optim.Adam, accumulating(1)),
        (None, torch.optim.Adam, accumulating(10, 6, "sum")),
        ("accumulation_summed", torch.optim.SGD, accumulating(1)),
        ("accumulation_uneven", torch.optim.Adam, accumulating(2, 6)),
    ],
)
def test_the_weights_of_micro_batches(tmp_path, cause, kind, step):
    changed = job(step=step, optimizer_of=lambda _, model: kind(model.parameters()), epochs=1)
    assert causes(changed.run(tmp_path)) == [cause] * bool(cause)


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_step_after_the_loop_must_take_in_every_batch(tmp_path, is_summed):
    def loss(self, *_):
        losses = [Job.loss(self, *batch) for batch in Job.training(self)]
        return sum(losses) if is_summed else losses[-1]

    changed = job(loss=loss, training=lambda _: [(0, 0)] * 3, evaluate=lambda *_: {}, epochs=1)
    assert causes(changed.run(tmp_path)) == ["last_batch_only"] * (not is_summed)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_new_optimizer_is_for_new_weights(tmp_path, is_loaded):
    changed = Job()
    with stepscope.start(tmp_path, on_finding=[], profile=False) as recorder:
        for batch in changed.training():
            if is_loaded:
                changed.model.load_state_dict(Job().model.state_dict())
            changed.optimizer = changed.optimizer_of(changed.model)
            recorder.watch(changed.model, changed.optimizer)
            changed.step(*batch)
    assert ("optimizer_rebuilt" in causes(tmp_path)) != is_loaded


@pytest.mark.parametrize("is_read", [False, True])
def test_a_rate_must_be_set_where_it_is_read(tmp_path, is_read):
    changed = Job(epochs=1)
    changed.optimizer.lr = 1e-3
    changed.optimizer.param_groups[0]["lr"] = 1e-3 if is_read else 3e-3
    assert causes(changed.run(tmp_path)) == ["rate_ignored"] * (not is_read)


def scheduled(make, each, epochs, give=lambda scores: ()):
    """``each`` is ``"step"``, ``"epoch"`` or ``None``."""
    return {
        "scheduler_of": lambda _, optimizer: make(optimizer),
        "after_step": lambda self: each == "step" and self.scheduler.step(),
        "after_epoch": lambda self, scores: each == "epoch" and self.scheduler.step(*give(scores)),
        "epochs": epochs,
    }


def on_loss(scores):
    return [scores["val/loss"]]


def step_lr(optimizer):
    return schedulers.StepLR(optimizer, 3)


def cosine(length):
    return lambda optimizer: schedulers.CosineAnnealingLR(optimizer, length)


def one_cycle(optimizer):
    return schedulers.OneCycleLR(optimizer, 0.01, total_steps=32)


def plateau(mode):
    return lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, mode, patience=1)


def linear(length):
    return lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 - step / length)


def of_another(optimizer):
    return schedulers.ExponentialLR(torch.optim.SGD(optimizer.param_groups[0]["params"]), 0.9)


SCHEDULES = {
    "epochs, by batch": ("rate_collapsed", scheduled(step_lr, "step", 8)),
    "epochs, by epoch": (None, scheduled(step_lr, "epoch", 8)),
    "a short cosine": ("cosine_overrun", scheduled(cosine(4), "step", 2)),
    "a whole cosine": (None, scheduled(cosine(16), "step", 2)),
    "warm restarts": (
        None,
        scheduled(lambda it: schedulers.CosineAnnealingWarmRestarts(it, 4), "step", 2),
    ),
    "batches, by epoch": ("stepped_rarely", scheduled(one_cycle, "epoch", 4)),
    "batches, by batch": (None, scheduled(one_cycle, "step", 4)),
    "a warm-up of epochs": (None, scheduled(schedulers.LinearLR, "epoch", 4)),
    "never": ("never_stepped", scheduled(step_lr, None, 2)),
    "another optimizer": ("other_optimizer", scheduled(of_another, "step", 1)),
    "given the loss": ("metric_as_epoch", scheduled(step_lr, "epoch", 4, on_loss)),
    "the wrong way": ("plateau_direction", scheduled(plateau("max"), "epoch", 4, on_loss)),
    "the right way": (None, scheduled(plateau("min"), "epoch", 4, on_loss)),
    "past zero": ("negative_rate", scheduled(linear(12), "step", 2)),
    "to zero": (None, scheduled(linear(16), "step", 2)),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter", "ignore:Detected call of")
@pytest.mark.parametrize(("cause", "parts"), SCHEDULES.values(), ids=SCHEDULES)
def test_the_clock_of_a_schedule(tmp_path, cause, parts):
    assert causes(job(**parts).run(tmp_path)) == [cause] * bool(cause)


def restarts(path):
    found = (each for each in stepscope.check(path) if each.rule == "bad_restart")
    return [(each.step, each.evidence["cause"]) for each in found if not each.caused_by]


@pytest.mark.parametrize(
    ("cause", "lost"),
    [(None, None), ("weights", "model"), ("optimizer", "optimizer"), ("schedule", "scheduler")],
)
def test_what_a_restart_has_lost_is_named(tmp_path, cause, lost):
    first, second = (job(**scheduled(linear(40), "step", 2)) for _ in range(2))
    first.run(tmp_path)
    for part in {"model", "optimizer", "scheduler"} - {lost}:
        getattr(second, part).load_state_dict(getattr(first, part).state_dict())
    assert restarts(second.run(tmp_path, resume=True)) == [(16, cause)] * bool(cause)


@pytest.mark.parametrize(("step", "is_early"), [(6, True), (8, False)])
def test_data_that_begins_again_matters_only_within_the_first_epoch(tmp_path, step, is_early):
    changed = job(epochs=1)
    for options in {}, {"step": step}:
        torch.manual_seed(0)
        changed.run(tmp_path, **options)
    assert restarts(tmp_path) == [(step, "data")] * is_early


def test_a_new_kind_of_optimizer_is_a_new_stage(tmp_path):
    (first := Job()).run(tmp_path)
    first.optimizer = torch.optim.SGD(first.model.parameters(), 0.01, momentum=0.9)
    assert restarts(first.run(tmp_path, resume=True)) == []


@pytest.mark.parametrize("has_episodes", [False, True])
def test_a_loss_that_sums_over_an_episode_grows_with_it(tmp_path, has_episodes):
    counts = iter([4, 5, 6, 7] * 10 + [90] * 8)

    def loss(self, x, y):
        count = next(counts)
        calls = count if has_episodes else 1
        return sum(Job.loss(self, x, y) for _ in range(calls)) * count / calls

    batches = [*Job().training()]
    job(loss=loss, training=lambda _: batches, evaluate=lambda *_: {}, epochs=6).run(tmp_path)
    assert bool(problems(tmp_path)) != has_episodes


def test_gradients_from_a_fused_loss_are_not_left_over(tmp_path):
    def loss(self, x, y):
        head = self.model.head
        return F.cross_entropy(F.linear(self.model.stem(x).relu(), head.weight, head.bias), y)

    assert problems(job(loss=loss).run(tmp_path)) == []

"""The data of training and of evaluation, and the modes that each is run in."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import stepscope
from tests.rules.structure.jobs import BATCH, Job, Network, TextJob, causes, job, table, texts

pytestmark = pytest.mark.slow


def by_class(self):
    rows = table(16 * BATCH)
    return DataLoader(TensorDataset(*rows[rows.tensors[1].argsort()]), BATCH)


def imbalanced(self):
    inputs, labels = table(16 * BATCH).tensors
    return DataLoader(TensorDataset(inputs, labels * (inputs[:, 5] > 2)), BATCH, shuffle=True)


def distributed(self):
    self.sampler = data.DistributedSampler(rows := table(8 * BATCH), 1, 0)
    return DataLoader(rows, BATCH, sampler=self.sampler)


def told_the_epoch(self):
    self.model.train()
    self.sampler.set_epoch(self.sampler.epoch + 1)


def seeded_again(self):
    self.model.train()
    torch.manual_seed(0)


class FirstBatches:
    def __init__(self):
        self.loader = DataLoader(table(8 * BATCH), BATCH)

    def __iter__(self):
        return (next(iter(self.loader)) for _ in range(8))


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(*table(4 * BATCH).tensors, strict=True)


class First:
    def __len__(self):
        return 8 * BATCH

    def __getitem__(self, index):
        return table(1)[0][0], index % 3


def on_the_first_batch(self, x, y):
    return Job.step(self, vars(self).setdefault("first", x), y)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.1 * torch.randn(12), label


def held_out(change):
    inputs, labels = table(40, seed=1).tensors
    return lambda _: DataLoader(TensorDataset(change(inputs), labels), 20)


def dropping(count):
    return lambda _: DataLoader(table(count, seed=1), 20, drop_last=True)


def also_on_training_data(self, loader):
    return Job.evaluate(self, DataLoader(table(8 * BATCH), 20)) | Job.evaluate(self, loader)


def half_trained_on(inputs):
    return torch.cat([inputs[:20], table(8 * BATCH).tensors[0][:20]])


def of_a_copy(is_updated):
    def evaluate(self, loader):
        self.copy = vars(self).get("copy") or copy.deepcopy(self.model).eval()
        if is_updated:
            self.copy.load_state_dict(self.model.state_dict())
        with torch.no_grad():
            return {"val/loss": sum(self.criterion(self.copy(x), y) for x, y in loader)}

    return {"evaluate": evaluate, "epochs": 7}


def in_mode(prepare, passes=1, has_graph=False):
    def evaluate(self, loader):
        prepare(self.model)
        with torch.set_grad_enabled(has_graph):
            losses = [self.loss(*batch).item() for batch in loader for _ in range(passes)]
        return {"val/loss": sum(losses)}

    return {"evaluate": evaluate}


class Dropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1)


class Obedient(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1, self.training)


class Building(nn.Module):
    def forward(self, x):
        return nn.Dropout(0.1)(x)


class Sampling(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1, self.training) + 0.1 * torch.randn_like(x)


def with_middle(kind):
    return {"network": lambda _: Network(kind())}


def frozen_statistics(self):
    self.model.train().middle.eval()


CASES = {
    "healthy": (None, {}),
    "sorted": ("sorted", {"training": by_class}),
    "imbalanced": (None, {"training": imbalanced}),
    "unshuffled": (None, {"training": lambda _: DataLoader(table(8 * BATCH), BATCH)}),
    "no set_epoch": ("same_order", {"training": distributed}),
    "set_epoch": (None, {"training": distributed, "begin_epoch": told_the_epoch}),
    "seeded each epoch": ("same_order", {"begin_epoch": seeded_again}),
    "seeded each step": ("reseeded", {"after_step": lambda _: torch.manual_seed(0), "epochs": 1}),
    "a new iterator": ("one_batch", {"training": lambda _: FirstBatches()}),
    "one sample": ("one_sample", {"training": lambda _: DataLoader(First(), BATCH)}),
    "an old variable": ("stale_batch", {"step": on_the_first_batch}),
    "one worker": (None, {"training": lambda _: DataLoader(Stream(), BATCH)}),
    "overlap": ("overlap", {"validation": held_out(half_trained_on)}),
    "a training score too": (None, {"evaluate": also_on_training_data}),
    "scaled": ("preprocessing", {"validation": held_out(lambda x: 4 * x)}),
    "shifted": ("preprocessing", {"validation": held_out(lambda x: x + 2)}),
    "augmented": (
        "evaluation_augmented",
        {"validation": lambda _: DataLoader(Noisy(*table(40, 1).tensors), 20), "epochs": 4},
    ),
    "a dropped batch": ("last_batch_dropped", {"validation": dropping(50)}),
    "none to drop": (None, {"validation": dropping(40)}),
    "a stale copy": ("stale_copy", of_a_copy(is_updated=False)),
    "a fresh copy": (None, of_a_copy(is_updated=True)),
    "no train()": ("training_in_eval_mode", {"begin_epoch": lambda _: None}),
    "no train(), to no effect": (None, {"begin_epoch": lambda _: None, **with_middle(nn.Tanh)}),
    "frozen statistics": (
        None,
        {"begin_epoch": frozen_statistics, **with_middle(lambda: nn.BatchNorm1d(24))},
    ),
    "no eval()": ("evaluation_in_train_mode", in_mode(id)),
    "no eval() or no_grad()": ("evaluation_in_train_mode", in_mode(id, has_graph=True)),
    "no no_grad()": (None, in_mode(nn.Module.eval, has_graph=True)),
    "Monte Carlo layers": (None, in_mode(lambda model: model.eval().middle.train(), 4)),
    "Monte Carlo model": (None, in_mode(id, 4)),
    "a function": ("dropout_in_evaluation", with_middle(Dropping)),
    "a new module": ("dropout_in_evaluation", with_middle(Building)),
    "a function that is told": (None, with_middle(Obedient)),
    "a sampling layer": (None, with_middle(Sampling)),
}


@pytest.mark.parametrize(("cause", "parts"), CASES.values(), ids=CASES)
def test_a_mistake_is_named_and_what_is_like_it_is_not(tmp_path, cause, parts):
    assert causes(job(**parts).run(tmp_path)) == [cause] * bool(cause)


def test_workers_that_each_stream_the_whole_dataset(tmp_path):
    changed = job(training=lambda _: DataLoader(Stream(), BATCH, num_workers=2), epochs=1)
    assert causes(changed.run(tmp_path)) == ["workers_repeat"]


@pytest.mark.parametrize("shared", [6, 20])
def test_a_few_short_texts_recur_by_nature(tmp_path, shared):
    def own(self, count, seed):
        return torch.cat([texts(8 * BATCH)[:shared], texts(count, seed)[shared:]])

    assert causes(job(TextJob, texts=own).run(tmp_path)) == ["overlap"] * (shared == 20)


def test_eval_mode_from_the_start_is_only_noted(tmp_path):
    job(begin_epoch=lambda self: self.model.eval()).run(tmp_path)
    assert (causes(tmp_path), causes(tmp_path, "info")) == ([], ["training_in_eval_mode"])


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_jump_of_the_loss_at_a_new_dataset_is_only_noted(tmp_path, is_apart):
    first, (inputs, labels) = table(120 * BATCH), table(8 * BATCH, 2).tensors
    parts = [first, TensorDataset(3 * inputs, 3 - labels)]
    parts = parts if is_apart else [data.ConcatDataset(parts)]
    batches = (batch for each in parts for batch in DataLoader(each, BATCH))
    job(training=lambda _: batches, epochs=1).run(tmp_path)
    found = [(it.step, it.severity) for it in stepscope.check(tmp_path) if it.rule == "loss_spike"]
    assert found == [(120, "info" if is_apart else "warning")]

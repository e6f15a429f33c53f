"""Losses and targets: each mistake, and what is like it and right."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import stepscope
from tests.helpers import problems
from tests.rules.structure.jobs import (
    BATCH,
    CLASSES,
    WORDS,
    Function,
    Job,
    LanguageModel,
    Network,
    TextJob,
    causes,
    job,
    table,
    texts,
)

pytestmark = pytest.mark.slow


def hot(labels):
    return F.one_hot(labels, CLASSES).float()


def bce(scores, labels):
    return F.binary_cross_entropy_with_logits(scores, hot(labels))


def ctc(scores, labels):
    ones = torch.ones_like(labels)
    return F.ctc_loss(scores[None], labels[:, None].clamp(min=1), ones, ones)


def energy_distance(z, y):
    z = z[:, :1]
    return 2 * (z - y.float()).abs().mean() - (z - z.T).abs().mean()


LOSSES = [
    ("activation_twice", lambda z, y: F.cross_entropy(z.softmax(1), y)),
    ("activation_twice", lambda z, y: bce(z.sigmoid().view(-1, CLASSES), y)),
    ("activation_twice", lambda z, y: F.binary_cross_entropy(z.sigmoid().sigmoid(), hot(y))),
    ("bounded_logits", lambda z, y: F.cross_entropy(z.relu(), y)),
    ("not_log_probabilities", lambda z, y: F.nll_loss(z, y)),
    ("not_log_probabilities", lambda z, y: F.nll_loss(z.softmax(1), y)),
    ("not_log_probabilities", lambda z, y: F.kl_div(z.softmax(1), hot(y), reduction="sum")),
    ("wrong_axis", lambda z, y: F.nll_loss(z.log_softmax(0), y)),
    ("wrong_axis", lambda z, y: F.mse_loss(z.softmax(0), hot(y))),
    ("one_class", lambda z, y: F.mse_loss(z[:, :1].softmax(1), hot(y)[:, :1])),
    ("broadcast", lambda z, y: F.mse_loss(z[:, :1], y.float())),
    ("broadcast", lambda z, y: F.l1_loss(z[:, 0], y.float()[:, None])),
    ("broadcast", lambda z, y: (z[:, :1] - y).square().mean().sqrt()),
    ("broadcast", lambda z, y: -(z.log_softmax(1)[:, 0] * y[:, None]).mean()),
    ("broadcast", lambda z, y: F.l1_loss(z[..., None, None], hot(y))),
    ("arguments_swapped", lambda z, y: F.binary_cross_entropy_with_logits(hot(y), z.sigmoid())),
    ("not_log_probabilities", lambda z, y: ctc(z, y)),
    ("wrong_axis", lambda z, y: F.cross_entropy(z[:, 0], y.float())),
    ("one_class", lambda z, y: F.cross_entropy(z[:, :1], hot(y)[:, :1])),
    ("constant_term", lambda z, y: F.cross_entropy(z, y) + z.square().mean().item()),
    ("constant_term", lambda z, y: (bce(z, y) + z.detach().std() + F.mse_loss(z, hot(y))) / 4),
    (None, lambda z, y: sum([F.cross_entropy(z, y, torch.arange(1.0, 5)), 0.3 * bce(z, y)])),
    (None, lambda z, y: F.mse_loss(z, hot(y)) / 2 + 0.919),
    ("all_ignored", lambda z, y: F.cross_entropy(z, 0 * y - 100, reduction="sum")),
    (None, lambda z, y: ctc(z.log_softmax(1), y)),
    ("out_of_range", lambda z, y: F.mse_loss(z.tanh(), 5 * hot(y))),
    ("out_of_range", lambda z, y: F.binary_cross_entropy_with_logits(z, 2 * hot(y) - 1)),
    (None, lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1)),
    (None, lambda z, y: F.cross_entropy(z.log_softmax(1), y)),
    (None, lambda z, y: F.nll_loss(z.softmax(1).log(), y)),
    (None, lambda z, y: F.nll_loss(z, y) + z.logsumexp(1).mean()),
    (None, lambda z, y: F.nll_loss(z.T.log_softmax(0).T, y)),
    (None, lambda z, y: F.kl_div(z.log_softmax(1), hot(y), reduction="sum")),
    (None, lambda z, y: F.mse_loss(z.sigmoid(), hot(y))),
    (None, lambda z, y: F.cross_entropy(z @ z.T, torch.arange(len(z)))),
    (None, lambda z, y: (1 - (z[:, :1] - z[:, 0]) * (y[:, None] - y).sign()).relu().mean()),
    (None, lambda z, y: (z[:, :1] - y).square().amin(1).mean()),
    (None, energy_distance),
    (None, bce),
]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("cause", "criterion"), LOSSES)
def test_a_loss_is_set_against_what_it_is_given(tmp_path, cause, criterion):
    assert causes(Job(criterion=criterion, epochs=1).run(tmp_path)) == [cause] * bool(cause)


def test_a_finding_has_the_layer_and_the_line(tmp_path):
    Job(network=lambda: Network(last=nn.Softmax(1))).run(tmp_path)
    (finding,) = [each for each in stepscope.check(tmp_path) if each.rule == "wrong_loss"]
    assert (finding.layer, finding.step) == ("last", 1)
    assert re.search(r"\(jobs\.py:\d+\)\.$", finding.advice)


def two_ahead_as_well(self, tokens):
    logits = self.model(tokens[:, :-2])
    pairs = ((logits, tokens[:, 1:-1]), (logits.flip(-1), tokens[:, 2:]))
    return sum(F.cross_entropy(z.flatten(0, 1), y.flatten()) for z, y in pairs)


def masked(self, tokens):
    hidden = torch.rand(tokens.shape) < 0.3
    return self.model(tokens.masked_fill(hidden, 0)), tokens.masked_fill(~hidden, -100)


def padded(self, count, seed):
    lengths = torch.randint(4, 12, (count, 1), generator=torch.Generator().manual_seed(seed))
    return texts(count, seed) * (torch.arange(13) < lengths)


def without_padding(self, tokens):
    return self.model(tokens[:, :-1]), tokens[:, 1:].masked_fill(tokens[:, 1:] == 0, -100)


def starting(times):
    return lambda self, count, seed: F.pad(texts(count, seed)[:, times:], (times, 0))


def ending_with(token, start=None):
    def network(self):
        model = LanguageModel()
        model.config = SimpleNamespace(eos_token_id=token, bos_token_id=start)
        return model

    return network


def sees_all(self):
    return LanguageModel(causal=False)


@pytest.mark.parametrize(
    ("cause", "parts"),
    [
        (None, {}),
        ("start_twice", {"texts": starting(2), "network": ending_with(1, start=0)}),
        (None, {"texts": starting(1), "network": ending_with(1, start=0)}),
        (None, {"texts": starting(2), "network": ending_with(0, start=0)}),
        (None, {"pairs": lambda self, t: (self.model(t)[:, :-1], t[:, 1:])}),
        (None, {"loss": lambda self, t, _=None: two_ahead_as_well(self, t)}),
        (None, {"pairs": masked, "network": sees_all}),
        (None, {"pairs": lambda self, t: (self.model(t), t), "network": sees_all}),
        (None, {"texts": padded, "pairs": without_padding}),
        ("not_shifted", {"pairs": lambda self, t: (self.model(t), t)}),
        ("not_shifted", {"pairs": lambda self, t: (self.model(t)[:, 1:], t[:, :-1])}),
        ("shifted_twice", {"pairs": lambda self, t: (self.model(t[:, :-1])[:, :-1], t[:, 2:])}),
        ("padding_counted", {"texts": padded}),
        ("end_masked", {"texts": padded, "pairs": without_padding, "network": ending_with(0)}),
        ("end_missing", {"texts": padded, "pairs": without_padding, "network": ending_with(WORDS)}),
        ("future_visible", {"network": sees_all}),
    ],
)
def test_a_language_models_targets_are_set_against_its_tokens(tmp_path, cause, parts):
    assert causes(job(TextJob, **parts).run(tmp_path)) == [cause] * bool(cause)


@pytest.mark.parametrize("is_permuted", [False, True])
def test_classes_must_be_moved_by_a_permutation(tmp_path, is_permuted):
    def loss(self, tokens, _=None):
        logits = self.model(tokens[:, :-1])
        logits = logits.mT if is_permuted else logits.view(len(tokens), WORDS, -1)
        return F.cross_entropy(logits, tokens[:, 1:])

    assert causes(job(TextJob, loss=loss).run(tmp_path)) == ["view_for_permute"] * (not is_permuted)


@pytest.mark.parametrize("flips_masks", [False, True])
def test_masks_must_be_flipped_with_their_images(tmp_path, flips_masks):
    def scenes(self):
        masks = F.interpolate(torch.rand(8 * BATCH, 1, 3, 3), 9).round()
        images = masks + 0.2 * torch.randn_like(masks)
        images[::2] = images[::2].flip(-1)
        masks[::2] = masks[::2].flip(-1) if flips_masks else masks[::2]
        return DataLoader(TensorDataset(images, masks[:, 0].long()), BATCH, shuffle=True)

    changed = job(
        training=scenes, validation=scenes, network=lambda _: nn.Conv2d(1, 2, 1), epochs=13
    )
    changed.optimizer.param_groups[0]["lr"] = 0.1
    assert ("misaligned" in causes(changed.run(tmp_path))) != flips_masks


@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_feature_must_not_be_the_label(tmp_path, noise):
    def rows(self):
        inputs, labels = table(8 * BATCH).tensors
        inputs[:, 7] = (labels - 1.5) / 2 + noise * inputs[:, 7]
        return DataLoader(TensorDataset(inputs, labels), BATCH, shuffle=True)

    assert causes(job(training=rows, epochs=1).run(tmp_path)) == ["target_in_input"] * (not noise)


class Reader(nn.Module):
    def __init__(self, is_masked):
        super().__init__()
        self.is_masked, self.embed = is_masked, nn.Embedding(WORDS, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
        self.head = nn.Linear(8, WORDS)

    def forward(self, tokens):
        mask = tokens == 0 if self.is_masked else None
        return self.head(self.layer(self.embed(tokens), src_key_padding_mask=mask)[:, 0])


@pytest.mark.parametrize(("is_padded", "is_masked"), [(True, False), (True, True), (False, False)])
def test_attention_must_leave_padding_out(tmp_path, is_padded, is_masked):
    changed = job(
        TextJob,
        network=lambda _: Reader(is_masked),
        texts=padded if is_padded else TextJob.texts,
        loss=lambda self, tokens, _=None: F.cross_entropy(self.model(tokens), tokens[:, 1]),
    )
    assert causes(changed.run(tmp_path)) == ["padding_visible"] * (is_padded and not is_masked)


@pytest.mark.parametrize(
    ("operations", "function"),
    [
        (["sqrt"], torch.sqrt),
        (["division", "log"], lambda x: x.log() / x.mean()),
        (["power"], lambda x: x**0.5 / 2.0 + x.square() + x.clamp(min=0.1).log()),
    ],
)
def test_a_nan_is_put_down_to_the_operations_that_can_make_one(tmp_path, operations, function):
    offsets = iter([9] * 3 + [0] * 99)
    middle = Function(lambda x: function(x - 0.1 + next(offsets)))
    Job(network=lambda: Network(middle), epochs=1).run(tmp_path)
    (finding,) = [each for each in problems(tmp_path) if each.rule == "non_finite"]
    assert (finding.step, finding.layer, finding.evidence["operations"]) == (
        3,
        "middle",
        operations,
    )

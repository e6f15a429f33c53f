import numpy as np
import pytest
import torch

import stepscope
from stepscope import Collection
from stepscope.rules.optional import OPTIONAL_RULES
from tests.helpers import log_all, mlp, not_measured, train

RANDOM = np.random.default_rng(0)


def judged(path, rule, **settings):
    return [each for each in stepscope.check(path, rules={rule: settings}) if each.rule == rule]


def save(path, **series):
    with stepscope.start(path) as recorder:
        for name, arrays in series.items():
            for step, array in enumerate(arrays):
                recorder.save_tensor(name, array, step)


@pytest.mark.parametrize("rule", [kind.name for kind in OPTIONAL_RULES])
def test_a_rule_with_no_data_says_what_it_needs(tmp_path, rule):
    for name in "ab":
        log_all(tmp_path / name, [1])
    needed = {"tensor_variance": {"max": 1}, "similar_across_runs": {"other": tmp_path / "b"}}
    found = stepscope.check(tmp_path / "a", rules={rule: needed.get(rule, True)})
    (note,) = [each for each in found if each.message.startswith(f"{rule} is on")]
    assert note.rule == "not_measured"
    assert any(word in note.advice for word in ("save_tensor", "collections", "XGBoost"))


def test_a_rule_that_only_the_job_turned_on_is_not_passed_over_in_silence(tmp_path):
    log_all(tmp_path, [1], rules={"all_zero": True})
    assert "The job turned all_zero on" in not_measured(tmp_path)


def test_all_zero_reads_statistics_and_saved_tensors(tmp_path):
    model = mlp()
    torch.nn.init.constant_(model[2].bias, -100)
    train(tmp_path / "a", model, 7)
    assert [(f.tag, f.layer) for f in judged(tmp_path / "a", "all_zero", pattern="^outputs")] == [
        ("outputs/3", "3")
    ]
    save(tmp_path / "b", begins=[[0], [1], [1]], ends=[[1, 1], [0, 0], [0, 0]], half=[[0, 1]])
    assert [(f.tag, f.step) for f in judged(tmp_path / "b", "all_zero")] == [("ends", 1)]
    assert len(judged(tmp_path / "b", "all_zero", share=0.5)) == 2


def test_tensor_variance_is_that_of_numpy(tmp_path):
    run = train(tmp_path, mlp(), 1, collections=Collection("weights"))
    variance, pattern = run.tensor("weights/2.weight", 0).var(), "weights/2.w"
    (found,) = judged(tmp_path, "tensor_variance", pattern=pattern, max=0.9 * variance)
    assert found.evidence["variance"] == pytest.approx(variance, rel=1e-4)
    assert judged(tmp_path, "tensor_variance", pattern=pattern, min=0.9 * variance) == []
    with pytest.raises(ValueError, match="tensor_variance: give it a min"):
        judged(tmp_path, "tensor_variance")


def test_unchanged_tensor_names_a_frozen_weight(tmp_path):
    model = mlp()
    model[2].requires_grad_(False)
    train(tmp_path, model, 5, collections=Collection("weights", every=2))
    found = judged(tmp_path, "unchanged_tensor")
    assert [(f.tag, f.layer, f.step) for f in found] == [("weights/2.weight", "2", 0)]


def test_similar_across_runs_in_both_directions(tmp_path):
    for name, seed in {"a": 0, "again": 0, "other": 1}.items():
        train(tmp_path / name, mlp(seed), 3, collections=Collection("weights", every=2))
    for expect, run in {"different": "again", "same": "other"}.items():
        found = judged(tmp_path, "similar_across_runs", other=tmp_path / "a", expect=expect)
        assert [(each.run, each.step) for each in found if not each.caused_by] == [(run, 0)]


def test_class_imbalance_counts_every_batch_and_no_ignored_label(tmp_path):
    skewed = RANDOM.choice([0, 1], (10, 64), p=[0.96, 0.04])
    save(tmp_path, labels=skewed, even_labels=RANDOM.choice([0, 1, -100], (50, 64)))
    (found,) = judged(tmp_path, "class_imbalance")
    assert found.evidence["counts"] == dict(enumerate(np.bincount(skewed.ravel())))


@pytest.mark.parametrize(
    "form", [lambda y: y, lambda y: 0.1 + 0.8 * y, lambda y: 4.0 * y - 2, lambda y: np.eye(2)[y]]
)
def test_confusion_judges_the_latest_predictions_in_any_form(tmp_path, form):
    labels = np.arange(200) % 2
    flawed = np.where(np.arange(200) < 60, 0, labels)
    save(tmp_path / "a", labels=[labels] * 2, predictions=[form(1 - labels), form(labels)])
    save(tmp_path / "b", labels=[labels] * 2, predictions=[form(labels), form(flawed)])
    (found,) = judged(tmp_path, "confusion")
    assert (found.run, found.evidence) == ("b", {"class": 1, "recall": 0.7, "mistaken_for": 0})


def test_input_mean_names_the_channel(tmp_path):
    images = RANDOM.normal(size=(8, 64, 4, 4, 3))
    save(tmp_path, images=images + np.array([0, 0, 0.5]), centred_images=images)
    (found,) = judged(tmp_path, "input_mean", channel_axis=-1)
    assert found.message.startswith("Channel 2 of images has a mean of 0.")
    assert found.evidence["means"] == pytest.approx([0, 0, 0.5], abs=0.05)


def test_token_share_reads_an_embeddings_inputs(tmp_path):
    model, ids = torch.nn.Sequential(torch.nn.Embedding(9, 2)), torch.tensor([[5, 0, 0, 0]])
    train(tmp_path, model, 1, loss=lambda model, _: model(ids).sum(), collections="inputs")
    (found,) = judged(tmp_path, "token_share", pattern="inputs/0", tokens=[0, 5])
    assert found.evidence == {"token": 0, "share": 0.75}

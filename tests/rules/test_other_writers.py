"""What the rules say about real logs that other tools wrote."""

import pytest

import stepscope
from stepscope.read.splits import pair
from tests.conftest import SHARED_DATA

# From their curves: two that overfit, and five that never leave the loss of guessing, ln 5.
EXPECTED = {
    "catboost": {("learn", "overfit")},
    "lightning-hparams": {(f"version_{n}", "loss_not_decreasing") for n in (6, 8, 10, 12, 13)},
    "tf1-keras-graph": {(".", "overfit")},
}


@pytest.mark.parametrize(
    "name", sorted(p.name for p in SHARED_DATA.glob("events/*/")) or ["absent"]
)
def test_only_the_runs_that_went_wrong_get_a_warning(shared_data, name):
    findings = stepscope.check(shared_data / "events" / name)
    warned = {(each.run, each.rule) for each in findings if each.severity != "info"}
    assert warned == EXPECTED.get(name, set())
    assert any("layers were not checked" in each.message for each in findings)


def test_folders_are_paired_by_all_but_the_word_for_their_data():
    runs = ["a/train", "a/validation", "b/validation", "Loss_train", "Loss_val", "Acc_val"]
    runs += ["lr1_train", "lr2_test", "fit", "a"]
    assert pair(runs) == {"a/train": ["a/validation"], "Loss_train": ["Loss_val"]}

import math

import numpy as np
import pytest

import stepscope
from stepscope import Finding, Rule
from stepscope.records import Scalar
from tests.helpers import log_all, mlp, not_measured, points, regression_loss, train


class TooHigh(Rule):
    def observe(self, record):
        if isinstance(record, Scalar) and record.value > 2:
            evidence = {"value": np.float32(record.value)}
            yield Finding(
                rule=self.name, step=np.int64(record.step), message="Hm.", evidence=evidence
            )


def test_a_users_rule_runs_live_and_its_findings_reach_check(tmp_path):
    log_all(tmp_path, [1, 3, 1], rules=[TooHigh()])
    finding = stepscope.check(tmp_path)[0]
    assert (finding.rule, finding.step, finding.evidence) == ("too_high", 1, {"value": 3})


def test_check_judges_afresh_with_separate_rules_for_each_run(tmp_path):
    log_all(tmp_path / "a", [1, 1, math.nan], rules=[])
    log_all(tmp_path / "b", [1, math.nan], rules=[])
    assert stepscope.load(tmp_path / "a").findings() == []
    found = stepscope.check(tmp_path, rules=[stepscope.rules.NonFiniteRule()])
    assert [(finding.run, finding.step) for finding in found] == [("a", 2), ("b", 1)]


def test_a_rule_sees_the_same_records_live_and_from_storage(tmp_path):
    seen = []

    class Notes(Rule):
        def observe(self, record):
            seen.append(repr(record))

    def loss(model, step):
        return regression_loss(model) * (math.nan if step == 4 else 1)

    train(tmp_path, mlp(), 7, loss=loss, rules=[Notes])
    live = seen.copy()
    seen.clear()
    stepscope.check(tmp_path, rules=[Notes])

    def stream(text):  # timing is gathered apart from the rest, and keeps only its own order
        return (
            kind if (kind := text.split("(")[0]) in ("Startup", "StepTime", "SystemSample") else ""
        )

    assert sorted(seen, key=stream) == sorted(live, key=stream)
    assert {each.split("(")[0] for each in live} >= {"Scalar", "Update", "NonFinite", "Units"}


@pytest.mark.parametrize(
    "observe",
    [lambda *_: 1 / 0, lambda *_: ["text"], lambda *_: [Finding(rule="x", message="", step="1")]],
)
def test_a_broken_rule_is_reported_once_and_the_others_go_on(tmp_path, capsys, observe):
    broken = type("Broken", (Rule,), {"observe": observe})
    log_all(tmp_path, [1, 1, 3], rules=[broken, TooHigh])
    assert capsys.readouterr().err.count("the rule broken") == 1
    assert "the rule broken" in not_measured(tmp_path)
    assert len(points(tmp_path)) == 3
    rules = [finding.rule for finding in stepscope.check(tmp_path, rules=[broken, TooHigh])]
    assert rules == ["too_high", "not_measured", "not_measured"]


def test_a_run_that_watched_nothing_is_not_called_healthy(tmp_path):
    log_all(tmp_path, [1, 2])
    (finding,) = stepscope.check(tmp_path)
    assert (finding.rule, finding.severity) == ("not_measured", "info")
    assert "watch(" in finding.advice

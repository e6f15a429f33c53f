"""What every framework's recording must hold, against the same training done in NumPy."""

import threading

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

import stepscope
from stepscope.record import worker
from stepscope.record.captures import Captures
from tests.helpers import not_measured, points, problems
from tests.integrations import jobs
from tests.integrations.jobs import TAGS
from tests.integrations.problem import Problem

EVERY_JOB = pytest.mark.parametrize("job", jobs.ALL.values(), ids=jobs.ALL)
CLOSE = {"rtol": 2e-4, "atol": 1e-6}


def column(stats, role, name):
    table = stats[stats["role"] == role].pivot(index="step", columns="tag", values=name)
    return table[TAGS].dropna()


@EVERY_JOB
def test_each_step_has_its_loss_and_norms_and_training_is_unchanged(job, tmp_path, capfd):
    problem = Problem(30)
    for recorded, plain in zip(job(problem, tmp_path), job(problem, None), strict=True):
        assert_array_equal(recorded, plain)
    run, steps = stepscope.load(tmp_path), problem.solution()
    assert_allclose(points(tmp_path), list(enumerate(step.loss for step in steps)), **CLOSE)
    for role, field in ("weight", "weights"), ("gradient", "gradients"):
        expected = [[*map(norm, getattr(step, field))] for step in steps]
        assert_allclose(column(run.stats(), role, "norm"), expected, **CLOSE)
    assert set(run.stats(layer="head")["layer"]) == {"head"}
    assert (run.status, problems(tmp_path)) == ("finished", [])
    assert "stepscope" not in capfd.readouterr().err
    assert not [thread for thread in threading.enumerate() if "stepscope" in thread.name]


@pytest.mark.parametrize("job", jobs.WHOLE.values(), ids=jobs.WHOLE)
def test_statistics_and_collections_are_numpys(job, tmp_path):
    chosen = stepscope.Collection("weights", "biases", "gradients", steps=[2, 5])
    job(Problem(), tmp_path, collections=chosen)
    run, steps = stepscope.load(tmp_path), Problem().solution()
    stats = run.stats().query("step == 5")
    for role, field in ("weight", "weights"), ("gradient", "gradients"):
        for name in "mean", "std", "min", "max":
            expected = [[getattr(each, name)() for each in getattr(steps[5], field)]]
            assert_allclose(column(stats, role, name), expected, **CLOSE)
        counts = column(stats, role, "histogram").iloc[0, 0]
        assert list(counts) == np.histogram(getattr(steps[5], field)[0], 64)[0].tolist()
        for step in 2, 5:
            for tag, expected in zip(TAGS, getattr(steps[step], field), strict=True):
                assert_allclose(run.tensor(f"{field}/{tag}", step), expected, **CLOSE)
    pairs = zip(steps[4].weights, steps[5].weights, strict=True)
    ratios = [norm(after - before) / norm(before) for before, after in pairs]
    assert_allclose(column(stats, "weight", "update_ratio"), [ratios], **CLOSE)


@EVERY_JOB
def test_a_nan_is_found_at_its_step(job, tmp_path):
    job(Problem(nan_at=4), tmp_path)
    assert [(finding.rule, finding.step) for finding in problems(tmp_path)] == [("non_finite", 4)]


@EVERY_JOB
def test_a_failure_in_capture_is_recorded_and_training_goes_on(job, tmp_path, monkeypatch):
    def fail(self, role, *args, **kwargs):
        return role == "weight" and 1 / 0

    monkeypatch.setattr(Captures, "is_due", fail)
    final = job(Problem(), tmp_path, collections="weights")
    assert_allclose(final[0], Problem().solution()[-1].weights[0], **CLOSE)
    assert "ZeroDivisionError" in not_measured(tmp_path)
    assert [step for step, _ in points(tmp_path)] == list(range(8))


@EVERY_JOB
def test_a_requested_stop_leaves_the_loop_and_closes_the_run(job, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "CAPACITY", 20_000)  # so that the job cannot outrun the rules
    with pytest.raises(stepscope.StopTraining, match="non_finite  step 4"):
        job(Problem(200, nan_at=4), tmp_path, on_finding="stop")
    assert stepscope.load(tmp_path).error.startswith("StopTraining")
    assert "Could not record what" not in not_measured(tmp_path)
    assert not [thread for thread in threading.enumerate() if "stepscope" in thread.name]


@pytest.mark.parametrize("name", ["lightning, accumulating", "transformers, accumulating"])
def test_a_trainers_step_is_replayed(name, tmp_path):
    jobs.ALL[name](Problem(nan_at=4), tmp_path, incidents="replay")
    model = jobs.lightning_module()() if "lightning" in name else jobs.Network()
    result = stepscope.replay(tmp_path, 4, model)
    assert (result.step, result.phase, result.calls) == (4, "input", 2)


@EVERY_JOB
def test_the_switch_turns_it_off(job, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_DISABLED", "1")
    job(Problem(2), tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["Keras", "Lightning", "Transformers", "XGBoost"])
def test_a_callback_refuses_bad_options_when_it_is_made(name, tmp_path):
    callback = getattr(stepscope.callbacks, name)
    with pytest.raises(TypeError, match="colections"):
        callback(tmp_path, colections=[])
    with pytest.raises(ValueError, match="Did you mean 'weights'"):
        callback(tmp_path, collections="wieghts")
    assert list(tmp_path.iterdir()) == []

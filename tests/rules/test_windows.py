"""The same rows give the same findings, wherever windows are cut, live or stored."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import stepscope
from stepscope.formats import layout, manifest, tables, tfevents
from stepscope.records import Flag, Loader, NonFinite, Parameter, Scalar, TensorStats, Update
from stepscope.rules import LossSpike, Window, default_rules
from stepscope.rules.base import needs_stored_run, takes_windows
from stepscope.rules.diagnosis import Diagnosis, in_order, of_run
from stepscope.rules.state import restore, state_of
from stepscope.rules.window import with_moments
from stepscope.schema.phases import phases_of
from stepscope.schema.table import as_columns
from stepscope.schema.tables import SCALARS, UPDATES

pytestmark = pytest.mark.slow

STEPS = 1500
HEALTHY = Flag.TRAINABLE | Flag.HAS_GRADIENT | Flag.OPTIMIZED | Flag.CALLED
MISHAPS = [
    "none", "spike", "climb", "nan_loss", "nan_gradient", "skipped", "swell", "bump", "stuck",
    "pause", "unused", "fade", "uncleared", "negative", "flat", "overfit", "two_optimizers",
    "unknown", "slow_data", "slow_steps", "no_gradients", "slow_rate",
]  # fmt: skip


def invent(mishap, seed):
    """The records of a job that is healthy but for one thing, which begins somewhere inside it."""
    rng = np.random.default_rng([seed, MISHAPS.index(mishap)])
    at, length = rng.integers(200, STEPS - 300), rng.integers(1, 150)
    steps, spell = np.arange(STEPS), slice(at, at + length)
    noise = rng.lognormal(0, rng.choice([0.02, 0.2, 0.7]), STEPS)
    loss = noise * (2 if mishap in ("flat", "slow_rate") else 0.2 + 2 * np.exp(-steps / 300))
    held_out = 0.5 + np.abs(steps - at) / 500 if mishap == "overfit" else 3 - steps / STEPS
    held_out = np.full(STEPS, 3.0) if mishap == "flat" else held_out
    weights = (1 + rng.random((STEPS, 5)).cumsum(0) / rng.choice([100, 1000])).astype(np.float32)
    gradients = rng.lognormal(0, 0.5, (STEPS, 5)).astype(np.float32)
    flags = np.full((STEPS, 5), HEALTHY, np.uint8)
    outcomes = np.full(STEPS, "unknown" if mishap == "unknown" else "applied", object)
    seconds = rng.uniform(0.04, 0.05, (STEPS, 4)).astype(np.float32) * np.float32([0.1, 1, 1, 1])
    match mishap:
        case "spike":
            loss[at : at + length // 40 + 1] *= rng.choice([3, 8, 100])
        case "climb":
            loss[spell] *= 1.3 ** np.arange(length)
        case "nan_loss":
            loss[spell] = np.nan
        case "nan_gradient":
            gradients[spell, 2] = np.inf
        case "skipped":
            gradients[spell], outcomes[spell] = np.inf, "skipped"
        case "swell":
            weights[at:, 1] *= np.minimum(1.05 ** np.arange(STEPS - at), 1e6)
        case "bump":
            gradients[spell] *= 50
        case "stuck":
            weights[at:, 3] = weights[at, 3]
        case "pause":
            weights[spell, 3], gradients[spell, 3] = weights[at, 3], 0
        case "unused":
            weights[:, 4], gradients[:, 4], flags[:, 4] = 1, 0, Flag.TRAINABLE | Flag.OPTIMIZED
        case "fade":
            gradients[spell] *= 0.05 ** np.arange(5)[::-1]
        case "uncleared":
            flags[at :: length // 8 + 1] |= Flag.UNCLEARED
        case "negative":
            loss -= 0.5
        case "slow_data":
            seconds[at:, 0] = 0.2
        case "slow_steps":
            seconds[at::50, 1] = 3
        case "no_gradients":
            gradients[spell] = 0

    parameters = tuple(Parameter(f"layer{index}.weight", f"layer{index}") for index in range(5))
    groups = [slice(2), slice(2, 5)] if mishap == "two_optimizers" else [slice(5)]
    ends = 1e9 + seconds.sum(1, dtype=float).cumsum()
    records = []
    for step in range(STEPS):
        times = (ends[step].item() - 0.01 + tick / 1e4 for tick in range(20))
        if step % 400 == 0:
            records.append(Loader(step, next(times), 0, 8.0))
        if mishap == "nan_gradient" and step == at:
            records.append(NonFinite(step, next(times), "backward", "layer2", "inf"))
        for part in groups:
            arrays = weights[step, part], gradients[step, part], flags[step, part]
            records.append(Update(step, next(times), parameters[part], *arrays, outcomes[step]))
        if step % 250 == 0:
            ratio = 1e-6 if mishap == "slow_rate" else 1e-3
            numbers = 64, 0.0, 1.0, -3.0, 3.0, 0.0, 0, 0, (), ratio
            records.append(TensorStats(step, next(times), "weight", *parameters[0], *numbers))
        values = {
            "loss": loss[step],
            "lr": 0.5,
            **({} if step % 60 else {"val_loss": held_out[step]}),
        }
        for tag, value in values.items():
            records.append(Scalar(step, next(times), tag, float(np.float32(value))))
    codes, counts = np.tile(np.arange(4, dtype=np.uint8), STEPS), np.full(STEPS, 4, np.int32)
    marks = {"data_is_inferred": steps % 7 == 0, "is_steady": steps > 4}
    stretches = {"counts": counts, "codes": codes, "seconds": seconds.ravel()}
    return as_columns([*records, phases_of(step=steps, wall_time=ends, **marks, **stretches)])


def store(folder, blocks):
    name = layout.new_writer(0, 0)
    files = {
        layout.manifest_path(name): manifest.encode(manifest.Manifest(0, 0, 0, 0, "finished")),
        layout.tables_path(name, 0): tables.encode(it for it in blocks if it.table is not SCALARS),
        layout.events_path(name, 0, started=0): tfevents.encode(blocks),
    }
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


def live_rules():
    return [rule for rule in default_rules() if not needs_stored_run(rule)]


def judged(windows):
    diagnosis = Diagnosis(live_rules())
    found = []
    for number, window in enumerate(windows):
        found += diagnosis.update(window)
        assert not diagnosis.failures
        if number % 20 == 1:  # as a later process would take over
            states, diagnosis = (
                json.dumps([*map(state_of, diagnosis.rules)]),
                Diagnosis(live_rules()),
            )
            for rule, state in zip(diagnosis.rules, json.loads(states), strict=True):
                restore(rule, state)
    found += diagnosis.finish()
    assert not diagnosis.failures
    return in_order(of_run(finding, ".") for _, finding in found)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_findings_do_not_depend_on_where_windows_are_cut(tmp_path, mishap, seed):
    blocks, rng = invent(mishap, seed), np.random.default_rng(seed)
    whole = Window.by_time(map(with_moments, blocks))
    expected = judged([whole])
    # Single rows from around each finding's step on, and parts of any size elsewhere.
    (scalars,) = whole[SCALARS]
    starts = [scalars.position[scalars.step >= (each.step or 0)][0] for each in expected[:2]]
    cuts = {
        *rng.integers(len(whole), size=25).tolist(),
        *(at + n for at in starts for n in range(-9, 30)),
    }
    assert judged(whole.split(sorted(cuts))) == expected
    assert stepscope.check(store(tmp_path, blocks), rules=live_rules()) == expected


@pytest.mark.parametrize(
    ("mishap", "rule"),
    [
        ("nan_loss", "non_finite"),
        ("nan_gradient", "non_finite"),
        ("swell", "exploding"),
        ("stuck", "not_updating"),
        ("flat", "loss_not_decreasing"),
        ("overfit", "overfit"),
        ("slow_data", "input_bottleneck"),
    ],
)
def test_the_mishaps_are_ones_that_the_rules_find(mishap, rule):
    found = judged([Window.by_time(map(with_moments, invent(mishap, 0)))])
    assert rule in {each.rule for each in found}


def test_every_rule_for_each_step_takes_windows():
    by_record = {rule.name for rule in live_rules() if not takes_windows(rule)}
    assert by_record == {"stalled", "slow_start", "memory_growth"}


def test_a_subclass_that_observes_is_shown_every_record_and_can_pass_it_on(tmp_path):
    seen = []

    class Mine(LossSpike):
        def observe(self, record):
            seen.append(record)
            return super().observe(record)

    losses = [Scalar(step, step, "loss", 50.0 if step == 30 else 1.0) for step in range(40)]
    (finding,) = stepscope.check(store(tmp_path, as_columns(losses)), rules=[Mine()])
    assert (seen, finding.rule, finding.step) == (losses, "mine", 30)


def test_a_users_rule_over_columns_finds_the_same_live_and_stored(tmp_path):
    @dataclass
    class Large(stepscope.Rule):
        reads = (SCALARS,)

        def update(self, window):
            for scalars in window[SCALARS]:
                for step in scalars.step[scalars.tag.equal("loss") & (scalars.value > 5)].tolist():
                    yield stepscope.Finding(rule=self.name, step=step, message="It is large.")

    with stepscope.start(tmp_path, rules=[Large()]) as recorder:
        for loss in 1, 9, 1, 7:
            recorder.log({"loss": loss, "other": 100})
    assert [each.step for each in stepscope.load(tmp_path).findings()] == [1, 3]
    assert stepscope.check(tmp_path, rules=[Large()]) == stepscope.load(tmp_path).findings()


def test_a_helper_that_is_called_update_is_not_taken_for_the_method(tmp_path):
    class Counting(stepscope.Rule):
        total = 0

        def update(self, value, weight):
            self.total += value * weight

        def observe(self, record):
            self.update(record.value, 2)

        def finish(self):
            yield stepscope.Finding(rule=self.name, message=f"{self.total:g}")

    store(tmp_path, as_columns([Scalar(step, step, "a", 3.0) for step in range(2)]))
    assert [each.message for each in stepscope.check(tmp_path, rules=[Counting()])] == ["12"]


def test_an_observe_that_is_set_on_an_instance_is_called():
    seen, rule = [], LossSpike()
    rule.observe = seen.append
    Diagnosis([rule]).update(Window.of_records([scalar := Scalar(0, 0, "a", 1.0)]))
    assert seen == [scalar]


@pytest.mark.parametrize("reads", [("updates",), UPDATES, (Update,)])
def test_reading_what_is_no_declared_table_is_an_error(reads):
    with pytest.raises(TypeError, match="reads must be a tuple of tables"):
        type("Mine", (stepscope.Rule,), {"reads": reads, "update": lambda self, window: ()})

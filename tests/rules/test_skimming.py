"""A stored run that is skimmed, against the same rules shown every record as in a live job."""

import copy
import heapq
from collections import Counter
from functools import partial
from operator import attrgetter

import numpy as np
import pytest

import stepscope
from stepscope.formats import layout, manifest, tables, tfevents
from stepscope.formats.phases import PhaseBlock
from stepscope.read.stream import Stream
from stepscope.records import Flag, Loader, NonFinite, Parameter, Scalar, TensorStats, Update
from stepscope.rules import LossSpike, default_rules
from stepscope.rules.diagnosis import Diagnosis, in_order
from stepscope.rules.skimming import skims
from stepscope.rules.speed.stretches import StepsRule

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
    return records, PhaseBlock(
        steps, ends, steps % 7 == 0, steps > 4, counts, codes, seconds.ravel()
    )


def store(folder, records, phases):
    name = layout.new_writer(0, 0)
    files = {
        layout.manifest_path(name): manifest.encode(manifest.Manifest(0, 0, 0, 0, "finished")),
        layout.tables_path(name, 0): tables.encode([*records, phases]),
        layout.events_path(name, 0, started=0): tfevents.encode(records),
    }
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    run = stepscope.load(folder)._contents
    return partial(Stream, run, 0, run.measured()[0])


def state_of(value):
    """All that a rule remembers, in a form that compares by value."""
    if isinstance(value, StepsRule):
        value = copy.deepcopy(value)
        return value._count, value._said, value._hand_over().tolist()
    if isinstance(value, np.ndarray | np.generic):
        return state_of(value.tolist())
    if isinstance(value, float | int | str | set | None) or hasattr(type(value), "__members__"):
        return value if value == value else "nan"
    if isinstance(value, dict):
        return {key: state_of(each) for key, each in value.items()}
    if hasattr(value, "__iter__"):
        return [*map(state_of, value)]
    return state_of(value.__getstate__())


def fail(rule, why):
    pytest.fail(f"{rule}: {why}")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_skimming_leaves_the_same_findings_and_the_same_state(tmp_path, mishap, seed):
    records, phases = invent(mishap, seed)
    rules = [[rule for rule in default_rules() if skims(rule)] for _ in range(2)]
    live, skimmed = (Diagnosis(each, fail) for each in rules)
    expected = live.observe(heapq.merge(records, phases, key=attrgetter("wall_time")))
    found = skimmed.replay(store(tmp_path, records, phases))
    for one, other in zip(*rules, strict=True):
        assert state_of(one) == state_of(other), one.name
    assert in_order(found + skimmed.finish()) == in_order(expected + live.finish())


def test_few_records_of_a_healthy_run_are_observed_one_by_one(tmp_path, monkeypatch):
    observed, rules = Counter(), [rule for rule in default_rules() if skims(rule)]
    for rule in rules:

        def observe(record, name=rule.name, observe=rule.observe):
            observed[name] += 1
            return observe(record)

        monkeypatch.setattr(rule, "observe", observe)
    Diagnosis(rules, fail).replay(store(tmp_path, *invent("none", 0)))
    assert max(observed.values()) < STEPS / 2


def test_a_subclass_of_a_rule_that_skims_is_shown_every_record(tmp_path):
    seen = []

    class Mine(LossSpike):
        def observe(self, record):
            seen.append(record)
            return super().observe(record)

    records, phases = invent("none", 0)
    Diagnosis([Mine()], fail).replay(store(tmp_path, records, phases))
    assert seen == [record for record in records if isinstance(record, Scalar)]

import math
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepscope
from stepscope.record.summary import summarize
from tests.helpers import free_port, not_measured, points, problems, script_command

AWKWARD = {
    "ordinary": np.random.default_rng(0).normal(3, 2, 1000),
    "far from zero": 1000 + np.arange(64) / 8,
    "huge": [-3e38, 0, 1e37],
    "tiny": [1e-20, 3e-20],
    "constant": [2, 2],
    "broken": [1, 0, math.nan, math.inf, 4],
    "all broken": [math.nan, -math.inf],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_statistics_are_numpys(tmp_path, name):
    values = np.array(AWKWARD[name], np.float32)
    with stepscope.start(tmp_path, rules=[]) as recorder:
        recorder.log_update({"w": jnp.array(values)})
    ((_, row),) = stepscope.load(tmp_path).stats().iterrows()
    expected = summarize(values)
    assert (row["nan_count"], row["inf_count"], row["histogram"]) == (*expected[1:3], expected[-1])
    np.testing.assert_allclose(list(row[["min", "max", "mean", "std"]]), expected[4:8], rtol=1e-5)
    if name != "tiny":
        np.testing.assert_allclose(row["norm"], np.linalg.norm(values.astype(float)), rtol=1e-5)


def test_a_layer_frozen_by_optax_is_no_alarm_and_other_leaves_are_passed_over(tmp_path):
    params = {"frozen": {"w": jnp.ones(3)}, "layers": [{"w": jnp.ones(3, jnp.bfloat16)}]}
    labels = {"frozen": "off", "layers": "on"}
    optimizer = optax.multi_transform({"off": optax.set_to_zero(), "on": optax.sgd(0.01)}, labels)
    state = optimizer.init(params)
    with stepscope.start(tmp_path, collections="weights") as recorder:
        for _ in range(40):
            gradients = jax.grad(lambda p: (p["frozen"]["w"] * p["layers"][0]["w"]).sum())(params)
            updates, state = optimizer.update(gradients, state)
            params = optax.apply_updates(params, updates)
            recorder.log_update({**params, "count": jnp.int32(1), "act": jnp.tanh}, gradients)
    run = stepscope.load(tmp_path)
    assert set(run.stats()["tag"]) == {"frozen.w", "layers.0.w"}
    assert run.tensor("weights/layers.0.w", 0).dtype == jnp.bfloat16
    assert problems(tmp_path) == []


def test_evaluation_advances_nothing_and_a_donated_number_is_kept(tmp_path):
    double = jax.jit(lambda value: 2 * value, donate_argnums=0)
    value = jnp.float32(1)
    with stepscope.start(tmp_path) as recorder:
        for _ in range(3):
            recorder.log_update([jnp.ones(2)], [jnp.ones(2)])
            recorder.log({"value": value})
            recorder.log({"eval": 1})
            recorder.log({"eval": 2})
            value = double(value)
    assert points(tmp_path, "value") == [(0, 1), (1, 2), (2, 4)]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda r: jax.jit(r.log_update)({"w": jnp.ones(2)}), "called inside jit"),
        (lambda r: r.log_update({"w": jnp.ones(2)}, {"v": jnp.ones(2)}), "gradient v but no"),
        (lambda r: r.log_update({"name": "text"}), "no arrays"),
        (lambda r: r.log({"loss": jnp.ones(2)}), "is not a number"),
    ],
)
def test_a_mistake_is_explained_and_does_not_raise(tmp_path, call, cause):
    with stepscope.start(tmp_path) as recorder:
        call(recorder)
    assert cause in not_measured(tmp_path)


def test_each_process_is_a_rank_of_one_run(tmp_path):
    code = """
        import sys, jax, jax.numpy as jnp, stepscope
        jax.config.update("jax_cpu_collectives_implementation", None)
        _, uri, address, rank = sys.argv
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
        with stepscope.start(uri) as recorder:
            recorder.log_update({"w": jnp.full(4, 1.0 + int(rank))})
            recorder.log({"loss": int(rank)})
    """
    address = f"127.0.0.1:{free_port()}"
    ranks = [subprocess.Popen(script_command(code, tmp_path, address, rank)) for rank in (0, 1)]
    assert [process.wait(120) for process in ranks] == [0, 0]
    run = stepscope.load(tmp_path)
    assert [list(run.stats(rank=rank)["norm"]) for rank in (0, 1)] == [[2], [4]]
    assert points(tmp_path) == [(0, 0)]

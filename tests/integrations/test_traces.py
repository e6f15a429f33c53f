"""What JAX's and TensorFlow's own profilers write."""

import time

import pytest

import stepscope
from tests.traces import figures

STEPS = 3


def test_jax_operators_are_the_same_in_its_json_and_its_xspace(tmp_path):
    import jax

    step, x = jax.jit(lambda x: jax.numpy.sin(x @ x)), jax.numpy.ones((512, 512))
    step(x).block_until_ready()
    began = time.time()
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        for _ in range(STEPS):
            step(x).block_until_ready()
    trace = stepscope.read_trace(tmp_path)
    assert (trace.uri.endswith(".xplane.pb"), trace.notes) == (True, [])
    assert trace.spans().start_us.between(began * 1e6, time.time() * 1e6).all()
    found = figures(trace.operators())
    assert {count for count, _, _ in found.values()} == {STEPS}
    (exported,) = tmp_path.rglob("*.trace.json.gz")
    for name, expected in figures(stepscope.read_trace(exported).operators()).items():
        assert found.pop(name) == pytest.approx(expected, abs=0.01)
    assert found == {}


def test_tensorflows_operators_are_counted_by_type(tmp_path):
    import tensorflow as tf

    step, x = tf.function(lambda x: tf.sin(x @ x) @ x), tf.random.normal((512, 512))
    step(x)
    began = time.time()
    with tf.profiler.experimental.Profile(str(tmp_path)):
        for _ in range(STEPS):
            step(x)
    trace = stepscope.read_trace(tmp_path)
    assert trace.spans().start_us.between(began * 1e6, time.time() * 1e6).all()
    counts = {name: count for name, (count, _, _) in figures(trace.operators()).items()}
    assert sum(count for name, count in counts.items() if name.endswith("MatMul")) == 2 * STEPS
    assert counts["Sin"] == STEPS

"""Watch a JAX job's curves and profile on Vertex AI TensorBoard while it runs.

Usage: python vertex_jax_profile.py PROJECT LOCATION INSTANCE EXPERIMENT
"""

import sys

import jax
import jax.numpy as jnp

import stepscope

LOGDIR = "runs/vertex"


def loss_of(weights, inputs):
    return jnp.mean((jnp.tanh(inputs @ weights) - jnp.tanh(inputs[:, ::-1])) ** 2)


@jax.jit
def train_step(weights, key):
    loss, gradient = jax.value_and_grad(loss_of)(weights, jax.random.normal(key, (128, 64)))
    return weights - 2 * gradient, loss


weights = jnp.zeros((64, 64))
with stepscope.vertex.upload(LOGDIR, *sys.argv[1:]) as upload, stepscope.start(LOGDIR) as recorder:
    print("Watch it at", upload.url)
    for step, key in enumerate(jax.random.split(jax.random.key(0), 200)):
        if step == 100:
            jax.profiler.start_trace(LOGDIR)
        weights, loss = train_step(weights, key)
        recorder.log({"loss": loss}, step)
        if step == 110:
            loss.block_until_ready()
            jax.profiler.stop_trace()

print(f"Uploaded {upload.points} points and {upload.files} files.")

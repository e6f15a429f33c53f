"""Record a JAX loop."""

import jax
import jax.numpy as jnp
import optax

import stepscope

first, second, *batches = jax.random.split(jax.random.key(0), 202)
params = {
    "hidden": {"kernel": jax.random.normal(first, (16, 64)) / 4, "bias": jnp.zeros(64)},
    "head": {"kernel": jax.random.normal(second, (64,)) / 8},
}
optimizer = optax.adam(1e-2)
state = optimizer.init(params)


def loss_of(params, inputs):
    hidden = jax.nn.relu(inputs @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return jnp.mean((hidden @ params["head"]["kernel"] - jnp.sin(inputs).sum(axis=1)) ** 2)


@jax.jit
def train_step(params, state, key):
    loss, gradients = jax.value_and_grad(loss_of)(params, jax.random.normal(key, (64, 16)))
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss, stepscope.norms(gradients)


with stepscope.start("runs/jax") as recorder:
    for key in batches:
        params, state, loss, norms = train_step(params, state, key)
        recorder.log_update(params, norms)
        recorder.log({"loss": loss})

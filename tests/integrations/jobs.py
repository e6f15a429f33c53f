"""The problem in each framework, as its users would write it.

A job takes the run's URI, or ``None`` to train unrecorded, and returns the final weights.
"""

import tempfile
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn

import stepscope
from tests.integrations.problem import BATCH, INITIAL, RATE

TAGS = ["hidden.kernel", "hidden.bias", "head.kernel", "head.bias"]


def recording(uri, options):
    return stepscope.start(uri, **options) if uri else nullcontext()


def callbacks(name, uri, options):
    return [getattr(stepscope.callbacks, name)(uri, **options)] if uri else []


class Dense(nn.Module):
    def __init__(self, kernel, bias):
        super().__init__()
        self.kernel, self.bias = (nn.Parameter(torch.tensor(each)) for each in (kernel, bias))

    def forward(self, inputs):
        return inputs @ self.kernel + self.bias


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = Dense(*INITIAL[:2]), Dense(*INITIAL[2:])

    def forward(self, inputs, labels):
        return {"loss": (self.head(self.hidden(inputs).tanh()) - labels).square().mean()}

    def arrays(self):
        return [each.detach().numpy() for each in self.parameters()]


def pytorch(problem, uri, **options):
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    with recording(uri, options) as recorder:
        if recorder:
            recorder.watch(model, optimizer)
        for batch in problem.batches():
            optimizer.zero_grad()
            (loss := model(*map(torch.tensor, batch))["loss"]).backward()
            optimizer.step()
            if recorder:
                recorder.log({"loss": loss})
    return model.arrays()


def lightning_module():
    import lightning as L

    class Module(L.LightningModule, Network):
        forward = Network.forward

        def training_step(self, batch):
            return self(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    return Module


def lightning_trainer(callbacks, **options):
    import lightning as L

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 1, "enable_checkpointing": False, "accelerator": "cpu"}
    return L.Trainer(callbacks=callbacks, **quiet, **defaults | options)


def loader(problem, batch=BATCH):
    return torch.utils.data.DataLoader(list(zip(*problem.rows(), strict=True)), batch)


def lightning(problem, uri, parts=1, **options):
    model = lightning_module()()
    trainer = lightning_trainer(callbacks("Lightning", uri, options), accumulate_grad_batches=parts)
    trainer.fit(model, loader(problem, BATCH // parts))
    return model.arrays()


def transformers(problem, uri, parts=1, **options):
    from transformers import Trainer, TrainingArguments

    model = Network()
    rows = [{"inputs": x, "labels": y} for x, y in zip(*problem.rows(), strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH // parts,
            gradient_accumulation_steps=parts,
            optim="sgd",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        hooks = callbacks("Transformers", uri, options)
        Trainer(model, arguments, train_dataset=rows, callbacks=hooks).train()
    return model.arrays()


def keras_model():
    import keras

    inputs = keras.Input((4,))
    hidden = keras.layers.Dense(6, "tanh", name="hidden")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(1, name="head")(hidden))
    model.set_weights(INITIAL)
    return model


def keras_fit(problem, uri, parts=1, compiling=None, **options):
    import keras

    model = keras_model()
    optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=parts if parts > 1 else None)
    model.compile(optimizer, "mse", **compiling or {})
    hooks = callbacks("Keras", uri, options)
    model.fit(*problem.rows(), BATCH // parts, shuffle=False, verbose=0, callbacks=hooks)
    return model.get_weights()


def gradient_tape(problem, uri, compiled=False, **options):
    import keras
    import tensorflow as tf

    model, optimizer = keras_model(), keras.optimizers.SGD(RATE)

    def step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(inputs) - targets) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)
        return loss, stepscope.norms(gradients) if compiled and uri else gradients

    step = tf.function(step) if compiled else step
    with recording(uri, options) as recorder:
        for batch in problem.batches():
            loss, gradients = step(*batch)
            if recorder:
                recorder.log_update(model, gradients)
                recorder.log({"loss": loss})
    return model.get_weights()


def jax_loop(problem, uri, reduced=False, **options):
    import jax
    import jax.numpy as jnp

    def loss_of(params, inputs, targets):
        hidden, head = params["params"]["hidden"], params["params"]["head"]
        outputs = jnp.tanh(inputs @ hidden["kernel"] + hidden["bias"]) @ head["kernel"]
        return jnp.mean((outputs + head["bias"] - targets) ** 2)

    @partial(jax.jit, donate_argnums=0)
    def step(params, batch):
        loss, gradients = jax.value_and_grad(loss_of)(params, *batch)
        params = jax.tree.map(lambda weight, gradient: weight - RATE * gradient, params, gradients)
        return params, loss, stepscope.norms(gradients) if reduced and uri else gradients

    w1, b1, w2, b2 = map(jnp.array, INITIAL)
    params = {"params": {"hidden": {"kernel": w1, "bias": b1}, "head": {"kernel": w2, "bias": b2}}}
    with recording(uri, options) as recorder:
        for batch in problem.batches():
            params, loss, gradients = step(params, batch)
            if recorder:
                recorder.log_update(params, gradients)
                recorder.log({"loss": loss})
    return [np.asarray(params["params"][tag.split(".")[0]][tag.split(".")[1]]) for tag in TAGS]


WHOLE = {
    "pytorch": pytorch,
    "lightning": lightning,
    "lightning, accumulating": partial(lightning, parts=2),
    "transformers": transformers,
    "transformers, accumulating": partial(transformers, parts=2),
    "keras": keras_fit,
    "keras, accumulating": partial(keras_fit, parts=2),
    "keras, eager": partial(keras_fit, compiling={"run_eagerly": True}),
    "keras, XLA": partial(keras_fit, compiling={"jit_compile": True}),
    "tape": gradient_tape,
    "jax": jax_loop,
}
"""The jobs in which gradients can be seen whole."""
ALL = WHOLE | {
    "tape, reduced in tf.function": partial(gradient_tape, compiled=True),
    "jax, reduced in jit": partial(jax_loop, reduced=True),
}

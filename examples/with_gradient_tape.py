"""Record a TensorFlow loop of your own."""

import keras
import tensorflow as tf

import stepscope

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam(1e-2)


@tf.function
def train_step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(inputs) - targets) ** 2)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply(gradients, model.trainable_variables)
    return loss, gradients


with stepscope.start("runs/gradient_tape") as recorder:
    for _ in range(200):
        inputs = tf.random.normal((64, 16))
        loss, gradients = train_step(inputs, tf.reduce_sum(tf.sin(inputs), 1, keepdims=True))
        recorder.log_update(model, gradients)
        recorder.log({"loss": loss})

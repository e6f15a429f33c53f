"""Record Keras's fit."""

import keras
import numpy as np

import stepscope

keras.utils.set_random_seed(0)
inputs = np.random.normal(size=(2048, 16))
targets = np.sin(inputs).sum(axis=1)
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(1e-2), "mse")

callback = stepscope.callbacks.Keras("runs/keras")
model.fit(inputs, targets, epochs=3, validation_split=0.2, callbacks=[callback])

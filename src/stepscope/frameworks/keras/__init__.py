"""Keras 3. Weights are read on any backend, and the gradients inside ``fit`` on TensorFlow."""

"""Keras 3 on JAX, with metrix's values in the logs of `model.fit`.

    KERAS_BACKEND=jax python examples/keras_fit.py

It needs keras and scikit-learn, whose copy of the UCI handwritten digits it trains on.
"""

import jax
import keras
import numpy as np
from sklearn.datasets import load_digits

import metrix

TRAINING_ROWS = 1200


class Metrix(keras.metrics.Metric):
    """A metrix metric as a Keras one. Its state lies in Keras variables, on the device."""

    def __init__(self, metric):
        super().__init__(name="metrix")
        self.metric = metrix.create(metric)
        leaves, structure = jax.tree.flatten(self.metric.init())
        self.unflatten = structure.unflatten
        self.leaves = [self.add_variable(x.shape, "zeros", x.dtype.name) for x in leaves]
        self.reset_state()

    def reset_state(self):
        self._store(self.metric.init())

    def update_state(self, y_true, y_pred, sample_weight=None):
        self._store(self.metric.accumulate(self._load(), y_true, y_pred, weight=sample_weight))

    def result(self):
        # Keras asks inside its jitted step, and metrix works values out on the host, in float64.
        def compute(state):
            return jax.tree.map(np.float32, self.metric.compute(state))

        with jax.ensure_compile_time_eval():
            shapes = compute(self.metric.init())
        return jax.pure_callback(compute, shapes, self._load())

    def _load(self):
        return self.unflatten([variable.value for variable in self.leaves])

    def _store(self, state):
        for variable, leaf in zip(self.leaves, jax.tree.leaves(state), strict=True):
            variable.assign(leaf)


def main():
    keras.utils.set_random_seed(0)
    pictures, labels = load_digits(return_X_y=True)
    labels = labels.astype(np.int32)
    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10)])
    model.compile(
        keras.optimizers.Adam(0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[Metrix(["accuracy", metrix.TopKAccuracy(3), metrix.Perplexity(from_logits=True)])],
    )
    history = model.fit(
        pictures[:TRAINING_ROWS] / 16,
        labels[:TRAINING_ROWS],
        validation_data=(pictures[TRAINING_ROWS:] / 16, labels[TRAINING_ROWS:]),
        epochs=3,
        verbose=2,
    )
    return model, history.history


if __name__ == "__main__":
    main()

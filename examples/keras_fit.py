"""Keras 3 on JAX, with metrix's values in the logs of `model.fit`.

    KERAS_BACKEND=jax python examples/keras_fit.py

It needs keras and scikit-learn, whose copy of the UCI handwritten digits it trains on.
"""

import keras
from sklearn.datasets import load_digits

import metrix
from metrix.integrations.keras import KerasMetric

TRAINING_ROWS = 1200


def main():
    keras.utils.set_random_seed(0)
    pictures, labels = load_digits(return_X_y=True)
    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10)])
    metrics = ["accuracy", metrix.TopKAccuracy(3), metrix.Perplexity(from_logits=True)]
    model.compile(
        keras.optimizers.Adam(0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[KerasMetric(metrics)],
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

"""Equinox, with a whole evaluation in one `lax.scan`.

    python examples/equinox_scan.py

It needs equinox, optax and scikit-learn, whose copy of the UCI handwritten digits it trains on.
"""

import equinox as eqx
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import metrix

BATCH_SIZE, TRAINING_ROWS = 64, 1200

metric = metrix.create(["accuracy", metrix.TopKAccuracy(3), metrix.CrossEntropy(from_logits=True)])


@eqx.filter_jit
def evaluate(model, batches):
    """The metric's state after all the batches, in one call to the device."""

    def add_batch(state, batch):
        pictures, labels, mask = batch
        return metric.accumulate(state, labels, jax.vmap(model)(pictures), mask=mask), None

    return jax.lax.scan(add_batch, metric.init(), batches)[0]


def stacked(pictures, labels):
    """(pictures, labels, mask), padded to whole batches, which lie along the first axis."""
    padded, mask = metrix.pad_batch((pictures, labels), BATCH_SIZE)
    return [x.reshape(-1, BATCH_SIZE, *x.shape[1:]) for x in (*padded, mask)]


def train(pictures, labels):
    model, optimizer = eqx.nn.MLP(64, 10, 64, depth=1, key=jax.random.key(0)), optax.adam(0.01)

    def loss(model):
        logits = jax.vmap(model)(pictures)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @eqx.filter_jit
    def step(model, state):
        updates, state = optimizer.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for _ in range(100):
        model, state = step(model, state)
    return model


def main():
    pictures, labels = load_digits(return_X_y=True)
    pictures = (pictures / 16).astype(np.float32)
    model = train(pictures[:TRAINING_ROWS], labels[:TRAINING_ROWS])
    state = evaluate(model, stacked(pictures[TRAINING_ROWS:], labels[TRAINING_ROWS:]))
    values = metric.compute(state)
    print(values)
    return model, values


if __name__ == "__main__":
    main()

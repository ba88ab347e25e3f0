"""Flax NNX and optax, data-parallel, with the metric's state carried inside the jitted step.

    python examples/flax_nnx.py
    JAX_NUM_CPU_DEVICES=4 python examples/flax_nnx.py    # several devices without an accelerator

It needs flax, optax and scikit-learn, whose copy of the UCI handwritten digits it trains on.
"""

import logging

import jax
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import metrix
from metrix.callbacks import BatchEndParam, Speedometer

BATCH_SIZE, WINDOW, EPOCHS = 64, 10, 3

metric = metrix.Collection(accuracy=metrix.Accuracy(), loss=metrix.Mean(), grad_norm=metrix.Max())


@nnx.jit
def train_step(model, optimizer, state, pictures, labels, mask):
    def loss(model):
        logits = model(pictures)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(where=mask), (logits, losses)

    gradients, (logits, losses) = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    # The rows are spread over the devices, and jit gathers their totals. No collective is needed.
    norm = optax.tree.norm(gradients)
    return metric.accumulate(state, labels, logits, mask=mask, loss=losses, grad_norm=norm)


def sharded_batches(mesh):
    """Batches of (pictures, labels, mask). The last is padded, so that it splits evenly too."""
    pictures, labels = load_digits(return_X_y=True)
    for start in range(0, len(labels), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        batch, mask = metrix.pad_batch((pictures[rows] / 16, labels[rows]), BATCH_SIZE)
        yield jax.device_put((*batch, mask), NamedSharding(mesh, PartitionSpec("data")))


def train(learning_rate=0.01):
    mesh = Mesh(jax.devices(), "data")
    everywhere = NamedSharding(mesh, PartitionSpec())
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(learning_rate), wrt=nnx.Param)
    nnx.update((model, optimizer), jax.device_put(nnx.state((model, optimizer)), everywhere))

    batches = list(sharded_batches(mesh))
    speedometer = Speedometer(BATCH_SIZE, WINDOW)
    state = empty = jax.device_put(metric.init(), everywhere)
    for epoch in range(EPOCHS):
        metric.reset()
        for nbatch, batch in enumerate(batches):
            state = train_step(model, optimizer, state, *batch)
            if nbatch % WINDOW == 0 or nbatch == len(batches) - 1:
                metric.merge_state(state)
                state = empty
            speedometer(BatchEndParam(epoch, nbatch, metric))
        print(f"epoch {epoch}: {metric.result()}")
    return model, metric


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("metrix").setLevel(logging.INFO)
    train()

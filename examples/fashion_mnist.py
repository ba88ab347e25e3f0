"""Trains a small Flax CNN on Fashion-MNIST, and quantizes it with each range method.

    python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist

The folder holds the four .gz files of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), where
Debian's dataset-fashion-mnist package puts them. It needs flax and optax.
"""

import argparse
import functools
import gzip
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import metrix
from metrix import quant

BATCH_SIZE = 100


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        for channels in (16, 32):
            x = nn.max_pool(nn.relu(nn.Conv(channels, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


def read_batches(folder, split):
    """The "train" or "t10k" split, as a list of (pictures, labels)."""

    def read(kind, header):
        content = gzip.decompress(Path(folder, f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    pictures = read("images-idx3", 16).reshape(-1, BATCH_SIZE, 28, 28, 1) / np.float32(255)
    return list(zip(pictures, read("labels-idx1", 8).reshape(-1, BATCH_SIZE), strict=True))


def train(batches, epochs=2):
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, epochs * len(batches)))

    def loss(variables, pictures, labels):
        logits = CNN().apply(variables, pictures)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(variables, state, pictures, labels):
        updates, state = optimizer.update(jax.grad(loss)(variables, pictures, labels), state)
        return optax.apply_updates(variables, updates), state

    variables = CNN().init(jax.random.key(0), batches[0][0])
    state = optimizer.init(variables)
    for pictures, labels in batches * epochs:
        variables, state = step(variables, state, pictures, labels)
    return functools.partial(CNN().apply, variables)


def compare_methods(folder):
    """Each method's report on the test split, calibrated on 1,000 training pictures."""
    training, test = read_batches(folder, "train"), read_batches(folder, "t10k")
    model = train(training)
    stats = quant.collect_statistics(model, training[:10])
    for method in ("minmax", "percentile", "entropy", "mse"):
        int8 = quant.quantize_model(model, stats, method=method)
        yield method, metrix.compare(model, int8, test, "accuracy")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder of Fashion-MNIST's .gz files")
    for method, report in compare_methods(parser.parse_args().folder):
        accuracy = report.metrics["accuracy"]
        print(
            f"{method:<10}  float {accuracy.baseline:.2%}  int8 {accuracy.candidate:.2%}  "
            f"within 0.2 points: {report.verdict(max_drop=0.002)}"
        )


if __name__ == "__main__":
    main()

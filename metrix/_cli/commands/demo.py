"""Trains a small network on handwritten digits, and asks whether INT8 is as good as FP32."""

import functools
import gzip
import itertools
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import metrix
from metrix import quant
from metrix._util.typing import AnyArray, Value

WIDTHS = {"hidden1": (64, 128), "hidden2": (128, 64), "output": (64, 10)}
TRAINING_ROWS, BATCH_SIZE = 1000, 50
EPOCHS, WINDOW, LEARNING_RATE = 4, 10, 0.3
MAX_DROP, MAX_DIVERGENCE = 0.01, 0.01

Params: TypeAlias = dict[str, dict[str, AnyArray]]
DigitBatches: TypeAlias = list[tuple[NDArray[np.float32], NDArray[np.int32]]]


def run() -> None:
    training, held_out = load_digits()
    print("Handwritten digits by E. Alpaydin and C. Kaynak (UCI repository, CC BY 4.0)")
    print(
        f"\n1. Train on {TRAINING_ROWS:,} rows. One metric gives both the window and the epoch.\n"
    )
    params = train(training)
    model = functools.partial(network, params)

    print("\n2. Score the held-out rows, with FP32 weights and with INT8 weights.\n")
    for name, weights in (("FP32", params), ("INT8", with_int8_weights(params))):
        result = metrix.score(jax.jit(functools.partial(network, weights)), held_out)
        print(f"{name} weights  {show(result.metrics)}  on {result.num_examples} rows")

    print("\n3. Calibrate on training rows, and let metrix choose each layer's form.\n")
    stats = quant.collect_statistics(model, training[:5])
    int8 = quant.quantize_model(model, stats)
    print(int8)

    print("\n4. Compare FP32 (baseline) with INT8 (candidate) on the held-out rows.\n")
    metrics = ["accuracy", metrix.TopKAccuracy(top_k=5), metrix.CrossEntropy(from_logits=True)]
    report = metrix.compare(model, int8, held_out, metrics)
    verdict = report.verdict(max_drop=MAX_DROP)
    print(f"{report}\n\n{verdict}: {verdict.reason}")

    print(f"\n5. Find the smallest model whose KL divergence is at most {MAX_DIVERGENCE}.\n")
    tuned, report = quant.tune(
        model, stats, held_out, max_drop=MAX_DIVERGENCE, metric="kl_divergence", progress=False
    )
    print(f"{tuned}\n\n{report}")


def load_digits() -> tuple[DigitBatches, DigitBatches]:
    """Shuffled batches to train on, and others to hold out."""
    packed = resources.files("metrix._cli").joinpath("data/digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).splitlines(), np.int32, delimiter=",")
    table = np.random.default_rng(0).permutation(table)
    parts = np.split(table, range(BATCH_SIZE, len(table), BATCH_SIZE))
    batches = [((part[:, :-1] / 16).astype(np.float32), part[:, -1]) for part in parts]
    return batches[: TRAINING_ROWS // BATCH_SIZE], batches[TRAINING_ROWS // BATCH_SIZE :]


def network(params: Params, x: Array) -> Array:
    for name in WIDTHS:
        x = x @ params[name]["weight"] + params[name]["bias"]
        x = x if name == "output" else jax.nn.relu(x)
    return x


def train(batches: DigitBatches) -> Params:
    rng = np.random.default_rng(0)
    params: Params = {
        name: {
            "weight": rng.normal(0, np.sqrt(2 / shape[0]), shape).astype(np.float32),
            "bias": np.zeros(shape[1], np.float32),
        }
        for name, shape in WIDTHS.items()
    }
    metric = metrix.create(["accuracy", metrix.CrossEntropy(from_logits=True)])
    for epoch in range(1, EPOCHS + 1):
        metric.reset()
        for done, (pixels, labels) in enumerate(batches, 1):
            params, logits = step(params, pixels, labels, LEARNING_RATE / epoch)
            metric.update(labels, logits)
            if done % WINDOW == 0:
                window = f"batches {done - WINDOW + 1}-{done}"
                print(f"epoch {epoch}  {window:<14} {show(metric.get_name_value())}")
                metric.reset_local()
        print(f"epoch {epoch}  {'whole epoch':<14} {show(metric.get_global_name_value())}")
    return params


@jax.jit
def step(params: Params, pixels: Array, labels: Array, rate: float) -> tuple[Params, Array]:
    def loss(params: Params) -> tuple[Array, Array]:
        logits = network(params, pixels)
        return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean(), logits

    gradients, logits = jax.grad(loss, has_aux=True)(params)
    return jax.tree.map(lambda value, slope: value - rate * slope, params, gradients), logits


def with_int8_weights(params: Params) -> Params:
    """Each weight rounded to int8 and back, with a scale for each output channel."""

    def rounded(weight: NDArray[np.float32]) -> Array:
        scale, _ = quant.qparams(weight.min(axis=0), weight.max(axis=0), symmetric=True)
        return quant.dequantize(quant.quantize(weight, scale, axis=1), scale, axis=1)

    return {name: it | {"weight": rounded(np.asarray(it["weight"]))} for name, it in params.items()}


def show(values: Mapping[str, Value] | Iterable[tuple[str, Value]]) -> str:
    return "  ".join(itertools.starmap("{} {:.4f}".format, dict(values).items()))

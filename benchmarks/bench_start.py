"""Cold start: the import, and then the first update and read, each in a fresh process."""

import statistics
import subprocess
import sys

from benchmarks.harness import print_table

SCRIPT = """
import time
import numpy as np
rng = np.random.default_rng(0)
labels, scores = rng.integers(1000, size=208), rng.standard_normal((208, 1000), "f4")
y, guess = rng.standard_normal((2, 65536), "f4")
start = time.perf_counter()
{}
imported = time.perf_counter()
{}
print(imported - start, time.perf_counter() - imported)
"""
PLAIN_THREE = """
@jax.jit
def update(totals, labels, scores):
    own = jnp.take_along_axis(scores, labels[:, None], -1)
    rank, loss = (scores > own).sum(-1), jax.nn.logsumexp(scores, -1) - own[:, 0]
    return totals + jnp.stack([(rank < 1).sum(), (rank < 5).sum(), loss.sum(), len(labels)])
totals = np.asarray(update(np.zeros(4, "f4"), labels, scores))
totals[:3] / totals[3]
"""
PLAIN_FOUR = """
@jax.jit
def update(totals, y, guess):
    terms = abs(y - guess), (y - guess) ** 2, y, guess, y * y, guess * guess, y * guess
    return totals + jnp.stack([term.sum() for term in terms])
mae, mse, a, b, aa, bb, ab = np.asarray(update(np.zeros(7, "f4"), y, guess)) / len(y)
1 - mse / (aa - a * a), (ab - a * b) / ((aa - a * a) * (bb - b * b)) ** 0.5
"""
THREE, FOUR = "top-1, top-5 and cross-entropy", "MAE, MSE, R2 and Pearson"
JAX, FEED = "import jax, jax.numpy as jnp", "; m.update(labels, scores); m.get()"
TORCH_FEED = "; m.update(torch.from_numpy(scores), torch.from_numpy(labels)); m.compute()"
CONTENDERS = {
    f"plain JAX, {THREE}": (JAX, PLAIN_THREE),
    f"metrix, {THREE}": (
        "import metrix",
        "m = metrix.create(['acc', 'top_k_acc_5', metrix.CrossEntropy(from_logits=True)])" + FEED,
    ),
    f"plain JAX, {FOUR}": (JAX, PLAIN_FOUR),
    f"metrix, {FOUR}": (
        "import metrix",
        "m = metrix.create(['mae', 'mse', 'r2', 'pearsonr']); m.update(y, guess); m.get()",
    ),
    "metrix, top-5": ("import metrix", "m = metrix.TopKAccuracy(5)" + FEED),
    "torcheval, top-5": (
        "import torch, torcheval.metrics as te",
        "m = te.MulticlassAccuracy(k=5)" + TORCH_FEED,
    ),
}


def cold_seconds(names, rounds=3):
    """For each of these contenders, the median seconds of its import and of its first use."""
    times = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            command = [sys.executable, "-c", SCRIPT.format(*CONTENDERS[name])]
            times[name].append(map(float, subprocess.check_output(command).split()))
    return {n: [*map(statistics.median, zip(*runs, strict=True))] for n, runs in times.items()}


if __name__ == "__main__":
    print_table(
        "Cold start, seconds",
        ["", "Import", "First update and read"],
        ([name, *(f"{x:.2f}" for x in parts)] for name, parts in cold_seconds(CONTENDERS).items()),
    )

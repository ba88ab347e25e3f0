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
imported = time.perf_counter() - start
{}
start = time.perf_counter()
{}
print(imported, time.perf_counter() - start)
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
ON_DEVICE = """
import jax
given = jax.device_put((labels, scores, y, guess))
labels, scores, y, guess = jax.block_until_ready(given)
"""
# A stream that outlasts NumPy's route, or an array that is still being computed, waits for this.
COMPILED = ON_DEVICE + "metrix._engine.numpy_route.BUDGET = 0"
TABLE = """
classes, chances = rng.integers(10, size=10_000), rng.dirichlet(np.ones(10), 10_000)
guessed, yes, (a, b) = chances.argmax(1), classes % 2, rng.standard_normal((2, 10_000))
"""
SIX_IN_METRIX = """
metrix.evaluate("acc", classes, guessed), metrix.evaluate("top3", classes, chances)
metrix.evaluate("f1", classes, guessed, num_classes=10, average="macro")
metrix.evaluate("auroc", yes, a), metrix.evaluate("mse", a, b), metrix.evaluate("r2", a, b)
"""
SIX_IN_SKLEARN = """
sk.accuracy_score(classes, guessed), sk.top_k_accuracy_score(classes, chances, k=3)
sk.f1_score(classes, guessed, average="macro")
sk.roc_auc_score(yes, a), sk.mean_squared_error(a, b), sk.r2_score(a, b)
"""
THREE, FOUR = "top-1, top-5 and cross-entropy", "MAE, MSE, R2 and Pearson"
SIX = "six metrics of 10,000 rows"
JAX, FEED = "import jax, jax.numpy as jnp", "; m.update(labels, scores); m.get()"
TORCH_FEED = "; m.update(torch.from_numpy(scores), torch.from_numpy(labels)); m.compute()"
OUR_THREE = "m = metrix.create(['acc', 'top5', metrix.CrossEntropy(from_logits=True)])" + FEED
OUR_FOUR = "m = metrix.create(['mae', 'mse', 'r2', 'pearsonr']); m.update(y, guess); m.get()"
# Each has its imports, a preparation that is not timed, and its first use.
CONTENDERS = {
    f"scikit-learn, {SIX}": ("import sklearn.metrics as sk", TABLE, SIX_IN_SKLEARN),
    f"metrix, {SIX}": ("import metrix", TABLE, SIX_IN_METRIX),
    f"plain JAX, {THREE}": (JAX, ON_DEVICE, PLAIN_THREE),
    f"metrix, {THREE}": ("import metrix", ON_DEVICE, OUR_THREE),
    f"metrix, {THREE}, compiled": ("import metrix", COMPILED, OUR_THREE),
    f"plain JAX, {FOUR}": (JAX, ON_DEVICE, PLAIN_FOUR),
    f"metrix, {FOUR}": ("import metrix", ON_DEVICE, OUR_FOUR),
    f"metrix, {FOUR}, compiled": ("import metrix", COMPILED, OUR_FOUR),
    "torcheval, top-5": (
        "import torch, torcheval.metrics as te",
        "",
        "m = te.MulticlassAccuracy(k=5)" + TORCH_FEED,
    ),
    "metrix, top-5": ("import metrix", "", "m = metrix.TopKAccuracy(5)" + FEED),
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
        ([name, *(f"{x:.3f}" for x in parts)] for name, parts in cold_seconds(CONTENDERS).items()),
    )

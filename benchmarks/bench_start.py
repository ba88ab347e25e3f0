"""Cold start: the import, and then the first update and read, each in a fresh process."""

import statistics
import subprocess
import sys

from benchmarks.harness import print_table

SCRIPT = """
import time
import numpy as np
labels, scores = np.zeros(208, int), np.ones((208, 1000), "f4")
start = time.perf_counter()
{}
imported = time.perf_counter()
{}
print(imported - start, time.perf_counter() - imported)
"""
FEED = "; m.update(labels, scores); m.get()"
TORCH_FEED = "; m.update(torch.from_numpy(scores), torch.from_numpy(labels)); m.compute()"
CONTENDERS = {
    "JAX alone, one jitted sum": ("import jax", "jax.jit(lambda x: x.sum())(scores).item()"),
    "metrix, top-5": ("import metrix", "m = metrix.TopKAccuracy(5)" + FEED),
    "metrix, top-1, top-5 and cross-entropy": (
        "import metrix",
        "m = metrix.create(['acc', 'top_k_acc_5', metrix.CrossEntropy(from_logits=True)])" + FEED,
    ),
    "torcheval, top-5": (
        "import torch, torcheval.metrics as te",
        "m = te.MulticlassAccuracy(k=5)" + TORCH_FEED,
    ),
}


def main():
    times = {name: [] for name in CONTENDERS}
    for _ in range(3):
        for name, parts in CONTENDERS.items():
            output = subprocess.check_output([sys.executable, "-c", SCRIPT.format(*parts)])
            times[name].append(list(map(float, output.split())))
    rows = [
        [name, *(f"{statistics.median(part):.2f}" for part in zip(*runs, strict=True))]
        for name, runs in times.items()
    ]
    print_table("Cold start, seconds", ["", "Import", "First update and read"], rows)


if __name__ == "__main__":
    main()

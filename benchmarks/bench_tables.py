"""`metrix evaluate` of ten million rows of Parquet, beside pandas with scikit-learn."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np

from benchmarks.harness import print_table

PEER = """
import json, sys, pandas
from sklearn import metrics
frame = pandas.read_parquet(sys.argv[1])
pair = frame.truth, frame.guess
values = metrics.accuracy_score(*pair), metrics.f1_score(*pair, average="macro")
print(json.dumps({"metrics": dict(enumerate(values))}))
"""
ROWS = "SELECT hash(i) % 10 AS a, hash(i, 1) % 40 AS b FROM range(10000000) AS rows(i)"


def measured(*arguments):
    """The seconds and the peak megabytes of a fresh process, and the values that it prints."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        values = json.load(process.stdout)["metrics"].values()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1000
    return time.perf_counter() - start, peak, *values


def rows(path):
    flags = ["--label", "truth", "--pred", "guess", "--metrics", "acc,f1", "--json"]
    columns = "a::INT AS truth, if(b < 10, b, a)::INT AS guess"
    duckdb.sql(f"SELECT {columns} FROM ({ROWS})").write_parquet(path)
    commands = {"metrix": ["-m", "metrix", "evaluate", path, *flags], "pandas": ["-c", PEER, path]}
    runs = np.median([[measured(*each) for each in commands.values()] for _ in range(3)], axis=0)
    np.testing.assert_allclose(*runs[:, 2:])
    for name, (seconds, peak, *_) in zip(commands, runs, strict=True):
        yield name, f"{seconds:.1f}", f"{peak:,.0f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "rows.parquet"))
        print_table("Accuracy and macro F1", ["", "seconds", "peak MB"], rows(path))

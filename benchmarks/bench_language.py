"""metrix's own share of the time and the memory that judging SmolLM2 takes.

Give it the folder that examples/smollm2.py wrote: `python -m benchmarks.bench_language FOLDER`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import metrix
from benchmarks.harness import print_table
from metrix._models import Model, as_model

LENGTH, WINDOWS = 512, 6


class Timed(Model):
    gives_new_arrays = True

    def __init__(self, path):
        self._model, self.seconds = as_model(path), 0

    def __call__(self, inputs):
        start = time.perf_counter()
        outputs = self._model(inputs)
        self.seconds += time.perf_counter() - start
        return outputs

    def weight_bytes(self, inputs=None):
        return None


def shares(folder, text, record):
    baseline, candidate = (Timed(folder / f"{name}.gguf") for name in ("f32", "Q4_0"))
    batches = metrix.text_batches(text, folder / "f32.gguf", LENGTH)
    jobs = {
        "`record`": lambda n: metrix.record(baseline, batches, record, max_examples=n),
        "`compare` with the record": lambda n: metrix.compare(record, candidate, max_examples=n),
        "`compare` with the model": lambda n: metrix.compare(
            baseline, candidate, batches, max_examples=n
        ),
    }
    for name, job in jobs.items():
        job(2)  # This loads the models and compiles.
        baseline.seconds = candidate.seconds = 0
        start, report = time.perf_counter(), job(WINDOWS)
        models = baseline.seconds + candidate.seconds
        own = time.perf_counter() - start - models
        divergence = f"{report.kl_divergence:.4f}" if report else ""
        yield name, f"{models:.1f}", f"{own:.2f}", f"{own / models:.1%}", divergence


def peak_megabytes(*arguments):
    process = subprocess.Popen(
        [sys.executable, "-m", "metrix", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{usage.ru_maxrss / 1000:,.0f}"


def peaks(folder, text):
    for windows, candidates in ((3, 1), (30, 1), (3, 3)):
        models = [
            folder / f"{x}.gguf" for x in ("Q8_0", "Q4_0", "Q4_K_M", "Q8_0")[: candidates + 1]
        ]
        flags = "--data", text, "--length", 128, "--max-examples", windows
        yield f"{128 * windows:,}", candidates, peak_megabytes("compare", *models, *flags)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        print(__doc__)
        sys.exit()
    models = Path(sys.argv[1])
    lines = (models / "manual.jsonl").read_text().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text(
            " ".join(json.loads(x)["text"] for x in lines)
        )
        # A child's peak counts its parent's, so this comes before any model is loaded here.
        print_table("Memory", ["tokens", "candidates", "peak MB"], peaks(models, text))
        rows = shares(models, text, record := Path(scratch, "baseline.metrix"))
        print_table("Seconds", ["", "the models", "metrix", "share", "KL"], rows)
        print(f"\nThe record takes {record.stat().st_size / LENGTH / WINDOWS:.0f} bytes a token.")

"""Runs the benchmarks and the tests that bear on a GPU, and writes the figures to a file."""

import argparse
import contextlib
import importlib.util
import io
import subprocess
import sys
import time
from pathlib import Path

import jax

from benchmarks import gpu_figures

SECONDS = 460
# Each file of tests, and what it imports beside what they all do.
TESTS = {
    "tests/engine/test_tensors.py": ["torch", "sklearn"],
    "tests/kernels/test_scores.py": [],
    "tests/kernels/test_wide.py": [],
    "tests/accumulators/test_accumulators.py": [],
    "tests/metrics/test_numbers.py": ["sklearn"],
}


def run_tests(seconds):
    """Whether the tests passed, and a sentence that says what was run."""
    missing = {
        path: [
            name for name in ("pytest", "hypothesis", *own) if not importlib.util.find_spec(name)
        ]
        for path, own in TESTS.items()
    }
    left_out = "".join(f" {p} needs {', '.join(names)}." for p, names in missing.items() if names)
    if not (paths := [path for path in TESTS if not missing[path]]):
        return False, f"No test was run.{left_out}"
    try:
        status = subprocess.run([sys.executable, "-m", "pytest", "-q", *paths], timeout=seconds)
    except subprocess.TimeoutExpired:
        return False, f"The tests were stopped after {seconds:.0f} s.{left_out}"
    outcome = "failed" if status.returncode else "passed"
    return not status.returncode, f"The tests {outcome}: {', '.join(paths)}.{left_out}"


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu.md"), help="the file to write")
    parser.add_argument("--bandwidth", type=float, help="the memory's bandwidth, in GB/s")
    parser.add_argument("--rehearse", action="store_true", help="run small shapes on any device")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="when to stop the tests")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.rehearse:
        sys.exit(
            f"JAX has no GPU in {sys.executable}, so nothing was run. Install jax[cuda12] there, "
            "or name another Python: make gpu PYTHON=... Without a GPU, use make gpu-check."
        )

    cases = gpu_figures.CASES
    with contextlib.redirect_stdout(io.StringIO()) as figures:
        gpu_figures.report(
            [cases[0], ((64, 1000), "bfloat16")] if options.rehearse else cases, options.bandwidth
        )
    print(figures.getvalue(), flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(figures.getvalue())

    passed, summary = run_tests(max(1, options.seconds - (time.monotonic() - start)))
    options.out.write_text(f"{figures.getvalue()}\n{summary}\n")
    print(f"\n{summary}\nThe figures are in {options.out}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

"""Runs the named suites, or all of them, each in a process of its own."""

import argparse
import subprocess
import sys
from pathlib import Path

SUITES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
chosen = parser.parse_args().suites or SUITES
if unknown := set(chosen) - set(SUITES):
    parser.error(f"no suite named {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")

failed = [
    suite
    for suite in chosen
    if subprocess.run([sys.executable, "-m", f"benchmarks.bench_{suite}"], check=False).returncode
]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)

"""Times contenders in turns, so that a noisy machine slows them alike, and prints tables."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metrix._engine import numpy_route

# These are the times of long streams, so they start where NumPy has handed over to XLA.
numpy_route.BUDGET = 0


class Timing(NamedTuple):
    seconds: float
    result: Any


def race(contenders: Mapping[str, Callable[[], Any]], *, rounds: int = 5) -> dict[str, Timing]:
    """Each contender's median time and its result. One untimed call absorbs compilation.

    A contender must finish its work, the final read included, before it returns.
    """
    results = {name: run() for name, run in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.02)  # Lets the last contender's worker threads stop spinning.
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: Timing(statistics.median(times[name]), results[name]) for name in contenders}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    print(f"\n### {title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_added(title: str, seconds: Mapping[str, np.ndarray]) -> None:
    """Print what each loop adds to the first one's step, from their times in the same rounds."""
    rng, bare, rows = np.random.default_rng(0), next(iter(seconds.values())), []
    for name, times in seconds.items():
        added = times / bare - 1
        medians = np.median(rng.choice(added, (2000, len(added))), 1)
        low, high = np.quantile(medians, [0.025, 0.975])
        cost = f"{np.median(added):+.1%}", f"{low:+.1%} to {high:+.1%}"
        rows.append([name, f"{np.median(times) * 1e3:.2f}", *cost])
    print_table(title, ["loop", "ms per step", "added", "95% interval"], rows)

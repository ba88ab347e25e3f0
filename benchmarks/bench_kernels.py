"""The kernels against NumPy's plain read, a ratio that compares across releases of JAX."""

from functools import partial

import jax

from benchmarks.harness import print_table
from benchmarks.score_runs import plain_read, with_metrix
from benchmarks.streams import SHAPES, make_batches, on_device, per_batch

WORK = {"top-5": [5], "top-1, top-5 and cross-entropy": [1, 5, "ce"]}


def ratio(shape, work):
    batches = make_batches(shape)
    ours = partial(with_metrix, work=work), on_device(batches)
    times = per_batch({"ours": ours, "read": (plain_read, batches)}, rounds=9, unchecked=["read"])
    return f"{times['ours'] / times['read']:.1f}"


if __name__ == "__main__":
    print_table(
        f"JAX {jax.__version__}: time as a multiple of a plain read",
        ["", *SHAPES[1:]],
        ([name, *(ratio(shape, work) for shape in SHAPES[1:])] for name, work in WORK.items()),
    )

"""Each of the project's speed targets on a CPU, as a ratio beside its target.

Name some of `start`, `three`, `numpy`, `narrow`, `against_plain_jax`, `mse` and `quantize` to run
only those.
"""

import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torcheval.metrics

import metrix
from benchmarks import bench_start
from benchmarks.bench_catalogue import with_torch
from benchmarks.harness import print_table
from benchmarks.score_peers import PEERS
from benchmarks.score_runs import with_metrix, with_numpy
from benchmarks.streams import ROTATION, SHAPES, make_batches, on_device, per_batch, streaming
from benchmarks.tensors import as_tensors
from metrix import quant


def lead(title, target, ours, peers):
    """A row for metrix's speed as a multiple of the fastest peer's."""
    times = per_batch({"metrix": ours, **peers})
    peer = min(peers, key=times.get)
    ratio = times[peer] / times["metrix"]
    both = (f"{times[name]:,.1f} µs" for name in ("metrix", peer))
    return [title, peer, *both, f"{ratio:.2f}", f"{target}", "yes" if ratio >= target else "no"]


def with_peers(names, batches, work):
    given = {name: on_device(batches) if name == "CLU" else as_tensors(batches) for name in names}
    return {name: (partial(PEERS[name], work=work), given[name]) for name in names}


def start():
    for work in (bench_start.THREE, bench_start.FOUR):
        seconds = bench_start.cold_seconds([f"metrix, {work}", f"plain JAX, {work}"], rounds=5)
        ours, plain = (first_use for _, first_use in seconds.values())
        times = f"{ours:.2f} s", f"{plain:.2f} s", f"{ours / plain:.2f} as long"
        met = "yes" if ours <= 2 * plain else "no"
        yield [f"first update and read: {work}", "plain JAX", *times, "at most 2", met]


def three():
    work = [1, 5, "ce"]
    for shape, target in zip(SHAPES, (4, 7, 12, 20), strict=True):
        batches = make_batches(shape)
        ours = partial(with_metrix, work=work), on_device(batches)
        yield lead(f"{bench_start.THREE}, {shape}", target, ours, with_peers(PEERS, batches, work))


def numpy():
    top5, small, large = partial(with_metrix, work=[5]), *map(make_batches, SHAPES[:2])
    partition = {"np.argpartition": (partial(with_numpy, work=[5], how="argpartition"), small)}
    yield lead(f"top-5 of NumPy input, {SHAPES[0]}", 1, (top5, small), partition)
    peer = with_peers(["torcheval"], large, [5])
    yield lead(f"top-5 of NumPy input, {SHAPES[1]}", 2, (top5, large), peer)


def narrow():
    work = [1, "ce"]
    for shape in [(100_000, 10), (1_000_000, 2), (16, 256, 256, 21)]:
        batches = make_batches(shape)
        ours = partial(with_metrix, work=work), on_device(batches)
        peer = with_peers(["CLU"], batches, work)
        yield lead(f"top-1 and cross-entropy, {shape}", 2.5, ours, peer)


@jax.jit
def plain_update(totals, labels, logits):
    own = jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]
    hits, losses = logits.argmax(-1) == labels, jax.nn.logsumexp(logits, -1) - own
    return totals + jnp.stack([hits.sum(), losses.sum(), len(labels)])


def with_plain_jax(batches):
    def run():
        totals = np.zeros(3, "f4")
        for labels, logits in batches:
            totals = plain_update(totals, labels, logits)
        *sums, rows = np.asarray(totals)
        return np.divide(sums, rows)

    return run


def against_plain_jax():
    shape = 150_000, 12
    batches = on_device(make_batches(shape))
    ours, peer = (partial(with_metrix, work=[1, "ce"]), batches), (with_plain_jax, batches)
    with_metrix(batches * 16, [1, "ce"])()  # Only a long stream is compiled.
    yield lead(f"top-1 and cross-entropy, {shape}", 2, ours, {"plain JAX": peer})


def mse():
    batches = list(map(tuple, np.random.default_rng(0).standard_normal((ROTATION, 2, 2**20), "f4")))
    peer = partial(with_torch, [torcheval.metrics.MeanSquaredError()]), as_tensors(batches)
    ours = partial(streaming, metrix.MSE()), on_device(batches)
    yield lead("MSE, 2^20 values", 2, ours, {"torcheval": peer})


def calling(function, arrays):
    """A contender that calls `function` on each array. The suite `quantize` checks the values."""

    def run(stream):
        for array in stream:
            function(array)
        return 0

    return (lambda stream: partial(run, stream)), arrays


def quantize():
    def to_codes(x):
        return quant.quantize(x, 0.0371, -3, dtype="int8").block_until_ready()

    def from_codes(codes):
        return quant.dequantize(codes, 0.0371, -3).block_until_ready()

    def to_torch_codes(x):
        return torch.quantize_per_tensor(x, 0.0371, -3, torch.qint8)

    warnings.filterwarnings("ignore", message=".*quantize_per_tensor.*")
    for power in (18, 20, 23):
        values = list(np.random.default_rng(0).standard_normal((ROTATION, 2**power), "f4"))
        arrays, tensors = jax.device_put(values), list(map(torch.tensor, values))
        peer = {"PyTorch": calling(to_torch_codes, tensors)}
        yield lead(f"quantize to int8, 2^{power} values", 1, calling(to_codes, arrays), peer)
        ours = calling(from_codes, list(map(to_codes, arrays)))
        peer = {"PyTorch": calling(torch.dequantize, list(map(to_torch_codes, tensors)))}
        yield lead(f"dequantize from int8, 2^{power} values", 1, ours, peer)


PARTS = {
    part.__name__: part for part in (start, three, numpy, narrow, against_plain_jax, mse, quantize)
}

if __name__ == "__main__":
    print_table(
        "Targets: metrix's speed as a multiple of the peer's, the final read included",
        ["work", "against", "metrix", "the peer", "ratio", "target", "met"],
        (row for name in sys.argv[1:] or PARTS for row in PARTS[name]()),
    )

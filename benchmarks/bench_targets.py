"""Each of the project's speed targets on a CPU, as a ratio beside its target.

Name some of `start`, `three`, `numpy`, `distinct`, `narrow`, `against_plain_jax`, `divergence`,
`mse` and `quantize` to run only those.
"""

import sys
import timeit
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
    return row(title, target, peer, times["metrix"], times[peer])


def row(title, target, peer, ours, theirs):
    both, ratio = (f"{each:,.1f} µs" for each in (ours, theirs)), theirs / ours
    return [title, peer, *both, f"{ratio:.2f}", f"{target}", "yes" if ratio >= target else "no"]


def with_peers(names, batches, work):
    given = {name: on_device(batches) if name == "CLU" else as_tensors(batches) for name in names}
    return {name: (partial(PEERS[name], work=work), given[name]) for name in names}


def start():
    for peer, work, most in (
        ("scikit-learn", bench_start.SIX, 3),
        ("plain JAX", bench_start.THREE, 2),
        ("plain JAX", bench_start.FOUR, 3),
    ):
        seconds = bench_start.cold_seconds([f"metrix, {work}", f"{peer}, {work}"], rounds=5)
        ours, theirs = (first_use for _, first_use in seconds.values())
        times = f"{ours * 1e3:.0f} ms", f"{theirs * 1e3:.0f} ms", f"{ours / theirs:.2f} as long"
        met = "yes" if ours <= most * theirs else "no"
        yield [f"first answer: {work}", peer, *times, f"at most {most}", met]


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
    for name, work, target in (("top-5", [5], 3), (bench_start.THREE, [1, 5, "ce"], 3.5)):
        peer, ours = with_peers(["torcheval"], large, work), partial(with_metrix, work=work)
        for kind, batches in (("NumPy", large), ("PyTorch", as_tensors(large))):
            yield lead(f"{name} of {kind} input, {SHAPES[1]}", target, (ours, batches), peer)


def distinct():
    """JAX remembers the host copy of an array, so each round gets arrays that it hasn't seen."""
    work, batches, step = [1, 5, "ce"], on_device(make_batches(SHAPES[0])), jax.jit(jnp.copy)
    stream, times = list(batches), {"metrix": [], "CLU": []}
    runs = {"metrix": with_metrix(stream, work), "CLU": PEERS["CLU"](stream, work)}
    for _ in range(8):
        for name, run in runs.items():
            stream[:] = jax.block_until_ready(jax.tree.map(step, batches * 1000))
            times[name].append(timeit.timeit(run, number=1) / len(stream) * 1e6)
    ours, theirs = (np.median(each[1:]) for each in times.values())
    title = f"{bench_start.THREE} of distinct JAX arrays, {SHAPES[0]}"
    yield row(title, 2, "CLU", ours, theirs)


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
    yield lead(f"top-1 and cross-entropy, {shape}", 2, ours, {"plain JAX": peer})


def plain_entropy(_, logits):
    logs = jax.nn.log_softmax(logits)
    return -(jnp.exp(logs) * logs).sum()


def plain_kl(reference, logits):
    p, q = jax.nn.log_softmax(reference), jax.nn.log_softmax(logits)
    return (jnp.exp(p) * (p - q)).sum()


def divergence():
    shape, rng = (512, 50257), np.random.default_rng(0)
    logits = [3 * rng.standard_normal(shape, "f4") for _ in range(ROTATION)]
    pairs = jax.device_put([(x, x + 0.1 * rng.standard_normal(shape, "f4")) for x in logits])

    def with_metric(batches, name):
        metric = metrix.create(name, from_logits=True)

        def run():
            metric.reset()
            for batch in batches:
                metric.update(*batch)
            return metric.get()[1]

        return run

    def with_jit(batches, step):
        return lambda: float(sum(step(*batch) for batch in batches)) / (len(batches) * shape[0])

    alone = [(None, x) for _, x in pairs]
    for name, plain, batches in (("entropy", plain_entropy, alone), ("kl", plain_kl, pairs)):
        peer = {"plain JAX": (partial(with_jit, step=jax.jit(plain)), batches)}
        yield lead(f"{name}, {shape}", 1, (partial(with_metric, name=name), batches), peer)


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
    part.__name__: part
    for part in (
        start,
        three,
        numpy,
        distinct,
        narrow,
        against_plain_jax,
        divergence,
        mse,
        quantize,
    )
}

if __name__ == "__main__":
    print_table(
        "Targets: metrix's speed as a multiple of the peer's, the final read included",
        ["work", "against", "metrix", "the peer", "ratio", "target", "met"],
        (row for name in sys.argv[1:] or PARTS for row in PARTS[name]()),
    )

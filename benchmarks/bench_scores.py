"""Top-k accuracy and cross-entropy through the public `update`, beside NumPy and the peers."""

import sys
from functools import partial

from benchmarks import score_peers as peers
from benchmarks.harness import print_table
from benchmarks.score_runs import plain_read, with_metrix, with_numpy
from benchmarks.streams import SHAPES, make_batches, on_device, per_batch
from benchmarks.tensors import ON_GPU, as_tensors

OTHER_SHAPES = [(1_000_000, 2), (100_000, 10), (1, 1000), (64, 128_000), (8, 128, 8000)]
OTHER_SHAPES += [(16, 256, 256, 21)]
PEERS = {"torcheval": peers.with_torcheval, "torchmetrics": peers.with_torchmetrics}


def contest(shape, work, numpy=(), extras=()):
    batches = make_batches(shape)
    resident, tensors = on_device(batches), as_tensors(batches)
    numpy = () if ON_GPU else numpy
    contenders = {
        "metrix": (partial(with_metrix, work=work), resident),
        "metrix, NumPy input": (partial(with_metrix, work=work), batches),
        **{name: (partial(make, work=work), tensors) for name, make in PEERS.items()},
        "CLU": (partial(peers.with_clu, work=work), resident),
        **{f"np.{how}": (partial(with_numpy, work=work, how=how), batches) for how in numpy},
    }
    if ON_GPU:
        contenders["metrix, CUDA tensors"] = contenders["metrix"][0], tensors
    if "bfloat16" in extras:
        contenders["metrix, bfloat16"] = contenders["metrix"][0], on_device(batches, "bfloat16")
    if "read" in extras:
        contenders["plain read"] = plain_read, resident if ON_GPU else batches
    times = per_batch(contenders, rounds=5, unchecked=("plain read", "metrix, bfloat16"))
    lead = min(times[name] for name in (*PEERS, "CLU")) / times["metrix"]
    return {name: f"{time:,.{int(time < 100)}f}" for name, time in times.items()} | {
        "lead over the fastest peer": f"{lead:.1f}x"
    }


def table(title, shapes, contest_at):
    columns = [contest_at(shape) for shape in shapes]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table(f"{title}, microseconds per batch", ["", *shapes], rows)


TABLES = {
    "top5": ("Top-5", SHAPES, lambda s: contest(s, [5], ["argpartition", "argsort"], ["read"])),
    "three": (
        "Top-1, top-5 and cross-entropy",
        SHAPES,
        lambda s: contest(s, [1, 5, "ce"], (), ["bfloat16"]),
    ),
    "top1": ("Accuracy", SHAPES, lambda s: contest(s, [1], ["argmax"], ["bfloat16"])),
    "other": (
        "Top-1 and cross-entropy at other shapes",
        OTHER_SHAPES,
        lambda s: contest(s, [1, "ce"]),
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        table(*TABLES[name])

"""Times top-1, top-5 and cross-entropy on JAX's device, beside whichever peers are installed."""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.harness import print_table
from benchmarks.score_peers import PEERS
from benchmarks.score_runs import plain_read, with_metrix
from benchmarks.streams import ROTATION, SHAPES, per_batch
from benchmarks.tensors import ON_GPU

WORK = [1, 5, "ce"]
CASES = [(shape, "float32") for shape in SHAPES] + [((8192, 128256), "bfloat16")]
# NVIDIA's published memory bandwidths, in GB/s.
BANDWIDTHS = {"NVIDIA H100 80GB HBM3": 3350, "NVIDIA H200": 4800}


@partial(jax.jit, static_argnums=(1, 2))
def make_batch(seed, shape, dtype):
    """Made on the device, since the largest would take NumPy a minute. Some labels lead."""
    keys = jax.random.split(jax.random.key(seed))
    labels = jax.random.randint(keys[0], shape[:1], 0, shape[1])
    lift = 4.0 * jax.nn.one_hot(labels, shape[1])
    return labels, (jax.random.normal(keys[1], shape) + lift).astype(dtype)


def has_torch():
    """Whether PyTorch can use the device that JAX does."""
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available() or not ON_GPU


def measure(shape, dtype, peers):
    batches = jax.block_until_ready([make_batch(seed, shape, dtype) for seed in range(ROTATION)])
    ours = partial(with_metrix, work=WORK)
    contenders, tensors = {"metrix": (ours, batches), "plain read": (plain_read, batches)}, None
    if has_torch():
        import torch

        tensors = [(torch.from_dlpack(y).long(), torch.from_dlpack(x)) for y, x in batches]
        contenders["metrix, PyTorch tensors"] = ours, tensors
    for name in peers:
        contenders[name] = partial(PEERS[name], work=WORK), batches if name == "CLU" else tensors
    # The peers break bfloat16's many ties in other ways, and round their losses to it.
    unchecked = ["plain read", *(peers if dtype == "bfloat16" else ())]
    return per_batch(contenders, unchecked=unchecked)


def report(cases, bandwidth=None):
    device = jax.devices()[0]
    peers = [name for name in PEERS if importlib.util.find_spec(name.lower())]
    peers = [name for name in peers if name == "CLU" or has_torch()]
    columns = []
    for case in cases:
        try:
            columns.append(measure(*case, peers))
        except RuntimeError as error:
            if "out of memory" not in str(error).lower():
                raise
            print(f"The peers are left out at {case[0]}, where the memory ran out.")
            columns.append(measure(*case, []))

    def row(title, cell, needs):
        return [title, *(cell(times) if needs in times else "" for times in columns)]

    rows = [row(name, lambda t, name=name: f"{t[name]:,.1f}", name) for name in columns[0]]
    if "torchmetrics" in peers:
        title = "lead over torchmetrics (aim: 5x)"
        rows.append(row(title, lambda t: f"{t['torchmetrics'] / t['metrix']:.1f}x", "torchmetrics"))
    print_table(
        f"{device.device_kind}, JAX {jax.__version__}: top-1, top-5 and cross-entropy, "
        "microseconds per batch",
        ["", *(f"{shape} {dtype}" for shape, dtype in cases)],
        rows,
    )
    if missing := [name for name in PEERS if name not in peers]:
        print(f"\nNot installed for this device: {', '.join(missing)}.")

    (shape, dtype), times = cases[-1], columns[-1]
    speed = shape[0] * shape[1] * jnp.dtype(dtype).itemsize / times["metrix"] / 1e3
    plain = times["plain read"] / times["metrix"]
    print(f"\nAt {shape}, metrix reads {speed:,.0f} GB/s, {plain:.0%} of a plain read's speed.")
    if bandwidth := bandwidth or BANDWIDTHS.get(device.device_kind):
        print(f"That is {speed / bandwidth:.0%} of the memory's {bandwidth:,.0f} GB/s (aim: 70%).")
    else:
        print("For its share of the memory's bandwidth, give that in GB/s with --bandwidth.")

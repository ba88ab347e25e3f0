"""Batches for the benchmarks of class scores, and a race over them."""

import jax
import numpy as np

from benchmarks.harness import race

SHAPES = [(32, 10), (208, 1000), (4096, 1000), (512, 50257)]
ROTATION = 4


def at_offset(array, offset):
    """A copy that starts `offset` bytes after a 64-byte boundary."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def make_batches(shape):
    """Unaligned NumPy batches in which some labels lead and some are runners-up."""
    rng, batches = np.random.default_rng(0), []
    for _ in range(ROTATION):
        scores, labels = (
            rng.standard_normal(shape, np.float32),
            rng.integers(shape[-1], size=shape[:-1]),
        )
        lift = scores.max(-1) + rng.normal(-0.2, 0.5, labels.shape)
        np.put_along_axis(scores, labels[..., None], lift[..., None], -1)
        batches.append((labels, at_offset(scores, 16)))
    return batches


def on_device(batches, dtype="float32"):
    return jax.block_until_ready(
        [(jax.device_put(y), jax.device_put(x).astype(dtype)) for y, x in batches]
    )


def streaming(metric, batches):
    """A function that feeds a metric of metrix's all the batches, and reads its values."""

    def run():
        metric.reset()
        for labels, preds in batches:
            metric.update(labels, preds)
        return [value for _, value in metric.get_name_value()]

    return run


def per_batch(contenders, *, seconds=0.15, rounds=5, unchecked=()):
    """Microseconds for each batch, the final read included, once all agree on the values.

    A contender is a function from a list of batches to its run, and the batches to rotate through.
    Each stream is made about `seconds` long, since the contenders differ a hundredfold.
    """
    once = race({name: make(batches) for name, (make, batches) in contenders.items()}, rounds=1)
    values = [timing.result for name, timing in once.items() if name not in unchecked]
    np.testing.assert_allclose(values, [values[0]] * len(values), rtol=2e-4)
    streams, timed = {name: batches for name, (_, batches) in contenders.items()}, once
    # The first guess at a length comes from a stream so short that the read is much of it.
    for times in (1, rounds):
        for name, (_, batches) in contenders.items():
            rotations = len(streams[name]) / ROTATION * seconds / timed[name].seconds
            streams[name] = batches * max(1, int(rotations))
        timed = race({name: contenders[name][0](s) for name, s in streams.items()}, rounds=times)
    return {name: timed[name].seconds / len(streams[name]) * 1e6 for name in timed}

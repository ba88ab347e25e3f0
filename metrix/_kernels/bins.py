"""Histogram bins that need no range: a float32's sign, exponent and leading mantissa bits."""

import numpy as np
from jax import Array
from numpy.typing import NDArray

from metrix._util.arrays import bitcast, xp


def num_bins(mantissa_bits: int) -> int:
    return 512 << mantissa_bits


def float_bin(x: Array, mantissa_bits: int) -> Array:
    """The bin of each value. Bins rise with the value, and -0.0 falls with 0.0."""
    bits = bitcast(x.astype(np.float32), np.int32)
    size = bits & 0x7FFFFFFF
    step = size >> (23 - mantissa_bits)
    return xp.where((bits < 0) & (size != 0), ~step, step) + num_bins(mantissa_bits) // 2


def float_bin_edges(mantissa_bits: int) -> NDArray[np.float64]:
    """The rising edges of all bins, one more than there are bins. The outermost are infinite."""
    steps = np.arange(num_bins(mantissa_bits) // 2 + 1, dtype=np.int64) << (23 - mantissa_bits)
    sizes = np.minimum(steps, 0x7F800000).astype(np.int32).view(np.float32).astype(np.float64)
    return np.concatenate([-sizes[:0:-1], sizes])

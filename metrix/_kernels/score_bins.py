"""Bins for scores that are only compared, which need no range.

They follow a float32's logarithmic scale, with `2**bits` bins to each power of two from 2**-32 to
2**16 and a quarter of that beyond. Probabilities crowd around 0.5 and 1 as they do around 0, so
the distance from each of those gets such a scale too. Checkpoints depend on every detail here.
"""

import functools
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from metrix._kernels import order, verbatim, wide
from metrix._util.arrays import bitcast, xp

MIN_BITS, MAX_BITS = 2, 14

_HALF, _ONE, _FINE_FROM, _FINE_TO, _INFINITY = (
    np.array([0.5, 1, 2.0**-32, 2.0**16, np.inf], np.float32).view(np.int32).tolist()
)
_REACH = 2**22
_MIXER = np.uint32(0x9E3779B1)


def score_bin(scores: Array, bits: int) -> Array:
    """The bin of each score. Bins rise with the score."""
    bins: Array = _signed_bin(order.key(scores.astype(np.float32)), bits) - _ends(bits)[0]
    return bins


def num_bins(bits: int) -> int:
    first, last = _ends(bits)
    return last - first + 1


@functools.cache
def lower_edges(bits: int) -> NDArray[np.float64]:
    """For each bin, the least float32 that lies in it or above it."""
    wanted = np.arange(num_bins(bits)) + _ends(bits)[0]
    low, high = np.full(len(wanted), -_INFINITY), np.full(len(wanted), _INFINITY)
    while np.any(low < high):
        middle = (low + high) // 2
        is_below = _signed_bin(middle.astype(np.int32), bits) < wanted
        low, high = np.where(is_below, middle + 1, low), np.where(is_below, high, middle)
    return np.asarray(np.sign(low) * abs(low).astype(np.int32).view(np.float32), np.float64)


def witness(scores: wide.Numbers) -> Array:
    """Float32 near the scores, which are equal only if the scores are, but for one case in 2**15.

    Scores that a float32 would round have their last bits replaced by a hash of all their digits.
    """
    first = wide.float32(scores)
    if wide.fits_float32(scores):
        return first
    low, high = verbatim.words(scores)
    is_lost = (first == 0) & ~wide.equals(scores, 0)
    is_rounded = is_lost | (wide.is_finite(scores) & (wide.subtract(scores, first) != 0))
    size = xp.clip(abs(first), np.finfo(np.float32).tiny, np.finfo(np.float32).max)
    digest = ((low ^ high * _MIXER) * _MIXER >> 16 | 1).astype(np.int32)
    marked = bitcast(order.bits(size) ^ digest, np.float32)
    return xp.where(is_rounded, xp.copysign(marked, first), first)


@functools.cache
def _ends(bits: int) -> tuple[int, int]:
    first, last = _signed_bin(np.array([-_INFINITY, _INFINITY], np.int32), bits).tolist()
    return first, last


def _signed_bin(key: Any, bits: int) -> Any:
    """A sum of rising staircases over the floats' integer keys, so it has the steps of each."""
    size = xp.where(key < 0, ~key, key)  # So a negative bin, too, starts at a round number.
    fine = (xp.clip(size, _FINE_FROM, _FINE_TO) - _FINE_FROM) >> (23 - bits)
    steps = xp.sign(key) * (1 + (size >> (25 - bits)) + fine - (fine >> 2))
    for anchor in (_HALF, _ONE):
        gap = xp.clip(key, anchor - _REACH, anchor + _REACH) - anchor
        logarithm = (abs(gap) + 2**bits).astype(np.float32).view(np.int32) >> (23 - bits)
        steps += xp.sign(gap) * (logarithm - ((127 + bits) << bits))
    return steps

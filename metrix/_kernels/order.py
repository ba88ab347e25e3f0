"""Compares floats by their bits, since XLA's CPU backend reads denormal floats as zero."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels.wide import is_float
from metrix._util.arrays import bitcast, xp


def raw(x: Array) -> Array:
    """A 16-bit float's bits; anything else as it is. Picking from bits keeps XLA from widening
    the whole array in memory.
    """
    return bitcast(x, np.uint16) if is_float(x) and x.dtype.itemsize == 2 else x


def widen(x: Array) -> Array:
    """`x` as float32, or as float64 if it has 64 bits."""
    if x.dtype == jnp.bfloat16:
        return bitcast(raw(x).astype(np.uint32) << 16, np.float32)
    return x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)


def bits(x: Array) -> Array:
    """The bits of the widened float, as a signed integer."""
    return bitcast(widen(x), np.int64 if x.dtype.itemsize == 8 else np.int32)


def key(x: Array) -> Array:
    """Integers that are ordered as `x` is. Both zeros have the key 0."""
    if not is_float(x):
        return x.astype(np.int32) if x.dtype.itemsize < 4 else x
    signed = bits(x)
    return xp.where(signed < 0, np.iinfo(signed.dtype).min - signed, signed)


def from_key(keys: Array) -> Array:
    """The float32 with each key. Those beyond the infinities give the infinities."""
    keys = xp.clip(keys, -0x7F800000, 0x7F800000)
    signed = xp.where(keys < 0, np.iinfo(np.int32).min - keys, keys)
    return bitcast(signed, np.float32)

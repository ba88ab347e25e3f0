"""Compares numbers of any type by all of their digits, as tuples of integer arrays."""

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels import order, reduce, wide

# The first array decides, and the second breaks its ties. Only packed numbers need a second.
Keys: TypeAlias = tuple[Array, ...]

_SIGN = np.uint32(2**31)


def of(x: wide.Numbers) -> Keys:
    """Keys that are ordered as `x` is. Both zeros have the same."""
    if not isinstance(x, wide.WordPairs):
        return (order.key(x),)
    low, high = map(jnp.asarray, wide.words(x))
    if x.dtype.kind == "u":
        high ^= _SIGN
    elif x.dtype.kind == "f":  # A sign and a size become a two's complement.
        is_negative = high >= _SIGN
        high = jnp.where(is_negative, ~(high ^ _SIGN) + (low == 0).astype(jnp.uint32), high)
        low = jnp.where(is_negative, ~low + 1, low)
    return high.astype(jnp.int32), (low ^ _SIGN).astype(jnp.int32)


def above(a: Keys, b: Keys) -> Array:
    return (a[0] > b[0]) | ((a[0] == b[0]) & above(a[1:], b[1:])) if a[1:] else a[0] > b[0]


def equal(a: Keys, b: Keys) -> Array:
    return (a[0] == b[0]) & equal(a[1:], b[1:]) if a[1:] else jnp.equal(a[0], b[0])


def only(keys: Keys, among: Array) -> Keys:
    """The same keys, with the least possible in place of those that are not `among`."""
    return tuple(
        jnp.where(among, key, np.array(np.iinfo(key.dtype).min, key.dtype)) for key in keys
    )


def greatest(keys: Keys, axis: int) -> Keys:
    """The greatest along an axis, which is kept."""
    first = jnp.expand_dims(reduce.alone(reduce.maximum(keys[0]), axis), axis)
    return (first, *greatest(only(keys[1:], keys[0] == first), axis)) if keys[1:] else (first,)


def at(keys: Keys, index: Array, axis: int) -> Keys:
    return tuple(jnp.take_along_axis(key, index, axis, mode="promise_in_bounds") for key in keys)

"""Compares numbers of any type by all of their digits, as tuples of integer arrays."""

from typing import TypeAlias

import numpy as np
from jax import Array

from metrix._kernels import order, reduce, wide
from metrix._util.arrays import picked, xp

# The first array decides, and the second breaks its ties. Only packed numbers need a second.
Keys: TypeAlias = tuple[Array, ...]

_SIGN = np.uint32(2**31)


def of(x: wide.Numbers) -> Keys:
    """Keys that are ordered as `x` is. Both zeros have the same."""
    if not isinstance(x, wide.WordPairs):
        return (order.key(x),)
    low, high = wide.words(x)
    if x.dtype.kind == "u":
        high = high ^ _SIGN
    elif x.dtype.kind == "f":  # A sign and a size become a two's complement.
        is_negative = high >= _SIGN
        high = xp.where(is_negative, ~(high ^ _SIGN) + (low == 0).astype(np.uint32), high)
        low = xp.where(is_negative, xp.negative(low), low)
    return high.astype(np.int32), (low ^ _SIGN).astype(np.int32)


def above(a: Keys, b: Keys) -> Array:
    return (a[0] > b[0]) | ((a[0] == b[0]) & above(a[1:], b[1:])) if a[1:] else a[0] > b[0]


def equal(a: Keys, b: Keys) -> Array:
    return (a[0] == b[0]) & equal(a[1:], b[1:]) if a[1:] else xp.equal(a[0], b[0])


def only(keys: Keys, among: Array) -> Keys:
    """The same keys, with the least possible in place of those that are not `among`."""
    return tuple(xp.where(among, key, np.array(np.iinfo(key.dtype).min, key.dtype)) for key in keys)


def greatest(keys: Keys, axis: int) -> Keys:
    """The greatest along an axis, which is kept."""
    first = xp.expand_dims(reduce.alone(reduce.maximum(keys[0]), axis), axis)
    return (first, *greatest(only(keys[1:], keys[0] == first), axis)) if keys[1:] else (first,)


def at(keys: Keys, index: Array, axis: int) -> Keys:
    return tuple(picked(key, index, axis) for key in keys)

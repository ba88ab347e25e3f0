"""Numbers held as three float32 limbs, largest first, along the last axis.

A batch is summed in float64, but JAX would narrow a float64 state on its way into the caller's
`jit`. Three limbs carry 72 bits, so whole numbers stay exact past 2**63.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from metrix._util.arrays import xp
from metrix._util.typing import AnyArray

LIMBS = 3

P = ParamSpec("P")
T = TypeVar("T")


def in_float64(function: Callable[P, T]) -> Callable[P, T]:
    """Lets a function compute in 64 bits, whatever the mode of the program around it.

    Inside the caller's transformations that holds for elementwise steps, reductions and gathers,
    but not for `argmax` or matrix products. Only another such function may read a 64-bit result.
    """

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return scoped


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    # Ordering by size, unlike Knuth's form, leaves XLA no constants to reassociate.
    a_leads = abs(a) >= abs(b)
    total = a + b
    error = xp.where(a_leads, b, a) - (total - xp.where(a_leads, a, b))
    return total, xp.where(xp.isfinite(total), error, xp.zeros_like(error))


def add(a: Array, b: Array) -> Array:
    """The sum of two limb arrays."""
    high, high_error = _two_sum(a[..., 0], b[..., 0])
    middle, middle_error = _two_sum(a[..., 1], b[..., 1])
    middle, carry_error = _two_sum(middle, high_error)
    low = (a[..., 2] + b[..., 2]) + (middle_error + carry_error)
    high, middle = _two_sum(high, middle)
    middle, low = _two_sum(middle, low)
    return xp.stack([high, middle, low], axis=-1)


@in_float64
def of(value: AnyArray, offset: AnyArray = None) -> AnyArray:
    """Floats, or integers on the host, as limbs. A small offset adds digits beyond a float64's."""
    rest = xp.asarray(value)
    if rest.dtype == np.float32:
        return xp.stack([rest, *[xp.zeros_like(rest)] * (LIMBS - 1)], axis=-1)
    parts = [(rest if offset is None else rest + offset).astype(np.float32)]
    is_finite = xp.isfinite(parts[0])
    for late in (offset, None):
        # The inner choice also keeps a compiler from dropping the round trip through float32.
        rest = rest - xp.where(is_finite, parts[-1], 0).astype(rest.dtype)
        rest = xp.where(is_finite, rest if late is None else rest + late, 0)
        parts.append(rest.astype(np.float32))
    return xp.stack(parts, axis=-1)


@in_float64
def value(limbs: AnyArray) -> AnyArray:
    """The value in float64."""
    high, middle, low = (limbs[..., at].astype(np.float64) for at in range(LIMBS))
    return low + middle + high


@in_float64
def difference(a: AnyArray, b: AnyArray) -> AnyArray:
    """`a - b` in float64, accurate even when the two nearly cancel."""
    high, middle, low = (a[..., at].astype(np.float64) - b[..., at] for at in range(LIMBS))
    return high + middle + low


def to_host_float(limbs: AnyArray) -> NDArray[np.float64]:
    return np.asarray(value(np.asarray(limbs)))


def to_host_int(limbs: Array) -> NDArray[np.int64]:
    """The value of whole limbs in int64."""
    host = np.asarray(limbs)
    # The first limb may round up to 2**63; unsigned arithmetic wraps back into range.
    lower = (host[..., 1].astype(np.int64) + host[..., 2].astype(np.int64)).astype(np.uint64)
    return np.asarray(np.add(host[..., 0].astype(np.uint64), lower)).astype(np.int64)

"""Arithmetic on numbers held as three float32 limbs, largest first, along the last axis.

Three limbs carry 72 bits, so whole numbers stay exact past 2**63 and fractions keep more digits
than a float64, on backends and in modes that have no 64-bit type.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

LIMBS = 3


def namespace(*arrays: Any) -> Any:
    """NumPy for host arrays, so that reading compiles nothing; otherwise `jax.numpy`."""
    return np if all(isinstance(array, np.ndarray | np.generic) for array in arrays) else jnp


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    # Ordering by size, unlike Knuth's form, leaves XLA no constants to reassociate.
    xp = namespace(a, b)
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
    return stack(high, middle, low)


def stack(high: Array, middle: Array, low: Array) -> Array:
    stacked: Array = namespace(high, middle, low).stack([high, middle, low], axis=-1)
    return stacked


def from_float(value: Array) -> Array:
    """One float32 as limbs."""
    zero = namespace(value).zeros_like(value)
    return stack(value, zero, zero)


def from_int(value: Array) -> Array:
    """One int32 as limbs, exactly."""
    high = jnp.clip(value, max=2**31 - 128).astype(jnp.float32)
    rest = (value - high.astype(jnp.int32)).astype(jnp.float32)
    return stack(high, rest, jnp.zeros_like(high))


def to_float(limbs: Array) -> Array:
    """The nearest float32."""
    return limbs[..., 0] + limbs[..., 1]


def difference(a: Array, b: Array) -> Array:
    """`a - b` as a float32, accurate even when the two nearly cancel."""
    return ((a[..., 0] - b[..., 0]) + (a[..., 1] - b[..., 1])) + (a[..., 2] - b[..., 2])


def from_host(value: Any) -> NDArray[np.float32]:
    """Float64 or int64 host values as limbs."""
    rest = np.asarray(value)
    parts = []
    for _ in range(LIMBS):
        parts.append(rest.astype(np.float32))
        rest = rest - np.where(np.isfinite(parts[-1]), parts[-1], 0).astype(rest.dtype)
        rest = np.where(np.isfinite(rest), rest, 0)
    return np.stack(parts, axis=-1)


def to_host_float(limbs: Array | NDArray[np.float32]) -> NDArray[np.float64]:
    """The value in float64."""
    host = np.asarray(limbs)
    return np.asarray(host[..., 2].astype(np.float64) + host[..., 1] + host[..., 0])


def to_host_int(limbs: Array) -> NDArray[np.int64]:
    """The value of whole limbs in int64."""
    host = np.asarray(limbs)
    # The first limb may round up to 2**63; unsigned arithmetic wraps back into range.
    lower = (host[..., 1].astype(np.int64) + host[..., 2].astype(np.int64)).astype(np.uint64)
    return np.asarray(np.add(host[..., 0].astype(np.uint64), lower)).astype(np.int64)

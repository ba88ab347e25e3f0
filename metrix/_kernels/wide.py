"""Numbers of any type as floats or class ids, without narrowing them first."""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from metrix._kernels.limbs import in_float64
from metrix._util.arrays import bitcast, is_on_host, xp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WordPairs:
    """64-bit numbers as pairs of 32-bit words, low word first, which JAX's 32-bit mode keeps."""

    words: Any
    dtype: np.dtype[Any] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.words.shape[:-1])


Numbers: TypeAlias = Array | WordPairs


def pack(host: NDArray[Any]) -> WordPairs:
    """A 64-bit host array, which is not copied if it is contiguous."""
    return WordPairs(bitcast(host, np.uint32), host.dtype)


def words(x: Numbers) -> tuple[Array, Array]:
    """The low and the high words of 64-bit numbers."""
    both = x.words if isinstance(x, WordPairs) else bitcast(x, np.uint32)
    return both[..., 0], both[..., 1]


def is_float(x: Numbers) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def is_finite(x: Numbers) -> Array:
    """Whether each number is finite in its own type, though it may not be as a float32."""
    if is_float(x) and x.dtype.itemsize == 8:
        return xp.not_equal(words(x)[1] >> 20 & 0x7FF, 0x7FF)
    return xp.isfinite(float32(x))


@in_float64
def float32(x: Numbers) -> Array:
    return (float64(x)[0] if isinstance(x, WordPairs) else xp.asarray(x)).astype(np.float32)


@in_float64
def float64(x: Numbers) -> tuple[Array, Array | float]:
    """The nearest float64, and what that leaves of a 64-bit integer."""
    if x.dtype.itemsize == 8 and not is_float(x):
        low, high = words(x)
        top = high.astype(f"{x.dtype.kind}4").astype(np.float64) * 2.0**32
        return top + low, (top - (top + low)) + low
    if not isinstance(x, WordPairs):
        return xp.asarray(x).astype(np.float64), 0.0
    cast = functools.partial(bitcast, dtype=np.float64)
    if is_on_host(x):
        return cast(x.words), 0.0
    return lax.platform_dependent(x.words, tpu=_from_fields, default=cast), 0.0


def _from_fields(words: Array) -> Array:
    """A TPU emulates float64 within the range of a float32, and has no such bits to cast to."""
    low, high = words[..., 0], words[..., 1]
    exponent = (high >> 20 & 0x7FF).astype(np.int32) - 1023
    fraction = 1 + ((high & 0xFFFFF).astype(np.float64) * 2.0**32 + low) * 2.0**-52
    power = bitcast((xp.clip(exponent, -127, 128) + 127) << 23, np.float32)
    size = xp.where((exponent == 1024) & (fraction > 1), np.nan, fraction * power)
    return xp.where(high >> 31 == 1, -size, size)


@in_float64
def difference(a: Numbers, b: Numbers) -> Array:
    """`a - b` in float64."""
    (a_nearest, a_rest), (b_nearest, b_rest) = float64(a), float64(b)
    return (a_nearest - b_nearest) + (a_rest - b_rest)


def fits_float32(x: Numbers) -> bool:
    return x.dtype.itemsize <= (4 if is_float(x) else 2)


def subtract(a: Numbers, b: Numbers) -> Array:
    """`a - b` as a float32, accurate even when the two nearly cancel."""
    are_narrow = fits_float32(a) and fits_float32(b)
    return float32(a) - float32(b) if are_narrow else float32(difference(a, b))


def equals(x: Numbers, constant: float) -> Array:
    """Where `x` is `constant`. NaN equals NaN, and a fraction is first rounded to `x`'s type."""
    if np.isnan(constant):
        return xp.isnan(float32(x))
    with np.errstate(all="ignore"):
        held = np.asarray(constant).astype(x.dtype)
    fits: bool = held.item() == constant or (is_float(x) and not float(constant).is_integer())
    if not isinstance(x, WordPairs):
        return xp.equal(x, held) & fits
    (low, high), (wanted_low, wanted_high) = words(x), pack(held).words
    if is_float(x) and constant == 0:
        high, wanted_high = high << 1, wanted_low
    return xp.equal(low, wanted_low) & xp.equal(high, wanted_high) & fits


def to_ids(x: Numbers) -> Array:
    """`x` as int32 ids, with -1 for whatever is not a whole number from 0 to 2**31 - 1."""
    if is_float(x) and fits_float32(x):
        x = float32(x)
        return xp.where((x >= 0) & (x < 2.0**31) & (x == xp.floor(x)), x.astype(np.int32), -1)
    if is_float(x):
        ids = nearest_int32(x)
        return xp.where(subtract(x, ids) == 0, xp.maximum(ids, -1), -1)
    if x.dtype.itemsize == 8:
        low, high = words(x)
        return xp.where(high == 0, xp.maximum(low.astype(np.int32), -1), -1)
    return xp.maximum(xp.asarray(x).astype(np.int32), -1)


@in_float64
def nearest_int32(x: Numbers) -> Array:
    """`x` without its fraction. What lies beyond the range of an int32 saturates."""
    nearest = float64(x)[0]
    if is_on_host(x):  # XLA saturates by itself.
        nearest = xp.nan_to_num(nearest).clip(-(2**31), 2**31 - 1)
    return nearest.astype(np.int32)


def to_native(x: Numbers) -> Array:
    """`x` in a type that JAX has, floats in at least 32 bits."""
    if isinstance(x, WordPairs):
        return float32(x) if is_float(x) else nearest_int32(x)
    return float32(x) if is_float(x) and x.dtype.itemsize < 4 else x

"""Numbers of any type as float32 parts or class ids, without narrowing them first."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from metrix._kernels import limbs
from metrix._kernels.totals import join as join
from metrix._kernels.totals import power_of_two

Parts: TypeAlias = tuple[Array, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """64-bit numbers as pairs of 32-bit words, low word first, which JAX's 32-bit mode keeps."""

    words: Any
    dtype: np.dtype[Any] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.words.shape[:-1])


Numbers: TypeAlias = Array | Packed


def pack(host: NDArray[Any]) -> Packed:
    """A view of a contiguous 64-bit host array."""
    return Packed(host.reshape(-1).view(np.uint32).reshape(*host.shape, 2), host.dtype)


def words(x: Numbers) -> tuple[Array, Array]:
    """The low and the high words of 64-bit numbers."""
    both = x.words if isinstance(x, Packed) else lax.bitcast_convert_type(x, jnp.uint32)
    return both[..., 0], both[..., 1]


def is_finite(x: Numbers) -> Array:
    """Whether each number is finite in its own type, though it may not be as a float32."""
    if _is_float(x) and x.dtype.itemsize == 8:
        return jnp.not_equal(words(x)[1] >> 20 & 0x7FF, 0x7FF)
    return jnp.isfinite(parts(x)[0])


def _is_float(x: Numbers) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def parts(x: Numbers) -> Parts:
    """Float32 arrays, largest first and of one sign, that add up to `x` exactly."""
    if x.dtype.itemsize == 8:
        low, high = words(x)
        if _is_float(x):
            return _float64_parts(low, high)
        return _integer_parts(low, high, signed=x.dtype.kind == "i")
    assert not isinstance(x, Packed)
    if _is_float(x) or x.dtype.itemsize < 4:
        return (x.astype(jnp.float32),)
    small = lax.rem(x, jnp.asarray(256, x.dtype))
    return _largest_first([(x - small).astype(jnp.float32), small.astype(jnp.float32)])


def _float64_parts(low: Array, high: Array) -> Parts:
    exponent = (high >> 20 & 0x7FF).astype(jnp.int32) - 1023
    fractions = [
        (1 << 23 | (high & 0xFFFFF) << 3 | low >> 29).astype(jnp.float32) * 2.0**-23,
        (low >> 5 & 0xFFFFFF).astype(jnp.float32) * 2.0**-47,
        (low & 31).astype(jnp.float32) * 2.0**-52,
    ]
    sign = jnp.where(high >> 31 == 1, jnp.float32(-1), jnp.float32(1))
    fits = (exponent >= -126) & (exponent <= 127)
    scale = jnp.where(fits, sign * power_of_two(jnp.clip(exponent, -126, 127)), 0)
    first, *rest = (fraction * scale for fraction in fractions)
    is_nan = (exponent == 1024) & ((high & 0xFFFFF | low) != 0)
    return jnp.where(is_nan, jnp.nan, jnp.where(exponent > 127, sign * jnp.inf, first)), *rest


def _integer_parts(low: Array, high: Array, *, signed: bool) -> Parts:
    negative = (high >> 31 == 1) & signed
    high = jnp.where(negative, ~high + (low == 0).astype(jnp.uint32), high)
    low = jnp.where(negative, ~low + 1, low)
    fields = [(high >> 16, 48), ((high & 0xFFFF) << 8 | low >> 24, 24), (low & 0xFFFFFF, 0)]
    sizes = [field.astype(jnp.float32) * 2.0**shift for field, shift in fields]
    return _largest_first([jnp.where(negative, -size, size) for size in sizes])


def _largest_first(fields: list[Array]) -> Parts:
    for _ in fields[1:]:
        shifted = [*fields[1:], jnp.zeros_like(fields[0])]
        fields = [jnp.where(fields[0] == 0, b, a) for a, b in zip(fields, shifted, strict=True)]
    return tuple(fields)


def subtract(a: Parts, b: Parts) -> Array:
    """`a - b` as a float32, accurate even when the two nearly cancel."""
    if len(a) == len(b) == 1:
        return a[0] - b[0]
    return limbs.difference(as_limbs(a), as_limbs(b))


def as_limbs(values: Parts) -> Array:
    padding = [jnp.zeros_like(values[0])] * (limbs.LIMBS - len(values))
    return jnp.stack([*values, *padding], axis=-1)


def equals(x: Numbers, constant: float) -> Array:
    """Where `x` is `constant`. NaN equals NaN, and a fraction is first rounded to `x`'s type."""
    if np.isnan(constant):
        return jnp.isnan(parts(x)[0])
    if _is_float(x) and not float(constant).is_integer():
        constant = float(np.asarray(constant).astype(x.dtype))
    wanted = np.asarray(constant, np.float64 if _is_float(x) else None)
    if x.dtype.itemsize == 8:
        with np.errstate(invalid="ignore"):
            held = np.asarray(constant).astype(x.dtype)
        fits: bool = held.item() == constant
        (low, high), (wanted_low, wanted_high) = words(x), pack(held).words
        if _is_float(x) and constant == 0:
            high, wanted_high = high << 1, wanted_low
        return jnp.equal(low, wanted_low) & jnp.equal(high, wanted_high) & fits
    if np.isinf(constant):
        return jnp.equal(parts(x)[0], constant)
    wanted_parts = (jnp.full(x.shape, part) for part in limbs.from_host(wanted))
    return jnp.equal(subtract(parts(x), tuple(wanted_parts)), 0)


def to_ids(x: Numbers) -> Array:
    """`x` as int32 ids, with -1 for whatever is not a whole number from 0 to 2**31 - 1."""
    if _is_float(x):
        values = parts(x)
        good = (values[0] >= 0) & (values[0] < 2.0**31)
        for part in values:
            good &= part == jnp.floor(part)
        return jnp.where(good, join([part.astype(jnp.int32) for part in values]), -1)
    if x.dtype.itemsize == 8:
        low, high = words(x)
        return jnp.where(high == 0, jnp.maximum(low.astype(jnp.int32), -1), -1)
    assert not isinstance(x, Packed)
    return jnp.maximum(x.astype(jnp.int32), -1)


def to_native(x: Numbers) -> Array:
    """`x` in a type that JAX has, floats in at least 32 bits. Packed integers saturate."""
    if not isinstance(x, Packed):
        return x.astype(jnp.float32) if _is_float(x) and x.dtype.itemsize < 4 else x
    nearest = join(parts(x))
    if _is_float(x):
        return nearest
    return jnp.where(abs(nearest) < 2.0**31, words(x)[0].astype(jnp.int32), nearest.astype("i4"))

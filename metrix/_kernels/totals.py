"""Sums over the rows of a batch that lose nothing to order or cancellation."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from metrix._kernels import limbs, reduce, rounding


class Segments(NamedTuple):
    """Each row's destination. A row whose id is outside `range(size)` goes nowhere."""

    ids: Array
    size: int


def power_of_two(exponent: Array) -> Array:
    """`2**exponent` as a float32, for exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def count(flags: Array, segments: Segments | None = None) -> Array:
    """How many flags are set along the first axis, as limbs."""
    ones = flags.astype(jnp.int32)
    if segments is None:
        return limbs.from_int(reduce.alone(reduce.total(ones), 0))
    return limbs.from_int(jax.ops.segment_sum(ones, *segments))


def exact_sum(parts: Sequence[Array], segments: Segments | None = None) -> Array:
    """The sum of all float32 `parts` along the first axis, as limbs. The first part is the largest.

    Each value is cut into two whole multiples of a unit set by the largest value, which add up
    exactly as integers, and a remainder too small for its rounding to matter.
    """
    bits = max(1, min(22, 30 - (len(parts) * len(parts[0])).bit_length()))
    exponents = lax.bitcast_convert_type(parts[0], jnp.int32) >> 23 & 0xFF
    exponents = jnp.where(exponents == 0xFF, 0, exponents)
    if segments is None:
        top = reduce.alone(reduce.maximum(exponents), 0)
    else:
        top = jax.ops.segment_max(exponents, *segments)
    unit = jnp.clip(top, 50, 253 + bits) - 126 - bits
    row_unit = unit[None] if segments is None else unit.at[segments.ids].get(mode="clip")

    cuts = [_cut(part * power_of_two(-row_unit), bits) for part in parts]
    pieces = [sum(same[1:], same[0]) for same in zip(*cuts, strict=True)]
    if segments is None:
        coarse, fine, rest = reduce.fused([reduce.total(piece) for piece in pieces], axis=0)
    else:
        coarse, fine, rest = (jax.ops.segment_sum(piece, *segments) for piece in pieces)

    lower = limbs.add(limbs.from_int(fine), limbs.from_float(rest)) * 2.0**-bits
    return limbs.add(limbs.from_int(coarse), lower) * power_of_two(unit)[..., None]


def join(parts: Sequence[Array]) -> Array:
    """The float32 nearest to the sum of parts, of which the first is the largest."""
    return sum(reversed(parts[:-1]), parts[-1])


def _cut(scaled: Array, bits: int) -> tuple[Array, Array, Array]:
    """What is not finite gives any whole numbers, and stays in the remainder."""
    coarse = rounding.nearest_int(scaled)
    rest = (scaled - coarse.astype(jnp.float32)) * 2.0**bits
    fine = rounding.nearest_int(rest)
    return coarse, fine, rest - fine.astype(jnp.float32)


def product_parts(a: Array, b: Array) -> tuple[Array, Array]:
    """Two float32 arrays that add up to `a * b`, to 35 bits."""
    (a_high, a_low), (b_high, b_low) = rounding.halves(a), rounding.halves(b)
    rest = a_high * b_low + a_low * b
    return a_high * b_high, jnp.where(jnp.isfinite(rest), rest, 0)

"""Rounds float32 through its bits. XLA's own conversion saturates, at a cost in instructions."""

import jax.numpy as jnp
from jax import Array, lax

_SHIFT, _SHIFT_BITS = 1.5 * 2**23, 0x4B400000


def nearest_int(x: Array) -> Array:
    """The int32 nearest to a float32 of at most 2**22 in size. Any other gives some int32."""
    return lax.bitcast_convert_type(x + _SHIFT, jnp.int32) - _SHIFT_BITS


def halves(x: Array) -> tuple[Array, Array]:
    """Two floats of 12 bits each that add up to `x`, and whose products are exact."""
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & ~0xFFF, jnp.float32)
    return high, x - high

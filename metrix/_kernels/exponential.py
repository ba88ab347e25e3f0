"""`exp` in half the instructions of XLA's, which is most of what cross-entropy costs on a CPU."""

import math

import jax.numpy as jnp
from jax import Array, lax

from metrix._kernels import rounding

# What is too large, or NaN, comes out as at least this.
SATURATED = 2.0**125

# The minimax polynomial for 2**r on [-0.5, 0.5], highest power first: within 1e-7 of it.
_COEFFICIENTS = (0.00132647273, 0.00967151299, 0.0555073358, 0.240222424, 0.693147004, 1.0)


def saturating_exp(x: Array) -> Array:
    """`exp(x)`, to about `1e-7 * (1 + |x|)` of its size. Below 1e-38 it is zero."""
    if x.dtype != jnp.float32:
        return jnp.fmin(jnp.exp(x), SATURATED)
    power = x * math.log2(math.e)
    power = jnp.where(power < 126, power, 126)
    power = jnp.where(power > -127, power, -127)
    rest = power - jnp.rint(power)
    fraction: Array = jnp.float32(_COEFFICIENTS[0])
    for coefficient in _COEFFICIENTS[1:]:
        fraction = fraction * rest + coefficient
    scaled = lax.bitcast_convert_type(fraction, jnp.int32) + (rounding.nearest_int(power) << 23)
    return lax.bitcast_convert_type(scaled, jnp.float32)

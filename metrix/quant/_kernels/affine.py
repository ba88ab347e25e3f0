"""ONNX's affine quantization. Scales are float32 and zero points int32; both broadcast."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import rounding
from metrix._util.arrays import namespace
from metrix.quant._kernels.formats import Format, Values

_SATURATED = 2.0**17  # This many steps from zero, every code of up to 16 bits has saturated.


def quantize(x: Array, scale: Array, zero_point: Array, format: Format) -> Array:
    """`saturate(round_half_even(x / scale) + zero_point)`.

    NaN gives the zero point of an integer format, and stays NaN in a float one.
    """
    x, dtype = x.astype(jnp.float32), format.dtype
    if not format.is_integer:
        return format.round(divide(x, scale)).astype(dtype)
    if dtype == np.int32:
        return _add_saturating(jnp.round(divide(jnp.where(jnp.isnan(x), 0, x), scale)), zero_point)
    # Bounded first, so that the quotient has one use: XLA writes one with several to memory.
    bound = scale * _SATURATED
    below = jnp.where(x < bound, x, bound)
    bounded = jnp.where(jnp.isnan(x), 0, jnp.where(below > -bound, below, -bound))
    codes = rounding.nearest_int(divide(bounded, scale)) + zero_point
    return jnp.clip(codes, *format.limits).astype(dtype)


def dequantize(q: Array, scale: Array, zero_point: Array) -> Array:
    """`(q - zero_point) * scale`, in float32."""
    if jnp.issubdtype(q.dtype, jnp.floating):
        return q.astype(jnp.float32) * scale
    if q.dtype != np.int32:
        return (q.astype(jnp.int32) - zero_point).astype(jnp.float32) * scale
    # The difference needs 33 bits: a sign and an unsigned distance.
    distance = _unsigned(jnp.maximum(q, zero_point) - jnp.minimum(q, zero_point))
    return distance.astype(jnp.float32) * jnp.where(q < zero_point, -scale, scale)


def repeat_blocks(blocks: Values, block_size: int, axis: int, length: int) -> Values:
    """Each block's entry for each of the `length` positions along `axis`."""
    repeated: Values = namespace(blocks).repeat(blocks, min(block_size, length), axis)
    return repeated[(slice(None),) * axis + (slice(length),)]


def divide(x: Array, scale: Array) -> Array:
    """Exact float32 division. Left alone, XLA multiplies by the reciprocal of a broadcast."""
    scale = lax.optimization_barrier(jnp.broadcast_to(scale, x.shape))
    quotient: Array = lax.platform_dependent(
        x, scale, cpu=lax.div, default=lambda x, scale: refine_quotient(x / scale, x, scale)
    )
    return quotient


def refine_quotient(rough: Array, x: Array, scale: Array) -> Array:
    """Mend the last bits of `x / scale`, which an accelerator need not round correctly."""
    remainder = x
    for left, right in itertools.product(rounding.halves(rough), rounding.halves(scale)):
        remainder -= left * right
    return jnp.where(jnp.isfinite(remainder), rough + remainder / scale, rough)


def _add_saturating(steps: Array, zero_point: Array) -> Array:
    """Add whole floats to int32 values, whose sum a float32 could not hold."""
    limits = np.iinfo(np.int32)
    down, distance = steps < 0, jnp.abs(steps)
    room = _unsigned(jnp.where(down, zero_point - limits.min, limits.max - zero_point))
    move = jnp.where(distance < 2.0**32, jnp.minimum(distance.astype(jnp.uint32), room), room)
    return zero_point + lax.bitcast_convert_type(jnp.where(down, -move, move), jnp.int32)


def _unsigned(wrapped: Array) -> Array:
    return lax.bitcast_convert_type(wrapped, jnp.uint32)

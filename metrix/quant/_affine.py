"""Quantizes and dequantizes arrays, as ONNX's QuantizeLinear and DequantizeLinear do."""

import functools
import operator
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from metrix._engine.placement import partitioned_by_compiler
from metrix._util import checks
from metrix._util.typing import AnyArray, ArrayLike
from metrix.quant._kernels import affine
from metrix.quant._kernels.formats import FORMATS, Format, find_format

_FORMAT_OF_DTYPE = {each.dtype: each for each in FORMATS.values()}
_REALS, _INTEGERS = (float, int, np.floating), (int, np.integer)
# XLA reads floats below the smallest normal one as zero.
_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)
_LARGEST_SCALE = float(np.finfo(np.float32).max)


def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    dtype: DTypeLike = "int8",
    axis: int | None = None,
    block_size: int | None = None,
) -> Array:
    """Quantize an array: `saturate(round_half_even(x / scale) + zero_point)`.

    This is ONNX's QuantizeLinear of opset 21. The division is exact float32 division, so codes of
    up to 16 bits match ONNX's bit for bit. NaN gives the zero point of an integer type, and stays
    NaN in a float8 one. It works under `jax.jit`.

    Args:
        x: real numbers.
        scale: the step between two codes. It is one number or, with `axis`, one for each index.
            With `block_size` it has the shape of `x`, but one entry for each block along `axis`.
        zero_point: the code that stands for 0.0. It is one number, or is shaped like `scale`. For a
            float8 type it must be 0.
        dtype: "int8", "uint8", "int16", "uint16", "int32", "int4", "uint4", "float8_e4m3fn" or
            "float8_e5m2".
        axis: the axis of `x` along which `scale` and `zero_point` vary. For blocks, it is the last
            one by default.
        block_size: how many neighbours along `axis` share a scale. The last block may be short.

    Returns:
        The codes, as a JAX array of `dtype` in the shape of `x`.

    Raises:
        TypeError: if `x` or `scale` doesn't hold real numbers.
        ValueError: if `dtype`, `axis`, `block_size` or a shape doesn't fit, if a scale is not
            positive and finite, or if a zero point is not a code. Traced values are not checked.

    Example:
        >>> quantize([-1.0, 0.25, 0.75, 500.0], 0.5).tolist()
        [-2, 0, 2, 127]
        >>> quantize([7, -2.5, 40, 12], [1, 10], dtype="int4", block_size=2).tolist()
        [7, -2, 4, 1]
    """
    format, x = find_format("dtype", dtype), _real(x, "x")
    axis, block_size = _grouping(axis, block_size, x)
    parameters = _parameters(scale, zero_point, format, x, axis, block_size)
    return _compiled(format, axis, block_size)(x, *parameters)


def dequantize(
    q: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    axis: int | None = None,
    block_size: int | None = None,
) -> Array:
    """Turn codes back into real numbers: `(q - zero_point) * scale`, as ONNX's DequantizeLinear.

    Args:
        q: integer or float8 codes.
        scale: as for `quantize`.
        zero_point: as for `quantize`.
        axis: as for `quantize`.
        block_size: as for `quantize`.

    Returns:
        A float32 JAX array in the shape of `q`.

    Raises:
        TypeError: if `q` holds neither integers nor float8 numbers.
        ValueError: if a code doesn't fit int32, or as for `quantize`.

    Example:
        >>> dequantize([0, 128, 255], 0.5, 128).tolist()
        [-64.0, 0.0, 63.5]
    """
    q = _array(q)
    if q.dtype not in _FORMAT_OF_DTYPE:
        if q.dtype.kind not in "iu":
            floats = " or ".join(name for name, each in FORMATS.items() if not each.is_integer)
            raise TypeError(f"q must hold integer codes, or {floats}, but it is {q.dtype}")
        q = _whole(q, "q", FORMATS["int32"])
    elif not isinstance(q, Array):
        q = q.copy()  # JAX may read a host array after the call has returned.
    axis, block_size = _grouping(axis, block_size, q)
    parameters = _parameters(scale, zero_point, _FORMAT_OF_DTYPE[q.dtype], q, axis, block_size)
    return _compiled(None, axis, block_size)(q, *parameters)


def qparams(
    low: ArrayLike, high: ArrayLike, *, dtype: DTypeLike = "int8", symmetric: bool = False
) -> tuple[AnyArray, AnyArray]:
    """Find the scale and the zero point whose codes span `[low, high]`.

    The range is first widened to hold zero, so that zero has an exact code. With codes from `first`
    to `last`, `scale = (high - low) / (last - first)` and `zero_point = first + round(-low /
    scale)`. An empty range gets a scale of 1.

    Args:
        low: the least value, or an array of them.
        high: the greatest value, or an array of them.
        dtype: the type of the codes, as for `quantize`.
        symmetric: whether to centre the range on zero. The zero point is then 0, or the middle
            code of an unsigned type, and for int8 `scale = max(-low, high) / 127`. The
            range of a float8 type is always centred.

    Returns:
        The float32 scale, and the zero point of type `dtype`. They are NumPy values, unless a bound
        is traced.

    Raises:
        TypeError: if a bound doesn't hold real numbers.
        ValueError: if `dtype` is not supported, or if a range is not finite or has `low > high`.

    Example:
        >>> qparams(-10, 500, dtype="uint8")
        (np.float32(2.0), np.uint8(5))
    """
    format = find_format("dtype", dtype)
    (first, last), code_type = format.limits, format.dtype
    symmetric = symmetric or not format.is_integer
    low, high = _real(low, "low"), _real(high, "high")
    xp: ModuleType = jnp
    if not _is_traced(low) and not _is_traced(high):
        xp, (low, high) = np, _checked_range(low, high)
    else:
        low, high = low.astype(np.float32), high.astype(np.float32)
    low, high = xp.minimum(low, 0), xp.maximum(high, 0)
    if symmetric:
        step = xp.maximum(-low, high) / float((last - first) // 2)
    else:  # Halved, since the width of a float32 range can overflow.
        step = (high / 2 - low / 2) / ((last - first) / 2)
    scale = xp.where(low == high, 1, xp.maximum(step, _SMALLEST_SCALE)).astype(np.float32)
    if symmetric:
        return scale[()], xp.full(scale.shape, (first + last + 1) // 2, code_type)[()]
    if xp is jnp:
        return scale, affine.quantize(-low, scale, jnp.int32(first), format)
    return scale[()], np.clip(first + np.rint(-low / scale), first, last).astype(code_type)[()]


@functools.cache
def _compiled(
    format: Format | None, axis: int | None, block_size: int | None
) -> Callable[..., Array]:
    """The kernel that quantizes to `format` or, without one, the kernel that dequantizes.

    It has no static arguments, since JAX takes longer to call a function that has some.
    """

    def spread(parameter: Array, x: Array) -> Array:
        if axis is not None and block_size and parameter.size != 1:
            return affine.repeat_blocks(parameter, block_size, axis, x.shape[axis])
        return parameter.reshape([-1 if each == axis else 1 for each in range(x.ndim)])

    def convert(x: Array, scale: Array, zero_point: Array) -> Array:
        operands = x, spread(scale, x), spread(zero_point, x)
        if format is None:
            return affine.dequantize(*operands)
        return affine.quantize(*operands, format)

    def convert_anywhere(x: Array, scale: Array, zero_point: Array) -> Array:
        return partitioned_by_compiler(convert, x, scale, zero_point, like=jax.typeof(x).sharding)

    return jax.jit(convert_anywhere)


def _grouping(
    axis: int | None, block_size: int | None, x: AnyArray
) -> tuple[int | None, int | None]:
    """The axis, counted from the front, and the block size, once both are known to be valid."""
    if block_size is not None:
        block_size = checks.whole("block_size", block_size, least=1)
        axis = -1 if axis is None else axis
    if axis is not None and not -x.ndim <= operator.index(axis) < x.ndim:
        raise ValueError(f"an array of shape {x.shape} has no axis {axis}")
    return None if axis is None else int(axis % x.ndim), block_size


def _parameters(
    scale: ArrayLike,
    zero_point: ArrayLike,
    format: Format,
    x: AnyArray,
    axis: int | None,
    block_size: int | None,
) -> tuple[AnyArray, AnyArray]:
    if isinstance(scale, _REALS) and isinstance(zero_point, _INTEGERS):
        return _scalars_on_device(scale, zero_point, format)
    scale, zero_point = _real(scale, "scale"), _array(zero_point)
    if axis is None:
        shape, fits = None, "pass axis= for more"
    elif block_size is None:
        shape, fits = (x.shape[axis],), f"or {x.shape[axis]} for axis {axis}"
    else:
        shape = (*x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :])
        fits = f"or {shape}, for block_size={block_size} along axis {axis} of {x.shape}"
    for name, given in (("scale", scale), ("zero_point", zero_point)):
        # With blocks, an array of one scale must fit too, or a wrong block size would go unseen.
        is_one = given.ndim == 0 if block_size else given.size == 1
        if not is_one and given.shape != shape:
            raise ValueError(f"{name} has shape {given.shape}, but must be one number ({fits})")
    return _checked_scale(scale), _whole(zero_point, "zero_point", format)


@functools.lru_cache(maxsize=1024)
def _scalars_on_device(
    scale: ArrayLike, zero_point: ArrayLike, format: Format
) -> tuple[AnyArray, AnyArray]:
    """This is cached, since checking and moving two numbers takes as long as a large kernel."""
    checked = _checked_scale(_real(scale, "scale")), _whole(zero_point, "zero_point", format)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(checked[0]), jnp.asarray(checked[1])


def _checked_scale(scale: ArrayLike) -> AnyArray:
    if not _is_traced(scale):
        scale = np.asarray(scale, np.float32)
        if not (good := (scale >= _SMALLEST_SCALE) & (scale <= _LARGEST_SCALE)).all():
            raise ValueError(
                f"scale must be positive and finite (from {_SMALLEST_SCALE:.3g}, in float32); "
                f"got {scale[~good][0]}"
            )
    return scale.astype(np.float32)


def _whole(values: ArrayLike, name: str, format: Format) -> AnyArray:
    """`values` as int32, once those that are not traced are known to fit `format`."""
    if not _is_traced(values):
        values, (low, high) = np.asarray(values), format.limits if format.is_integer else (0, 0)
        exact = values.astype(np.float64)
        if not (good := np.clip(np.rint(exact), low, high) == exact).all():
            fits = f"a whole number from {low} to {high}" if high else "0"
            raise ValueError(f"{name} must be {fits} for {format}; got {values[~good][0]}")
    return values.astype(np.int32)


def _checked_range(low: ArrayLike, high: ArrayLike) -> tuple[AnyArray, AnyArray]:
    low, high = np.broadcast_arrays(np.asarray(low, np.float64), np.asarray(high, np.float64))
    if not (good := np.isfinite(low) & np.isfinite(high) & (low <= high)).all():
        raise ValueError(
            f"a range must be finite, with low <= high; got [{low[~good][0]}, {high[~good][0]}]"
        )
    return low, high


def _real(values: ArrayLike, name: str) -> AnyArray:
    """A JAX array as it is; anything else as NumPy's float32."""
    is_jax = isinstance(values, Array)
    values = values if is_jax else np.asarray(values)
    if values.dtype.kind not in "fiub" and not jnp.issubdtype(values.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers, but it is {values.dtype}")
    if is_jax:
        return values
    with np.errstate(over="ignore"):
        # Always a copy: JAX may read a host array after the call has returned.
        return values.astype(np.float32)


def _array(values: ArrayLike) -> AnyArray:
    return values if isinstance(values, Array) else np.asarray(values)


def _is_traced(values: ArrayLike) -> bool:
    return isinstance(values, jax.core.Tracer)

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

from metrix._kernels import affine
from metrix._util.typing import AnyArray, ArrayLike, DType

_CODE_TYPES = {
    np.dtype(name): np.iinfo(name) for name in ("int8", "uint8", "int16", "uint16", "int32")
}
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
) -> Array:
    """Quantize an array: `saturate(round_half_even(x / scale) + zero_point)`.

    This is ONNX's QuantizeLinear. The division is exact float32 division, so 8- and 16-bit codes
    match onnxruntime's bit for bit. NaN gives the zero point. It works under `jax.jit`.

    Args:
        x: real numbers.
        scale: the step between two codes: one number or, with `axis`, one for each index.
        zero_point: the code that stands for 0.0: one number or, with `axis`, one for each index.
        dtype: "int8", "uint8", "int16", "uint16" or "int32".
        axis: the axis of `x` along which `scale` and `zero_point` vary.

    Returns:
        The codes, as a JAX array of `dtype` in the shape of `x`.

    Raises:
        TypeError: if `x` or `scale` doesn't hold real numbers.
        ValueError: if `dtype`, `axis` or a shape doesn't fit, if a scale is not positive and
            finite, or if a zero point is not a code. Traced values are not checked.

    Example:
        >>> quantize([-1.0, 0.25, 0.75, 500.0], 0.5).tolist()
        [-2, 0, 2, 127]
    """
    code_type = _code_type(dtype)
    x = _real(x, "x")
    axis = _axis(axis, x)
    return _compiled(code_type, axis)(x, *_parameters(scale, zero_point, code_type, x, axis))


def dequantize(
    q: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0, *, axis: int | None = None
) -> Array:
    """Turn codes back into real numbers: `(q - zero_point) * scale`, as ONNX's DequantizeLinear.

    Args:
        q: integer codes.
        scale: as for `quantize`.
        zero_point: as for `quantize`.
        axis: as for `quantize`.

    Returns:
        A float32 JAX array in the shape of `q`.

    Raises:
        TypeError: if `q` doesn't hold integers.
        ValueError: if a code doesn't fit int32, or as for `quantize`.

    Example:
        >>> dequantize([0, 128, 255], 0.5, 128).tolist()
        [-64.0, 0.0, 63.5]
    """
    q = _array(q)
    if q.dtype.kind not in "iu":
        raise TypeError(f"q must hold integer codes, but it is {q.dtype}")
    if q.dtype not in _CODE_TYPES:
        q = _whole(q, "q", np.dtype(np.int32))
    elif not isinstance(q, Array):
        q = q.copy()  # JAX may read a host array after the call has returned.
    axis = _axis(axis, q)
    return _compiled(None, axis)(q, *_parameters(scale, zero_point, q.dtype, q, axis))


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
            code of an unsigned type, and for int8 `scale = max(-low, high) / 127`.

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
    code_type = _code_type(dtype)
    first, last = _CODE_TYPES[code_type].min, _CODE_TYPES[code_type].max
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
        return scale, affine.quantize(-low, scale, jnp.int32(first), code_type)
    return scale[()], np.clip(first + np.rint(-low / scale), first, last).astype(code_type)[()]


@functools.cache
def _compiled(code_type: DType | None, axis: int | None) -> Callable[..., Array]:
    """The kernel that quantizes to `code_type` or, without one, the kernel that dequantizes.

    It has no static arguments, since JAX takes longer to call a function that has some.
    """

    def convert(x: Array, scale: Array, zero_point: Array) -> Array:
        shape = [-1 if each == axis else 1 for each in range(x.ndim)]
        operands = x, scale.reshape(shape), zero_point.reshape(shape)
        if code_type is None:
            return affine.dequantize(*operands)
        return affine.quantize(*operands, code_type)

    return jax.jit(convert)


def _code_type(dtype: DTypeLike) -> DType:
    try:
        if (code_type := np.dtype(dtype)) in _CODE_TYPES:
            return code_type
    except TypeError:
        pass
    raise ValueError(f"dtype must be one of {', '.join(map(str, _CODE_TYPES))}; got {dtype!r}")


def _axis(axis: int | None, x: AnyArray) -> int | None:
    if axis is not None and not -x.ndim <= operator.index(axis) < x.ndim:
        raise ValueError(f"an array of shape {x.shape} has no axis {axis}")
    return None if axis is None else int(axis % x.ndim)


def _parameters(
    scale: ArrayLike, zero_point: ArrayLike, code_type: DType, x: AnyArray, axis: int | None
) -> tuple[AnyArray, AnyArray]:
    if isinstance(scale, _REALS) and isinstance(zero_point, _INTEGERS):
        return _scalars_on_device(scale, zero_point, code_type)
    scale, zero_point = _real(scale, "scale"), _array(zero_point)
    for name, given in (("scale", scale), ("zero_point", zero_point)):
        if given.size != 1 and (axis is None or given.shape != (x.shape[axis],)):
            fits = "pass axis= for more" if axis is None else f"or {x.shape[axis]} for axis {axis}"
            raise ValueError(f"{name} has shape {given.shape}, but must be one number ({fits})")
    return _checked_scale(scale), _whole(zero_point, "zero_point", code_type)


@functools.lru_cache(maxsize=1024)
def _scalars_on_device(
    scale: ArrayLike, zero_point: ArrayLike, code_type: DType
) -> tuple[AnyArray, AnyArray]:
    """This is cached, since checking and moving two numbers takes as long as a large kernel."""
    checked = _checked_scale(_real(scale, "scale")), _whole(zero_point, "zero_point", code_type)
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


def _whole(values: ArrayLike, name: str, code_type: DType) -> AnyArray:
    """`values` as int32, once those that are not traced are known to fit `code_type`."""
    if not _is_traced(values):
        values, limits = np.asarray(values), _CODE_TYPES[code_type]
        exact = values.astype(np.float64)
        if not (good := np.clip(np.rint(exact), limits.min, limits.max) == exact).all():
            raise ValueError(
                f"{name} must be a whole number from {limits.min} to {limits.max} "
                f"for {code_type}; got {values[~good][0]}"
            )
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

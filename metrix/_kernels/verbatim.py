"""Numbers of any type as 32-bit words that the host reads back with every digit.

A row of numbers becomes a code for their type, then each one's low word, then each high word.
Checkpoints store these rows.
"""

import numpy as np
from jax import Array
from numpy.typing import NDArray

from metrix._kernels import order, wide
from metrix._util.arrays import namespace, xp
from metrix._util.typing import HostArray

_FLOAT32, _FLOAT64, _INT64, _UINT64 = range(4)
# Added to a code, these say that the row's first number stands for 0 less it, or for 1 less it.
_FROM_ZERO, _FROM_ONE = 4, 8


def width(count: int) -> int:
    """How many words a row of this many numbers takes."""
    return 1 + 2 * count


def encode(x: wide.Numbers, origin: int | None = None) -> Array:
    """The words of an array shaped `(rows,)` or `(rows, count)`.

    With an `origin` of 0 or 1, each row's first number reads back subtracted from that.
    """
    if wide.is_float(x):
        code = _FLOAT64 if x.dtype.itemsize == 8 else _FLOAT32
    else:
        code = _UINT64 if x.dtype.kind == "u" else _INT64
    code += {None: 0, 0: _FROM_ZERO, 1: _FROM_ONE}[origin]
    return xp.column_stack([namespace(x).full(x.shape[0], code, np.uint32), *words(x)])


def apart(table: Array) -> tuple[Array, Array, Array]:
    """The code, the low word and the high word that each number would have as a row of its own."""
    low, high = xp.hsplit(table[:, 1:], 2)
    is_first = np.arange(low.shape[1])[None] == 0
    return xp.where(is_first, table[:, :1], table[:, :1] % _FROM_ZERO), low, high


def words(x: wide.Numbers) -> tuple[Array, Array]:
    """The low and the high word of each number."""
    if isinstance(x, wide.WordPairs) or x.dtype.itemsize == 8:
        return wide.words(x)
    if wide.is_float(x):
        return order.bits(x).astype(np.uint32), xp.zeros_like(x, np.uint32)
    return x.astype(np.uint32), -(x < 0).astype(np.uint32)


def encode_on_host(values: HostArray) -> NDArray[np.uint32]:
    """The words of float64 values shaped `(rows, count)`."""
    bits = np.ascontiguousarray(values, np.float64).view(np.uint64)
    return np.hstack([np.full_like(bits[:, :1], _FLOAT64), bits, bits >> 32]).astype(np.uint32)


def decode(table: HostArray) -> HostArray:
    """The numbers, shaped `(rows, count)`, in float64.

    If that would round any, they are complex, with what was rounded off as the imaginary part.
    NumPy sorts those in the numbers' order.
    """
    codes, (low, high) = table[:, :1].view(np.uint32), np.hsplit(table[:, 1:].view(np.uint32), 2)
    if not codes.any():
        return low.view(np.float32).astype(np.float64)
    if np.all(codes == _FLOAT64):
        return np.stack([low, high], axis=-1).view(np.float64)[..., 0]
    origins, codes = np.divmod(codes, _FROM_ZERO)
    bits = high.astype(np.uint64) << 32 | low
    upper = np.where(codes == _INT64, high.view(np.int32), high) * 2.0**32
    with np.errstate(invalid="ignore"):  # The words of other types may look like NaN.
        floats = np.where(codes == _FLOAT64, bits.view(np.float64), low.view(np.float32))
    values = np.where(codes < _INT64, floats, upper + low)
    rest = np.where(codes < _INT64, 0, low - ((upper + low) - upper))
    if len(at := np.flatnonzero(origins)):
        origin, given = origins[at, 0] - 1.0, values[at, 0]
        values[at, 0] = gap = origin - given
        with np.errstate(invalid="ignore"):  # This is Knuth's two-sum, which infinities make NaN.
            lost = (origin - (gap - (gap - origin))) - (given + (gap - origin))
        rest[at, 0] = np.nan_to_num(lost) - rest[at, 0]
    return values + 1j * rest if rest.any() else values

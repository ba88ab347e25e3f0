"""Hands host arrays to JAX, whole and unharmed.

JAX narrows 64-bit numbers, copies an array that isn't aligned, and reads an aligned one in place
and later, when its owner may have overwritten it.
"""

import math
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._kernels import wide
from metrix._kernels.window import Window
from metrix.inputs._layout import Arrays, Shape

ALIGNMENT = 64
_MIN_ALIGNED_BYTES = 2**15


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """A contiguous copy. Only a large one is aligned, since JAX copies a small one sooner."""
    if array.nbytes < _MIN_ALIGNED_BYTES and dtype is None:
        return array.copy()
    copy = aligned_empty(array.shape, array.dtype if dtype is None else dtype)
    with np.errstate(over="ignore"):
        copy[...] = array
    return copy


def score_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which class scores of this type are ranked."""
    return np.dtype(np.float32) if _would_narrow(dtype) else dtype


def packed(array: Any) -> Any:
    """A contiguous host array in a form that JAX won't narrow; anything else as it is."""
    is_wide = isinstance(array, np.ndarray) and _would_narrow(array.dtype)
    return wide.pack(array) if is_wide else array


def owned(batch: Arrays, *, scores: bool) -> Arrays:
    """The batch with copies of its host arrays, which JAX can read in place at any time."""

    def own(name: str, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        if name == "mask":
            return aligned_copy(array, np.dtype(bool))
        is_scores = scores and name == "preds"
        return packed(aligned_copy(array, score_type(array.dtype) if is_scores else None))

    return Arrays(*map(own, batch._fields, batch))


def window(table: NDArray[Any], start: int, stop: int) -> Window:
    """Rows of a contiguous table, in a view that is aligned. It reaches a little into the rows on
    either side, so those must exist and be at least `ALIGNMENT` bytes wide.
    """
    width, slack = table.shape[1], ALIGNMENT // table.itemsize
    offset = (table.ctypes.data + start * width * table.itemsize) % ALIGNMENT // table.itemsize
    view = table.reshape(-1)[start * width - offset : stop * width - offset + slack]
    return Window(view, np.int32(offset), (stop - start, width))


def _would_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 8 and not jax.enable_x64.value

"""Hands host arrays to JAX, without loss and without needless copies.

JAX narrows 64-bit numbers, copies an array that isn't aligned, and reads an aligned one in place
and later, when its owner may have overwritten it.
"""

import collections
import functools
import math
import weakref

import jax
import numpy as np

from metrix._kernels import wide
from metrix._kernels.window import Window
from metrix._util.typing import AnyArray, DType, HostArray, Shape

ALIGNMENT = 64
_MIN_ALIGNED_BYTES = 2**15
_MAX_SPARES = 4


def aligned_empty(shape: Shape, dtype: DType) -> HostArray:
    size = math.prod(shape) * dtype.itemsize
    return _aligned(np.empty(size + ALIGNMENT, np.uint8), size).view(dtype).reshape(shape)


def recycled(shape: Shape, dtype: DType) -> HostArray:
    """An aligned array of zeros or of old rows, whose memory is used again once nothing holds it.

    Fresh memory has to be mapped and cleared, which takes longer than copying rows into it.
    """
    size = math.prod(shape) * dtype.itemsize
    spares = _spare_memory(shape, dtype)
    try:
        memory = spares.pop()
    except IndexError:
        memory = _aligned(np.zeros(size + ALIGNMENT, np.uint8), size)
    # Every view of this array holds it, and so does JAX while it may still read one.
    lent = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(lent, spares.append, memory)
    return lent.view(dtype).reshape(shape)


@functools.lru_cache(maxsize=8)
def _spare_memory(shape: Shape, dtype: DType) -> collections.deque[HostArray]:
    return collections.deque(maxlen=_MAX_SPARES)


def _aligned(memory: HostArray, size: int) -> HostArray:
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def aligned_copy(array: HostArray, dtype: DType | None = None) -> HostArray:
    """A contiguous copy. Only a large one is aligned, since JAX copies a small one sooner."""
    if array.nbytes < _MIN_ALIGNED_BYTES and (dtype is None or dtype == array.dtype):
        return array.copy()
    copy = aligned_empty(array.shape, array.dtype if dtype is None else dtype)
    with np.errstate(over="ignore"):
        copy[...] = array
    return copy


def packed(array: AnyArray) -> AnyArray:
    """A host array in a form that JAX won't narrow; anything else as it is."""
    is_wide = isinstance(array, np.ndarray) and would_narrow(array.dtype)
    return wide.pack(array) if is_wide else array


def owned(array: AnyArray, dtype: DType | None = None) -> AnyArray:
    """A copy of a host array, which JAX can read in place at any time; anything else as it is."""
    return packed(aligned_copy(array, dtype)) if isinstance(array, np.ndarray) else array


def window(table: HostArray, start: int, stop: int) -> Window:
    """Rows of a contiguous table, in a view that is aligned. It reaches a little into the rows on
    either side, so those must exist and be at least `ALIGNMENT` bytes wide.
    """
    width, slack = table.shape[1], ALIGNMENT // table.itemsize
    offset = (table.ctypes.data + start * width * table.itemsize) % ALIGNMENT // table.itemsize
    view = table.reshape(-1)[start * width - offset : stop * width - offset + slack]
    return Window(view, np.int32(offset), (stop - start, width))


def would_narrow(dtype: DType) -> bool:
    return dtype.itemsize == 8 and not jax.enable_x64.value

"""Names for the types that several layers pass around."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]
# What a metric reads as: a number, or an array with an entry for each class or group.
Value: TypeAlias = float | np.number[Any] | HostArray

# Python's types cannot describe these, so the names only tell the reader what is meant.
# An array that is NumPy's on the host and JAX's inside a program, where it may be packed.
AnyArray: TypeAlias = Any
# Arrays in nested tuples, lists, dicts and registered classes.
PyTree: TypeAlias = Any
# A metric's accumulators by name.
Totals: TypeAlias = dict[str, PyTree]
# Whatever a user passes as an array: one of any library, a list of numbers, or a list of arrays.
ArrayLike: TypeAlias = Any

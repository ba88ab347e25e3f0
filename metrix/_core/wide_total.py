"""The number that `sum_metric` starts as, in a metric written in MXNet's style."""

from typing import Any

import numpy as np

from metrix._core.convert import as_array


class WideTotal(float):
    """A plain float takes the type of a float32 array added to it, and then stops counting."""

    def __add__(self, other: Any) -> Any:
        total = float(self) + widened(other)
        return WideTotal(total) if isinstance(total, float) else total


def widened(value: Any) -> Any:
    """A Python number or a 64-bit NumPy array, so that adding to it for long loses nothing."""
    if isinstance(value, int | float):
        return value
    array = np.asarray(as_array(np.asarray(value) if value is None else value, "a metric's total"))
    array = array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)
    return array if array.ndim else array.item()

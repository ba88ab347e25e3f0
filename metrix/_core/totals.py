"""Arithmetic on `sum_metric` and `num_inst`, the totals of a metric in MXNet's style."""

from typing import Any, TypeAlias

import numpy as np

from metrix._engine.convert import as_array

# A number, an array, or a list of them with one for each of a metric's values.
Total: TypeAlias = Any

# The attributes that hold totals. Checkpoints store these names.
ATTRIBUTES = ("sum_metric", "num_inst", "_global", "_closed", "_shared")


class WideTotal(float):
    """A total that stays 64 bits wide, and notes whether a new total was worked out from it.

    A plain float would take the type of a float32 array that is added to it, and stop counting.
    """

    was_read = False

    def __float__(self) -> float:
        self.was_read = True
        return super().__float__()

    def __add__(self, other: Total) -> Total:
        total = float(self) + widened(other)
        return WideTotal(total) if isinstance(total, float) else total

    def __sub__(self, other: Total) -> Total:
        return self + -widened(other)

    __radd__ = __add__


def widened(value: Total) -> Total:
    """A Python number or a 64-bit NumPy array, so that adding to it for long loses nothing."""
    if isinstance(value, int | float):
        return value
    array = np.asarray(as_array(np.asarray(value) if value is None else value, "a metric's total"))
    array = array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)
    return array if array.ndim else array.item()


def plus(a: Total, b: Total) -> Total:
    return list(map(plus, a, b)) if isinstance(a, list) and isinstance(b, list) else a + b


def zeros_like(total: Total) -> Total:
    if isinstance(total, list):
        return list(map(zeros_like, total))
    if isinstance(total, np.ndarray) and total.ndim:
        return np.zeros_like(total)
    return 0 if isinstance(total, int | np.integer) else WideTotal()


def copied(total: Total) -> Total:
    """A copy that `+=` on the original does not reach."""
    if isinstance(total, list):
        return list(map(copied, total))
    return total.copy() if isinstance(total, np.ndarray) else total

"""The least and the greatest value in each bin of a histogram."""

from typing import Any, Self

import numpy as np
from jax import Array

from metrix._util.arrays import scattered, xp
from metrix._util.typing import AnyArray
from metrix.accumulators._base import Accumulator
from metrix.accumulators._weights import Weights, along_rows


class Spans(Accumulator, _knows_groups=True):
    """The bounds of each bin's values, which tell a bin of equal values from one of close ones."""

    low: AnyArray
    high: AnyArray

    @classmethod
    def empty(cls, bins: int) -> Self:
        return cls(*(np.broadcast_to(np.float32(bound), (bins,)) for bound in (np.inf, -np.inf)))

    @staticmethod
    def of(index: Array, values: Array, weights: Weights, bins: int) -> "_BinnedValues":
        """Values and their bins, each of shape `(rows, ...)`, to be merged into `Spans`."""
        if weights.groups is not None:
            index = along_rows(weights.groups.ids, index) * bins + index
        return _BinnedValues(weights.kept(index, 2**31 - 1).ravel(), values.astype("f4").ravel())

    def merge(self, other: "Spans | _BinnedValues") -> Self:
        if isinstance(other, Spans):
            return type(self)(xp.minimum(self.low, other.low), xp.maximum(self.high, other.high))
        low = scattered(self.low.ravel(), other.index, other.values, "min")
        high = scattered(self.high.ravel(), other.index, other.values, "max")
        return type(self)(low.reshape(self.low.shape), high.reshape(self.high.shape))


class _BinnedValues(Accumulator):
    index: Array
    values: Array

    def merge(self, other: Any) -> Any:
        return other.merge(self)

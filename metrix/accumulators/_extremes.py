"""The least and the greatest value."""

from typing import Self

import numpy as np

from metrix._kernels import order, wide
from metrix._kernels.wide import Numbers
from metrix._util.arrays import xp
from metrix._util.typing import AnyArray, Floats, Shape
from metrix.accumulators._base import Accumulator
from metrix.accumulators._weights import Weights


class Extremes(Accumulator, _knows_groups=True):
    """The least and the greatest of the kept values, in float32.

    >>> import jax.numpy as jnp
    >>> bounds = Extremes.of(jnp.array([3.0, -1.0]), Weights(jnp.ones(2, bool)))
    >>> float(bounds.minimum), float(bounds.maximum)
    (-1.0, 3.0)
    """

    low: AnyArray
    high: AnyArray

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls(*(np.broadcast_to(np.float32(bound), shape) for bound in (np.inf, -np.inf)))

    @classmethod
    def of(cls, values: Numbers, weights: Weights) -> Self:
        """Bound `values` of shape `(rows, *shape)`."""
        # A CPU finds the extremes of integers in vectors, but those of floats one by one.
        keys = order.key(wide.float32(values))
        inverted_low, high = weights.greatest(~keys, keys)
        return cls(order.from_key(~inverted_low), order.from_key(high))

    def merge(self, other: Self) -> Self:
        return type(self)(xp.minimum(self.low, other.low), xp.maximum(self.high, other.high))

    @property
    def minimum(self) -> Floats:
        """The least value; NaN without rows."""
        return self._or_nan(self.low)

    @property
    def maximum(self) -> Floats:
        """The greatest value; NaN without rows."""
        return self._or_nan(self.high)

    def _or_nan(self, bound: AnyArray) -> Floats:
        seen = np.asarray(self.low) <= np.asarray(self.high)
        return np.where(seen, np.asarray(bound, np.float64), np.nan)

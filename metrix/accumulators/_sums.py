"""Sums, counts and averages."""

from typing import Self

import numpy as np
from jax import Array

from metrix._kernels import limbs
from metrix._kernels.wide import Numbers
from metrix._util.arrays import xp
from metrix._util.typing import AnyArray, Floats, HostArray, Shape
from metrix.accumulators._base import Accumulator
from metrix.accumulators._weights import Weights, along_rows


class Total(Accumulator):
    """Whatever merges by addition. It keeps 72 bits, within float32's range."""

    limbs: AnyArray

    @classmethod
    def _zeros(cls, shape: Shape) -> Self:
        # A broadcast takes no memory, so a state's size can be checked before it is allocated.
        return cls(np.broadcast_to(np.float32(0), (*shape, limbs.LIMBS)))

    def merge(self, other: Self) -> Self:
        return type(self)(limbs.add(self.limbs, other.limbs))

    @property
    def value(self) -> HostArray:
        """The total, in float64."""
        return limbs.to_host_float(self.limbs)


class Sum(Total, _knows_groups=True, _adds=True):
    """The weighted sum of values.

    >>> weights = Weights(np.array([True, True, False]), np.array([1.0, 2.0, 1.0]))
    >>> float(Sum.of(np.array([1.0, 3.0, np.nan]), weights).value)
    7.0
    """

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls._zeros(shape)

    @classmethod
    def of(cls, values: Numbers, weights: Weights) -> Self:
        """Add up `values` of shape `(rows, *shape)`."""
        return weights.summed(lambda _, total: cls(limbs.of(total)), values)


class Tally(Total):
    """A total of weights, which is exact up to 2**63 while they are whole."""

    @property
    def value(self) -> HostArray:
        """The count: int64 if every entry is whole, otherwise float64."""
        host = np.asarray(self.limbs)
        if np.array_equal(host, np.rint(host)) and host.max(initial=0) <= 2.0**63:
            whole = limbs.to_host_int(self.limbs)
            if whole.min(initial=0) >= 0:
                return whole
        return limbs.to_host_float(self.limbs)


class Count(Tally, _knows_groups=True, _adds=True):
    """The weight of the rows where a flag is set.

    >>> int(Count.of(np.array([True, False]), Weights(np.ones(2, bool))).value)
    1
    """

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls._zeros(shape)

    @classmethod
    def of(cls, flags: Array, weights: Weights) -> Self:
        """Count the true `flags`, of shape `(rows, *shape)`."""
        return weights.summed(lambda _, count: cls(limbs.of(count)), xp.asarray(flags, bool))


class Average(Accumulator, _knows_groups=True, _adds=True):
    """The weighted mean of values, kept as a sum and a weight.

    >>> float(Average.of(np.array([1.0, 4.0]), Weights(np.ones(2, bool))).value)
    2.5
    """

    total: Sum
    weight: Count

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls(Sum.empty(shape), Count.empty())

    @classmethod
    def of(cls, values: Numbers, weights: Weights) -> Self:
        """Average `values` of shape `(rows, *shape)`. Booleans give the share that is true."""
        return weights.summed(
            lambda n, total: cls(Sum(limbs.of(total)), Count(limbs.of(n))), values
        )

    def merge(self, other: Self) -> Self:
        return type(self)(self.total.merge(other.total), self.weight.merge(other.weight))

    @property
    def value(self) -> Floats:
        """The mean; NaN without rows."""
        return ratio(self.total, self.weight)


def ratio(total: Total, weight: Total) -> Floats:
    numerator: AnyArray = total.value
    denominator: AnyArray = weight.value
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(numerator / along_rows(denominator, numerator))

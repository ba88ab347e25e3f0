"""Sums, counts and averages."""

from collections.abc import Callable
from typing import Self, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels import limbs, passes
from metrix._kernels.passes import Steps
from metrix._util.typing import AnyArray, Floats, HostArray, Shape
from metrix.accumulators._base import Accumulator
from metrix.accumulators._weights import Values, Weights, along_rows, as_parts

T = TypeVar("T")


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

    >>> weights = Weights(jnp.array([True, True, False]), jnp.array([1.0, 2.0, 1.0]))
    >>> float(Sum.of(jnp.array([1.0, 3.0, jnp.nan]), weights).value)
    7.0
    """

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls._zeros(shape)

    @classmethod
    def of(cls, values: Values, weights: Weights) -> Self:
        """Add up `values` of shape `(rows, *shape)`."""
        return weights._summary(_single(cls, weights._sum(as_parts(values))))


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

    >>> int(Count.of(jnp.array([True, False]), Weights(jnp.ones(2, bool))).value)
    1
    """

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls._zeros(shape)

    @classmethod
    def of(cls, flags: Array, weights: Weights) -> Self:
        """Count the true `flags`, of shape `(rows, *shape)`."""
        return weights._summary(_single(cls, weights._count(jnp.asarray(flags, bool))))


class Average(Accumulator, _knows_groups=True, _adds=True):
    """The weighted mean of values, kept as a sum and a weight.

    >>> float(Average.of(jnp.array([1.0, 4.0]), Weights(jnp.ones(2, bool))).value)
    2.5
    """

    total: Sum
    weight: Count

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls(Sum.empty(shape), Count.empty())

    @classmethod
    def of(cls, values: Values, weights: Weights) -> Self:
        """Average `values` of shape `(rows, *shape)`. Booleans give the share that is true."""
        is_flags = not isinstance(values, tuple) and values.dtype == bool
        wanted = weights._count(cast(Array, values)) if is_flags else weights._sum(as_parts(values))

        def steps() -> Steps[Self]:
            total, weight = yield [wanted, weights._total()]
            return cls(Sum(total), Count(weight))

        return weights._summary(steps())

    def merge(self, other: Self) -> Self:
        return type(self)(self.total.merge(other.total), self.weight.merge(other.weight))

    @property
    def value(self) -> Floats:
        """The mean; NaN without rows."""
        return ratio(self.total, self.weight)


def _single(make: Callable[[Array], T], wanted: passes.Total) -> Steps[T]:
    (found,) = yield [wanted]
    return make(found)


def ratio(total: Total, weight: Total) -> Floats:
    numerator: AnyArray = total.value
    denominator: AnyArray = weight.value
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(numerator / along_rows(denominator, numerator))

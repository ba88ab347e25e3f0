"""Centred moments, which stay accurate however far the values lie from zero."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels import limbs, reduce, wide
from metrix._util.typing import AnyArray, Floats, Shape
from metrix.accumulators._base import Accumulator
from metrix.accumulators._sums import Count, Sum, ratio
from metrix.accumulators._weights import Values, Weights, along_rows, as_parts, safe_divide


class Moments(Accumulator, _knows_groups=True):
    """The weight, the mean and the sum of squared deviations of values.

    >>> moments = Moments.of(jnp.array([1.0, 5.0]), Weights(jnp.ones(2, bool)))
    >>> float(moments.mean), float(moments.variance)
    (3.0, 4.0)
    """

    weight: Count
    centre: Sum
    squares: Sum

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls(Count.empty(), Sum.empty(shape), Sum.empty(shape))

    @classmethod
    def of(cls, values: Values, weights: Weights) -> Self:
        """Summarize `values` of shape `(rows, *shape)`."""
        return cls._with_deviations(values, weights)[0]

    @classmethod
    def _with_deviations(cls, values: Values, weights: Weights) -> tuple[Self, Array]:
        parts, weights = as_parts(values), weights._inexact()
        weight = weights._total()
        # Measuring from one of the values makes a constant's deviations exactly zero.
        origin = [_heaviest_row(part, weights) for part in parts]
        offsets = wide.subtract(parts, tuple(weights._per_row(part) for part in origin))
        mean_offset = weights._mean((offsets,), weight)
        deviations = offsets - weights._per_row(mean_offset)
        centre = limbs.from_float(mean_offset)
        for part in origin:
            centre = limbs.add(centre, limbs.from_float(part))
        return cls(Count(weight), Sum(centre), Sum.of(deviations**2, weights)), deviations

    def merge(self, other: Self) -> Self:
        gap, share, other_share = self._gap(other)
        xp = limbs.namespace(gap)
        # The heavier side moves least, so starting from it rounds least.
        from_self = other_share <= share
        start = xp.where(from_self[..., None], self.centre.limbs, other.centre.limbs)
        step = xp.where(from_self, gap * other_share, -gap * share)
        return type(self)(
            self.weight.merge(other.weight),
            Sum(limbs.add(start, limbs.from_float(step))),
            self._pool(other, self.squares.merge(other.squares), gap, gap),
        )

    def _gap(self, other: Self) -> tuple[Array, Array, Array]:
        """How far the other mean lies from this one, and each side's share of the weight."""
        gap = limbs.difference(other.centre.limbs, self.centre.limbs)
        mine, theirs = (along_rows(limbs.to_float(m.weight.limbs), gap) for m in (self, other))
        return gap, safe_divide(mine, mine + theirs), safe_divide(theirs, mine + theirs)

    def _pool(self, other: Self, within: Sum, x_gap: Array, y_gap: Array) -> Sum:
        """Add the products of deviations that lie between the two sides (Chan et al., 1979)."""
        weight = along_rows(limbs.to_float(self.weight.limbs), x_gap)
        between = (x_gap * (weight * self._gap(other)[2])) * y_gap
        return within.merge(Sum(limbs.from_float(between)))

    @property
    def mean(self) -> Floats:
        """The weighted mean; NaN without rows."""
        weight: AnyArray = self.weight.value
        centre: AnyArray = self.centre.value
        return np.where(along_rows(weight, centre) > 0, centre, np.nan)

    @property
    def variance(self) -> Floats:
        """The weighted population variance; NaN without rows."""
        return ratio(self.squares, self.weight)


class Comoments(Accumulator, _knows_groups=True):
    """The moments of two series, and the sum of the products of their deviations.

    >>> x, y = jnp.array([1.0, 5.0]), jnp.array([2.0, 0.0])
    >>> float(Comoments.of(x, y, Weights(jnp.ones(2, bool))).covariance)
    -2.0
    """

    x: Moments
    y: Moments
    products: Sum

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls(Moments.empty(shape), Moments.empty(shape), Sum.empty(shape))

    @classmethod
    def of(cls, x: Values, y: Values, weights: Weights) -> Self:
        """Summarize two series of shape `(rows, *shape)`."""
        x_moments, x_deviations = Moments._with_deviations(x, weights)
        y_moments, y_deviations = Moments._with_deviations(y, weights)
        return cls(x_moments, y_moments, Sum.of(x_deviations * y_deviations, weights._inexact()))

    def merge(self, other: Self) -> Self:
        gaps = self.x._gap(other.x)[0], self.y._gap(other.y)[0]
        products = self.x._pool(other.x, self.products.merge(other.products), *gaps)
        return type(self)(self.x.merge(other.x), self.y.merge(other.y), products)

    @property
    def covariance(self) -> Floats:
        """The weighted population covariance; NaN without rows."""
        return ratio(self.products, self.x.weight)


def _heaviest_row(values: Array, weights: Weights) -> Array:
    """The values of each group's last row of the greatest weight; zero for an empty group."""
    keep, groups = weights.keep, weights._groups
    if not len(keep):
        return jnp.zeros((*([] if groups is None else [groups.size]), *values.shape[1:]), "f4")

    def greatest(per_row: Array) -> Array:
        if groups is None:
            return reduce.alone(reduce.maximum(per_row), 0)
        return jax.ops.segment_max(per_row, *groups)

    if weights.weight is not None:
        keep &= weights.weight == weights._per_row(greatest(weights._kept(weights.weight)))
    row = greatest(jnp.where(keep, jnp.arange(len(keep), dtype=jnp.int32), -1))
    picked = values.at[jnp.maximum(row, 0)].get(mode="promise_in_bounds")
    return jnp.where(along_rows(row >= 0, picked), picked, 0)

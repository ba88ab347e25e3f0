"""Centred moments, which stay accurate however far the values lie from zero."""

import functools
from typing import Self

import jax
import numpy as np
from jax import Array

from metrix._kernels import limbs, wide
from metrix._kernels.wide import Numbers
from metrix._util.arrays import xp
from metrix._util.typing import AnyArray, Floats, Shape
from metrix.accumulators._base import Accumulator
from metrix.accumulators._sums import Count, Sum, ratio
from metrix.accumulators._weights import Weights, along_rows, safe_divide

# Shares that were rounded may add up to this much.
_ROUNDING = 1.001


class Moments(Accumulator, _knows_groups=True):
    """The weight, the mean and the sum of squared deviations of values.

    >>> moments = Moments.of(np.array([1.0, 5.0]), Weights(np.ones(2, bool)))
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
    @limbs.in_float64
    def of(cls, values: Numbers, weights: Weights) -> Self:
        """Summarize `values` of shape `(rows, *shape)`."""
        origin, gaps = _shifted(values, weights)
        return weights.summed(functools.partial(cls._from_sums, origin), gaps, gaps * gaps)

    @classmethod
    def _from_sums(cls, origin: Numbers, weight: Array, gaps: Array, squares: Array) -> Self:
        mean = safe_divide(gaps, along_rows(weight, gaps))
        nearest, rest = wide.float64(origin)
        centre = limbs.of(nearest, rest + mean)
        return cls(Count(limbs.of(weight)), Sum(centre), Sum(limbs.of(squares - gaps * mean)))

    @limbs.in_float64
    def merge(self, other: Self) -> Self:
        gap, is_heavier, share, pull = between(self, other)
        # The heavier side moves least, so starting from it rounds least.
        start = xp.where(is_heavier[..., None], self.centre.limbs, other.centre.limbs)
        high, middle, low = xp.unstack(start.astype(np.float64), axis=-1)
        centre = limbs.of(high, middle + low + xp.where(is_heavier, gap, -gap) * share)
        squares = pooled(self.squares, other.squares, gap * pull * gap)
        return type(self)(self.weight.merge(other.weight), Sum(centre), squares)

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

    >>> x, y = np.array([1.0, 5.0]), np.array([2.0, 0.0])
    >>> float(Comoments.of(x, y, Weights(np.ones(2, bool))).covariance)
    -2.0
    """

    x: Moments
    y: Moments
    products: Sum

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        return cls(Moments.empty(shape), Moments.empty(shape), Sum.empty(shape))

    @classmethod
    @limbs.in_float64
    def of(cls, x: Numbers, y: Numbers, weights: Weights) -> "Comoments":
        """Summarize two series of shape `(rows, *shape)`."""
        (x_origin, a), (y_origin, b) = _shifted(x, weights), _shifted(y, weights)

        def make(weight: Array, a: Array, b: Array, aa: Array, bb: Array, ab: Array) -> "Comoments":
            products = Sum(limbs.of(ab - a * safe_divide(b, along_rows(weight, b))))
            first = Moments._from_sums(x_origin, weight, a, aa)
            return cls(first, Moments._from_sums(y_origin, weight, b, bb), products)

        return weights.summed(make, a, b, a * a, b * b, a * b)

    @limbs.in_float64
    def merge(self, other: Self) -> Self:
        (x_gap, *_, pull), (y_gap, *_) = between(self.x, other.x), between(self.y, other.y)
        products = pooled(self.products, other.products, x_gap * pull * y_gap)
        return type(self)(self.x.merge(other.x), self.y.merge(other.y), products)

    @property
    def covariance(self) -> Floats:
        """The weighted population covariance; NaN without rows."""
        return ratio(self.products, self.x.weight)


def too_light(moments: Moments, ddof: int) -> str | None:
    """Why a sample's variance cannot be had, if weights that count rows add up to too few."""
    weight = float(moments.weight.value)
    is_shares = weight < 2 or not weight.is_integer()  # Rows without weights give neither.
    if not (ddof and is_shares and weight < ddof * _ROUNDING and np.any(moments.squares.value > 0)):
        return None
    return (
        f"was given weights that add up to {weight:.3g}, but a sample's variance takes each weight "
        "as a count of rows; scale them to add up to the number of rows"
    )


def out_of_range(moments: Moments) -> str | None:
    """Why the variance is lost, if the values' squares don't fit a float32."""
    size, variance = abs(moments.mean), moments.variance
    if np.any(np.isfinite(size) & ~np.isfinite(variance)):
        return "was given numbers whose squares add up to over 3e38; pass them in a larger unit"
    if np.any((size > 0) & (size < 1e-15) & (variance < 1e-34)):
        return "was given numbers too small to square in a float32; pass them in a smaller unit"
    return None


def between(a: Moments, b: Moments) -> tuple[Array, Array, Array, Array]:
    """The gap between two means, whether the first side is the heavier, the lighter side's share of
    the weight, and the factor on a product of such gaps (Chan, Golub and LeVeque, 1979).
    """
    gap = limbs.difference(b.centre.limbs, a.centre.limbs)
    first, second = (along_rows(limbs.value(each.weight.limbs), gap) for each in (a, b))
    share = safe_divide(xp.minimum(first, second), first + second)
    return gap, first >= second, share, share * xp.maximum(first, second)


def pooled(a: Sum, b: Sum, across: Array) -> Sum:
    """Products of deviations within both sides, and across them."""
    return Sum(limbs.of(limbs.value(a.limbs) + limbs.value(b.limbs) + across))


def _shifted(values: Numbers, weights: Weights) -> tuple[Numbers, Array]:
    """The value in each group's heaviest row, and every value's gap from that.

    Such a value lies near enough to the mean that sums of the gaps and their squares don't cancel.
    """
    origin = weights.heaviest(values)
    return origin, wide.difference(values, jax.tree.map(weights.per_row, origin))

"""Centred moments, which stay accurate however far the values lie from zero."""

import functools
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels import limbs, order, wide
from metrix._kernels.passes import Steps
from metrix._util.typing import AnyArray, Floats, Shape
from metrix.accumulators._base import Accumulator
from metrix.accumulators._sums import Count, Sum, ratio
from metrix.accumulators._weights import Values, Weights, along_rows, as_parts, safe_divide

_SUM_UNIT = 2.0**32
# Shares that were rounded may add up to this much.
_ROUNDING = 1.001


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

        def steps() -> Steps[Self]:
            ((moments,), _) = yield from centred([as_parts(values)], weights)
            return cls(*moments)

        return weights._summary(steps())

    def merge(self, other: Self) -> Self:
        gap = limbs.difference(other.centre.limbs, self.centre.limbs)
        is_heavier, share, pull = self._shares(other, gap)
        xp = limbs.namespace(gap)
        # The heavier side moves least, so starting from it rounds least.
        start = xp.where(is_heavier[..., None], self.centre.limbs, other.centre.limbs)
        step = limbs.from_float(xp.where(is_heavier, gap, -gap) * share)
        squares = pooled(self.squares, other.squares, (gap * pull) * gap)
        return type(self)(self.weight.merge(other.weight), Sum(limbs.add(start, step)), squares)

    def _shares(self, other: Self, like: Array) -> tuple[Array, Array, Array]:
        """Whether this side is the heavier, the lighter side's share of the weight, and the factor
        on the product of the gaps between their means (Chan, Golub and LeVeque, 1979).
        """
        mine, theirs = (along_rows(limbs.to_float(m.weight.limbs), like) for m in (self, other))
        xp = limbs.namespace(mine, theirs)
        share = safe_divide(xp.minimum(mine, theirs), mine + theirs)
        return mine >= theirs, share, share * xp.maximum(mine, theirs)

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

        def steps() -> Steps[Self]:
            (first, second), products = yield from centred([as_parts(x), as_parts(y)], weights)
            return cls(Moments(*first), Moments(*second), products)

        return weights._summary(steps())

    def merge(self, other: Self) -> Self:
        x_gap = limbs.difference(other.x.centre.limbs, self.x.centre.limbs)
        y_gap = limbs.difference(other.y.centre.limbs, self.y.centre.limbs)
        between = (x_gap * self.x._shares(other.x, x_gap)[2]) * y_gap
        products = pooled(self.products, other.products, between)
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


def pooled(mine: Sum, theirs: Sum, between: Array) -> Sum:
    """Products of deviations within both sides, and between them."""
    return mine.merge(Sum(limbs.from_float(limbs.to_float(theirs.limbs) + between)))


def centred(
    series: Sequence[wide.Parts], weights: Weights
) -> Steps[tuple[list[tuple[Count, Sum, Sum]], Sum]]:
    """The fields of each series' `Moments`, and the summed products of the first's and the last's
    deviations. One pass guesses each mean, and a second measures the values from the guess.
    """
    weights = weights._inexact()
    origins: list[wide.Parts] = [()] * len(series)
    if weights.weight is not None or any(len(parts) > 1 for parts in series):
        # One float32 cannot guess such a mean closely enough, but it can guess its offset from one
        # of the values.
        row = yield from _heaviest_row(weights)
        origins = [tuple(_at_row(part, row) for part in parts) for parts in series]
    offsets = [
        wide.subtract(parts, tuple(map(weights._per_row, origin))) if origin else parts[0]
        for parts, origin in zip(series, origins, strict=True)
    ]

    # The sum of huge values would overflow, and so would the square of their guess's error. So the
    # first is taken in a large unit, and so are the gaps from a huge guess.
    weight, *found = yield [weights._total(), *(weights._sum((x / _SUM_UNIT,)) for x in offsets)]
    count = along_rows(limbs.to_float(weight), limbs.to_float(found[0]))
    share = safe_divide(jnp.ones_like(count), count)
    guesses = [limbs.to_float(total) * share * _SUM_UNIT for total in found]

    gaps = [x - weights._per_row(guess) for x, guess in zip(offsets, guesses, strict=True)]
    gaps = [x * _scale(weights._per_row(guess)) for x, guess in zip(gaps, guesses, strict=True)]
    scales = list(map(_scale, guesses))
    guesses = [guess * scale for guess, scale in zip(guesses, scales, strict=True)]
    pairs = sorted({(0, 0), (0, len(gaps) - 1), (len(gaps) - 1,) * 2})
    terms = [*gaps, *(gaps[a] * gaps[b] for a, b in pairs)]
    found = list(map(limbs.to_float, (yield [weights._sum((term,)) for term in terms])))

    # The sums are moved to the float32 nearest to each mean before the rest is taken off. Where the
    # values hardly differ, that step is exact, so nothing cancels.
    nearest = [g + s * share for g, s in zip(guesses, found, strict=False)]
    moves = [a - b for a, b in zip(nearest, guesses, strict=True)]
    rests = [total - move * count for total, move in zip(found, moves, strict=False)]
    offsets = [rest * share for rest in rests]
    products = {
        (a, b): (total - moves[a] * found[b] - moves[b] * rests[a]) - rests[a] * offsets[b]
        for (a, b), total in zip(pairs, found[len(gaps) :], strict=True)
    }
    fields = []
    for a, origin in enumerate(origins):
        centre = limbs.stack(nearest[a], offsets[a], jnp.zeros_like(offsets[a]))
        centre = centre / scales[a][..., None]
        centre = functools.reduce(limbs.add, map(limbs.from_float, origin), centre)
        # What is within the rounding error of the raw squares is that of a constant series.
        is_noise = products[a, a] < 3e-7 * found[len(gaps) + pairs.index((a, a))]
        squares = limbs.from_float(jnp.where(is_noise, 0, products[a, a]) / scales[a] ** 2)
        fields.append((Count(weight), Sum(centre), Sum(squares)))
    return fields, Sum(limbs.from_float(products[0, len(gaps) - 1] / (scales[0] * scales[-1])))


def _scale(guess: Array) -> Array:
    return jnp.where(abs(guess) > 2.0**70, np.float32(2.0**-60), np.float32(1))


def _heaviest_row(weights: Weights) -> Steps[Array]:
    """Each group's last row of the greatest weight. For an empty group it is negative."""
    if weights.weight is not None:
        (greatest,) = yield [weights._max(order.key(weights.weight))]
        weights = weights.where(order.key(weights.weight) == weights._per_row(greatest))
    (row,) = yield [weights._max(jnp.arange(len(weights.keep), dtype=jnp.int32))]
    return row


def _at_row(values: Array, row: Array) -> Array:
    if not len(values):
        return jnp.zeros((*row.shape, *values.shape[1:]), values.dtype)
    picked = values.at[jnp.maximum(row, 0)].get(mode="promise_in_bounds")
    return jnp.where(along_rows(row >= 0, picked), picked, 0)

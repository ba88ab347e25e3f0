"""The covariance matrix of vectors, which stays accurate however far they lie from zero."""

from typing import Self

import jax
import numpy as np

from metrix._kernels import limbs, wide
from metrix.accumulators._base import Accumulator
from metrix.accumulators._moments import Moments, between
from metrix.accumulators._sums import Sum
from metrix.accumulators._weights import Weights, finish


class Covariances(Accumulator):
    """The moments of each entry, and the summed products of each pair's deviations."""

    moments: Moments
    products: Sum

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(Moments.empty((size,)), Sum.empty((size, size)))

    @classmethod
    def of(cls, vectors: wide.Numbers, weights: Weights) -> Self:
        """Summarize `vectors` of shape `(rows, size)`."""
        moments = finish(Moments.of(vectors, weights))
        gaps = weights.kept(wide.subtract(vectors, limbs.value(moments.centre.limbs[None])))
        weighted = gaps if weights.weight is None else weights.kept(gaps * weights.weight[:, None])
        with jax.default_matmul_precision("highest"):
            return cls(moments, Sum(limbs.of(weighted.T @ gaps)))

    @limbs.in_float64
    def merge(self, other: Self) -> Self:
        # XLA would work an elementwise gap out again for each of the many products, but not a sum.
        ends = other.moments.centre.limbs.astype(np.float64), self.moments.centre.limbs
        gap, pull = (ends[0] - ends[1]).sum(axis=-1), between(self.moments, other.moments)[-1]
        across = (gap * pull)[..., :, None] * gap[..., None, :]
        added = Sum(limbs.of((limbs.value(other.products.limbs) + across).astype(np.float32)))
        return type(self)(self.moments.merge(other.moments), self.products.merge(added))

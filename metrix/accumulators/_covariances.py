"""The covariance matrix of vectors, which stays accurate however far they lie from zero."""

from typing import Self

import jax.numpy as jnp
from jax import lax

from metrix._kernels import limbs, wide
from metrix._kernels.passes import Steps
from metrix.accumulators._base import Accumulator
from metrix.accumulators._moments import Moments, centred, pooled
from metrix.accumulators._sums import Sum
from metrix.accumulators._weights import Weights


class Covariances(Accumulator):
    """The moments of each entry, and the summed products of each pair's deviations."""

    moments: Moments
    products: Sum

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(Moments.empty((size,)), Sum.empty((size, size)))

    @classmethod
    def of(cls, vectors: wide.Parts, weights: Weights) -> Self:
        """Summarize `vectors` of shape `(rows, size)`."""

        def steps() -> Steps[Self]:
            ((fields,), _) = yield from centred([vectors], weights)
            moments = Moments(*fields)
            centre = tuple(jnp.unstack(moments.centre.limbs[None], axis=-1))
            gaps = weights._kept(wide.subtract(vectors, centre))
            weighted = (
                gaps if weights.weight is None else weights._kept(gaps * weights.weight[:, None])
            )
            products = jnp.matmul(weighted.T, gaps, precision=lax.Precision.HIGHEST)
            return cls(moments, Sum(limbs.from_float(products)))

        return weights._summary(steps())

    def merge(self, other: Self) -> Self:
        gap = limbs.difference(other.moments.centre.limbs, self.moments.centre.limbs)
        pull = self.moments._shares(other.moments, gap)[2]
        between = (gap * pull)[..., :, None] * gap[..., None, :]
        return type(self)(
            self.moments.merge(other.moments), pooled(self.products, other.products, between)
        )

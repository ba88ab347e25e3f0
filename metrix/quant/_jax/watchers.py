"""The summaries that can be taken of layers' inputs. A mask is as for `Activations.of`."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from metrix._models import Mask
from metrix._util.typing import AnyArray
from metrix.accumulators import Accumulator
from metrix.quant._calibration.activations import Activations, fitted
from metrix.quant._jax.graph import Site


class ActivationWatcher(NamedTuple):
    """Takes the extremes and the histogram, from which ranges are chosen."""

    mask: Mask

    def summary(self, site: Site, x: Array) -> Activations:
        return Activations.of(site.layout.channels_last(x), -1, self.mask)

    def empty(self, site: Site) -> Activations:
        return Activations.empty(site.channels)


class Gram(Accumulator):
    """X^T X of the rows X that a weight multiplies, shaped `(groups or 1, terms, terms)`."""

    matrices: AnyArray

    def merge(self, other: Self) -> Self:
        return type(self)(self.matrices + other.matrices)


class GramWatcher(NamedTuple):
    """Takes what GPTQ needs. Values that are masked or not finite count as zero."""

    mask: Mask

    def summary(self, site: Site, x: Array) -> Gram:
        x = site.layout.channels_last(x).astype(jnp.float32)
        keep = jnp.isfinite(x)
        if (mask := fitted(self.mask, x.shape[:-1])) is not None:
            keep &= mask[..., None]
        rows = site.layout.rows(jnp.where(keep, x, 0))
        return Gram(jnp.einsum("gri,grj->gij", rows, rows, precision="highest"))

    def empty(self, site: Site) -> Gram:
        groups, terms = site.layout.term_channels().shape
        return Gram(jnp.zeros((groups, terms, terms), jnp.float32))

"""The summaries that can be taken of layers' inputs. A mask is as for `Activations.of`."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._models import Mask
from metrix._util.typing import AnyArray
from metrix.accumulators import Accumulator
from metrix.quant._calibration.activations import Activations, fitted
from metrix.quant._jax.graph import Site
from metrix.quant._kernels.gptq import unit_length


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GramWatcher:
    """Takes what this `version` of GPTQ needs."""

    mask: Mask
    version: int = dataclasses.field(metadata={"static": True})

    def summary(self, site: Site, x: Array) -> Gram:
        rows = _rows(site, x, self.mask)
        if self.version > 1 and site.kind == "linear":
            rows = unit_length(rows)
        return Gram(jnp.einsum("gri,grj->gij", rows, rows, precision="highest"))

    def empty(self, site: Site) -> Gram:
        groups, terms = site.layout.term_channels().shape
        return Gram(jnp.zeros((groups, terms, terms), jnp.float32))


class SampledRows(Accumulator):
    """The rows with the highest random keys, shaped `(groups or 1, count, terms)`."""

    rows: AnyArray
    keys: AnyArray

    def merge(self, other: Self) -> Self:
        """A layer in a loop is seen once for each turn, and the turns' keys are alike."""
        keys, at = lax.top_k(jnp.concatenate([self.keys, other.keys]), len(self.keys))
        return type(self)(jnp.concatenate([self.rows, other.rows], axis=1)[:, at], keys)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowWatcher:
    """Takes a few of the rows that each weight multiplies, with zeros for any that it lacks."""

    mask: Mask
    count: int = dataclasses.field(metadata={"static": True})

    def summary(self, site: Site, x: Array) -> SampledRows:
        rows = _rows(site, x, self.mask)
        keys = np.random.default_rng(0).random(rows.shape[1], np.float32)
        return self.empty(site).merge(SampledRows(rows, jnp.where(rows.any((0, 2)), keys, 0)))

    def empty(self, site: Site) -> SampledRows:
        groups, terms = site.layout.term_channels().shape
        rows = jnp.zeros((groups, self.count, terms), jnp.float32)
        return SampledRows(rows, jnp.zeros(self.count, jnp.float32))


def _rows(site: Site, x: Array, mask: Mask) -> Array:
    """What the weight's matrices multiply. Values that are masked or not finite become zero."""
    x = site.layout.channels_last(x).astype(jnp.float32)
    keep = jnp.isfinite(x)
    if (kept := fitted(mask, x.shape[:-1])) is not None:
        keep &= kept[..., None]
    return site.layout.rows(jnp.where(keep, x, 0))

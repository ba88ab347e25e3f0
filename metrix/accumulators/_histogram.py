"""Counts by bin, updated in time that follows the batch and not the number of bins."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels import limbs, totals
from metrix._util.arrays import is_on_host, scattered, xp
from metrix._util.typing import HostArray
from metrix.accumulators._base import Accumulator
from metrix.accumulators._sums import Tally
from metrix.accumulators._weights import Weights, along_rows

# Touching every bin beats finding the touched ones until bins outnumber entries by about this much.
_SPARSE_RATIO = 8
_MAX_SPARSE_ENTRIES = 2**24  # Entries are numbered in a float32.


class Histogram(Tally, _knows_groups=True, _adds=True):
    """The weight in each of a fixed number of bins. Reshape `value` for a table.

    >>> Histogram.of(jnp.array([0, 2, 2]), Weights(jnp.ones(3, bool)), bins=3).value.tolist()
    [1, 0, 2]
    """

    @classmethod
    def empty(cls, bins: int) -> Self:
        return cls._zeros((bins,))

    @classmethod
    def of(cls, index: Array, weights: Weights, bins: int) -> "Histogram":
        """Add each row's weight to the bins in `index`, of shape `(rows, ...)`.

        An index outside `range(bins)` is left out. The result is meant to be merged into a
        histogram; it may hold just the entries, and then builds its table when that is read.
        """
        index = weights.kept(index.astype(np.int32), -1)
        inside = (index >= 0) & (index < bins)
        shape: tuple[int, ...] = (bins,)
        if (groups := weights.groups) is not None:
            index, shape = along_rows(groups.ids, index) * bins + index, (groups.size, bins)
        weight = weights.weight
        if weight is not None:
            weight = xp.where(inside, along_rows(weight, index), 0).ravel()
        entries = _Entries(xp.where(inside, index, math.prod(shape)).ravel(), weight, shape)
        if 0 < index.size < min(math.prod(shape) // _SPARSE_RATIO, _MAX_SPARSE_ENTRIES):
            return entries  # type: ignore[return-value]
        return cls(entries.limbs)

    def merge(self, other: "Histogram | _Entries") -> Self:
        if isinstance(other, _Entries):
            return type(self)(other.added_to(self.limbs))
        return type(self)(limbs.add(self.limbs, other.limbs))


class _Entries(Accumulator):
    """A histogram of one batch, held as its entries. It stands in for a `Histogram`."""

    index: Array
    weight: Array | None
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def limbs(self) -> Array:
        table = self._totals(totals.Segments(self.index, math.prod(self.shape)))
        return table.reshape(*self.shape, limbs.LIMBS)

    @property
    def value(self) -> HostArray:
        return self._as_table().value

    def merge(self, other: Any) -> Any:
        return self._as_table().merge(other)

    def _as_table(self) -> Histogram:
        return Histogram(self.limbs)

    def _totals(self, segments: totals.Segments) -> Array:
        term = xp.ones_like(self.index) if self.weight is None else self.weight
        return xp.asarray(limbs.of(*totals.sums([term], segments)))

    def added_to(self, table: Array) -> Array:
        if is_on_host(table, self.index):
            cells, (touched, at) = table.reshape(-1, limbs.LIMBS), xp.unique_inverse(self.index)
            added = self._totals(totals.Segments(at, len(touched)))
            new = limbs.add(cells.take(touched, axis=0, mode="clip"), added)
            return scattered(cells, touched, new, "set").reshape(table.shape)
        cells = jnp.asarray(table).reshape(-1, limbs.LIMBS)
        old = cells.at[self.index].get(mode="clip")
        # Entries of one bin must be added up first. Each writes its number into the bin and reads
        # back the number that won. Making the numbers depend on `old` tells XLA that the bins
        # are read before they are written; otherwise it copies the table.
        numbers = jnp.arange(len(old), dtype=np.float32) + (old.min(axis=1) > np.inf).astype("f4")
        cells = cells.at[self.index, 0].set(numbers, mode="drop")
        winner = cells.at[self.index, 0].get(mode="fill", fill_value=len(old)).astype(np.int32)
        added = self._totals(totals.Segments(winner, len(old))).at[winner].get(mode="clip")
        return cells.at[self.index].set(limbs.add(old, added), mode="drop").reshape(table.shape)

"""The rows themselves while they are few, in a state of a fixed size."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from metrix._kernels import limbs
from metrix._util.typing import AnyArray, Floats
from metrix.accumulators._base import Accumulator
from metrix.accumulators._kept import as_words
from metrix.accumulators._weights import Weights


class FirstRows(Accumulator, _knows_groups=True):
    """Every row that counts, with its weight, until there are more than its table holds.

    Attributes:
        table: each row's words, and then the bits of its float32 weight.
        count: how many rows there have been, as a float32. The table means nothing once that is
            above its length.
    """

    table: AnyArray
    count: AnyArray

    @classmethod
    def empty(cls, capacity: int, width: int) -> Self:
        return cls(np.broadcast_to(np.uint32(0), (capacity, width + 1)), np.zeros((), np.float32))

    @staticmethod
    def of(words: Array, weights: Weights) -> "_Batch":
        """Rows of uint32 words, to be merged into `FirstRows`."""
        weight = jnp.where(weights.keep, 1 if weights.weight is None else weights.weight, 0)
        return _Batch(words, as_words(weight), weights._groups and weights._groups.ids)

    def merge(self, other: "FirstRows | _Batch") -> Self:
        if isinstance(other, _Batch):
            return type(self)(*other.appended_to(jnp.asarray(self.table), jnp.asarray(self.count)))
        xp, capacity = limbs.namespace(self.table, other.table), self.table.shape[-2]
        filled = xp.minimum(self.count, capacity).astype(np.int32)[..., None, None]
        beyond = np.arange(capacity, dtype=np.int32).reshape(*[1] * self.count.ndim, -1, 1) - filled
        theirs = xp.take_along_axis(other.table, xp.maximum(beyond, 0), axis=-2)
        return type(self)(xp.where(beyond < 0, self.table, theirs), self.count + other.count)

    @property
    def is_whole(self) -> bool:
        return bool(self.count <= len(self.table))

    def read(self) -> tuple[NDArray[np.float32], Floats]:
        """As `KeptRows.read`, if it `is_whole`."""
        table = np.array(self.table[: int(self.count)]).view(np.float32)
        return table[:, :-1], table[:, -1].astype(np.float64)


class _Batch(Accumulator):
    """One batch, with the rows that were left out still in it. Their weight is zero."""

    words: Array
    weight: Array
    group: Array | None

    def merge(self, other: Any) -> Any:
        return other.merge(self)

    def appended_to(self, table: Array, count: Array) -> tuple[Array, Array]:
        capacity, counts = table.shape[-2], (self.weight != 0).astype(jnp.int32)
        if self.group is None:
            added = counts.sum(dtype=jnp.int32)
        else:
            added = jax.ops.segment_sum(counts, self.group, len(count))

        def append(table: Array) -> Array:
            filled = jnp.minimum(count, capacity).astype(jnp.int32).ravel()
            group = jnp.zeros_like(counts) if self.group is None else self.group
            place = filled.at[group].get(mode="clip") + self._rows_before(counts, added)
            slot = jnp.where((counts > 0) & (place < capacity), group * capacity + place, 2**31 - 1)
            rows = table.reshape(math.prod(table.shape[:-1]), -1)
            new = jnp.column_stack([self.words, self.weight])
            return rows.at[slot].set(new, mode="drop").reshape(table.shape)

        # A long stream soon has too many rows, and from then on they cost only their count.
        total = count + added.astype(jnp.float32)
        fits = jnp.any((added > 0) & (total <= capacity))
        return lax.cond(fits, append, lambda table: jnp.where(fits, 0, table), table), total

    def _rows_before(self, counts: Array, added: Array) -> Array:
        """For each row, how many earlier rows of its group count."""
        if self.group is None:
            return counts.cumsum(dtype=jnp.int32) - counts
        place = jnp.argsort(jnp.argsort(jnp.where(counts > 0, self.group, len(added))))
        starts = added.cumsum(dtype=jnp.int32) - added
        return place.astype(jnp.int32) - starts.at[self.group].get(mode="clip")

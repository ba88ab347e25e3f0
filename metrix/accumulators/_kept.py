"""The rows themselves, for metrics that no summary of a fixed size can give exactly."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from metrix._util.typing import Floats
from metrix.accumulators._base import Accumulator
from metrix.accumulators._weights import Weights, along_rows

# After a row's values come its weight, and its group doubled, plus one if it begins an example.
_WEIGHT, _GROUP = -2, -1


def as_words(values: Array) -> Array:
    is_words = values.dtype == jnp.uint32
    return values if is_words else lax.bitcast_convert_type(values.astype("f4"), jnp.uint32)


class KeptRows(Accumulator, _knows_groups=True):
    """Every row that counts, with its weight. It grows, so it is merged only on the host.

    The rows lie in blocks that halve in size, so a row is copied about log n times in all. They are
    held as the bits of float32 numbers. A row of weight zero stands for none, and the empty state
    has one, since Orbax stores no empty array.
    """

    blocks: tuple[NDArray[np.uint32], ...]

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls((np.zeros((1, width + 2), np.uint32),))

    @staticmethod
    def of(
        values: Array, weights: Weights, *, present: Array | None = None, per_example: int = 1
    ) -> "_Batch":
        """A batch, to be merged into `KeptRows`.

        Args:
            values: of shape `(rows, width)`, or `(rows, entries, width)` to keep several for each.
                They are kept as float32, unless they are uint32 words already.
            weights: the rows' weights.
            present: which of those entries exist.
            per_example: how many neighbouring rows are of one example, and so are drawn together.
        """
        shape = values.shape[:-1]
        weight = jnp.where(weights.keep, 1 if weights.weight is None else weights.weight, 0)
        weight = jnp.where(
            True if present is None else present, along_rows(weight, values[..., 0]), 0
        )
        group = jnp.zeros(shape[0], "i4") if weights._groups is None else weights._groups.ids
        columns = [
            as_words(values),
            as_words(jnp.broadcast_to(weight, shape))[..., None],
            jnp.broadcast_to(along_rows(group * 2, weight), shape).astype("u4")[..., None],
        ]
        table = jnp.concatenate(columns, axis=-1).reshape(-1, values.shape[-1] + 2)
        return _Batch(table, per_example * math.prod(shape[1:]))

    def merge(self, other: "KeptRows | _Batch") -> Self:
        blocks = list(self.blocks)
        for block in other.blocks:
            blocks.append(block)
            while len(blocks) > 1 and len(blocks[-2]) <= 2 * len(blocks[-1]):
                blocks[-2:] = [np.concatenate(blocks[-2:])]
        return type(self)(tuple(blocks))

    def read(self) -> tuple[NDArray[np.float32], Floats]:
        """The values, of shape `(rows, width)`, and the weights."""
        table = self._table.view(np.float32)
        counts = table[:, _WEIGHT] > 0
        return table[counts, :_WEIGHT], table[counts, _WEIGHT].astype(np.float64)

    def resampled(self, rng: np.random.Generator) -> Self:
        """The rows, with each example counted a Poisson(1) number of times."""
        table = self._table.copy()
        example = np.cumsum(table[:, _GROUP] & 1)
        table.view(np.float32)[:, _WEIGHT] *= rng.poisson(1, example[-1] + 1)[example]
        return type(self)((table,))

    @property
    def _table(self) -> NDArray[np.uint32]:
        return np.concatenate(self.blocks) if len(self.blocks) > 1 else self.blocks[0]

    def _as_table(self) -> Self:
        return type(self)((self._table,))

    def _stacked(self, count: int) -> Self:
        return self

    def _unstacked(self, count: int) -> list[Self]:
        table = self._table
        groups = table[:, _GROUP] >> 1
        ends = np.bincount(groups, minlength=count).cumsum()
        each = np.split(table[groups.argsort(kind="stable")], ends[:-1])
        return [type(self)((np.concatenate([0 * table[:1], own]),)) for own in each]


class _Batch(Accumulator):
    """One batch as a device gives it, with the rows that were left out still in it."""

    table: Any
    per_example: int = dataclasses.field(metadata={"static": True})

    @property
    def blocks(self) -> tuple[NDArray[np.uint32]]:
        rows = np.flatnonzero(self.table[:, _WEIGHT])
        block = self.table[rows]
        block[:, _GROUP] |= np.diff(rows // self.per_example, prepend=-1) > 0
        return (block,)

    def merge(self, other: Any) -> Any:
        return other.merge(self)

"""The rows themselves, for metrics that no summary of a fixed size can give exactly."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from metrix._util.arrays import bitcast, xp
from metrix._util.typing import Floats, PyTree
from metrix.accumulators._base import Accumulator, is_accumulator
from metrix.accumulators._folds import fold_of
from metrix.accumulators._weights import Weights, along_rows

# After a row's values come its weight and a tag. From its lowest bit up, the tag says whether the
# row begins an example, its group, and for a named cluster, one more than its fold.
_WEIGHT, _TAG, _FOLD_SHIFT = -2, -1, 21
MAX_GROUPS, MAX_FOLDS = 2 ** (_FOLD_SHIFT - 1), 1024


def as_words(values: Array) -> Array:
    is_words = values.dtype == np.uint32
    return values if is_words else bitcast(values.astype("f4"), np.uint32)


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
    def of(values: Array, weights: Weights, *, present: Array | None = None) -> "_Batch":
        """A batch, to be merged into `KeptRows`.

        Args:
            values: of shape `(rows, width)`, or `(rows, entries, width)` to keep several for each.
                They are kept as float32, unless they are uint32 words already.
            weights: the rows' weights.
            present: which of those entries exist.
        """

        def column(per_row: Array) -> Array:
            return xp.broadcast_to(along_rows(per_row, values), (*values.shape[:-1], 1))

        weight = column(xp.where(weights.keep, 1 if weights.weight is None else weights.weight, 0))
        weight = weight if present is None else xp.where(present[..., None], weight, 0)
        group = xp.zeros_like(weights.keep, "i4") if weights.groups is None else weights.groups.ids
        tag, clusters = group.astype(np.uint32) << 1, None
        if weights.clusters is not None:
            ids, folds = weights.clusters
            tag |= xp.where(ids >= 0, folds + 1, 0).astype(np.uint32) << _FOLD_SHIFT
            clusters = column(ids).ravel()
        table = xp.concatenate([as_words(values), as_words(weight), column(tag)], axis=-1)
        return _Batch(table.reshape(-1, table.shape[-1]), clusters)

    def merge(self, other: "KeptRows | _Batch") -> Self:
        blocks = list(self.blocks)
        for block in other.blocks:
            # An empty state has one row of no weight. Joining it to a block would copy the block.
            if len(block) and len(blocks[-1]) == 1 and not blocks[-1][0, _WEIGHT]:
                blocks.pop()
            blocks.append(block)
            while len(blocks) > 1 and len(blocks[-2]) <= 2 * len(blocks[-1]):
                blocks[-2:] = [np.concatenate(blocks[-2:])]
        return type(self)(tuple(blocks))

    def read(self) -> tuple[NDArray[np.float32], Floats]:
        """The values, of shape `(rows, width)`, and the weights."""
        table = _with_weight(self._table).view(np.float32)
        table.flags.writeable = False  # It may be the state's own memory.
        return table[:, :_WEIGHT], table[:, _WEIGHT].astype(np.float64)

    def left_out(self, count: int, seed: int) -> tuple[Floats, Iterator[Self]]:
        """The weight of each of `count` folds, and the rows less each fold that has any."""
        table = self._table
        named, numbers = table[:, _TAG] >> _FOLD_SHIFT, np.cumsum(table[:, _TAG] & 1) - 1
        folds = np.where(named > 0, (named - 1) % count, fold_of(numbers.astype("i4"), count, seed))
        weights = np.bincount(folds, table.view(np.float32)[:, _WEIGHT], count)
        rests = (
            table[(folds != fold) | (table[:, _WEIGHT] == 0)] for fold in np.flatnonzero(weights)
        )
        return weights.astype(np.float64), (type(self)((rest,)) for rest in rests)

    @property
    def _table(self) -> NDArray[np.uint32]:
        return np.concatenate(self.blocks) if len(self.blocks) > 1 else self.blocks[0]

    def _as_table(self) -> Self:
        return type(self)((self._table,))

    def _stacked(self, count: int) -> Self:
        return self

    def _unstacked(self, count: int) -> list[Self]:
        table = self._table
        groups = (table[:, _TAG] >> 1) % MAX_GROUPS
        ends = np.bincount(groups, minlength=count).cumsum()
        each = np.split(table[groups.argsort(kind="stable")], ends[:-1])
        return [type(self)((np.concatenate([0 * table[:1], own]),)) for own in each]


class _Batch(Accumulator):
    """One batch as a device gives it, with the rows that were left out still in it."""

    table: Any
    clusters: Any

    @property
    def blocks(self) -> tuple[NDArray[np.uint32]]:
        block = _with_weight(self.table)
        if self.clusters is not None:
            block, clusters = block.copy(), self.clusters[self.table[:, _WEIGHT] != 0]
            block[:, _TAG] |= np.diff(clusters.astype(np.int64), prepend=2**31) != 0
        return (block,)

    def merge(self, other: Any) -> Any:
        return other.merge(self)


def _with_weight(table: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The rows that count. If all do, they are not copied."""
    counts = table[:, _WEIGHT] != 0
    return table if counts.all() else table.compress(counts, axis=0)


def kept_in(state: PyTree) -> KeptRows | None:
    parts = jax.tree.leaves(state, is_leaf=is_accumulator)
    return next((part for part in parts if isinstance(part, KeptRows)), None)

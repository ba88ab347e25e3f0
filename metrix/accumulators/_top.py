"""The rows themselves while they are few, and then those with the highest keys, in a fixed size."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, cast

import jax
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from metrix._kernels.totals import Segments
from metrix._util.arrays import cond, indices_along, is_on_host, namespace, scattered, xp
from metrix._util.typing import AnyArray, Floats
from metrix.accumulators._base import Accumulator
from metrix.accumulators._kept import as_words
from metrix.accumulators._weights import Weights

T = TypeVar("T")

_KEY_BITS = 23


class TopRows(Accumulator, _knows_groups=True):
    """For each column, every row whose key is above a floor. Keys are whole numbers from 1.

    The floor is 0 until the table overflows. Then it rises to free half of the table, so a long
    stream seldom moves rows, and nothing is sorted.

    Attributes:
        table: for each column, each row's words and then the bits of its float32 weight.
        keys: their keys, with 0 for a free place.
        filled: how many places are taken.
        floor: rows with this key or a lower one are not kept.
        count: how many rows there have been.
    """

    table: AnyArray
    keys: AnyArray
    filled: AnyArray
    floor: AnyArray
    count: AnyArray

    @classmethod
    def empty(cls, columns: int, capacity: int, width: int) -> Self:
        table = np.broadcast_to(np.uint32(0), (columns, capacity, width + 1))
        keys = np.broadcast_to(np.float32(0), (columns, capacity))
        return cls(table, keys, *np.zeros((3, columns), np.float32))

    @staticmethod
    def of(words: Sequence[Array], keys: Array, weights: Weights) -> "_NewRows":
        """A batch, to be merged into `TopRows`.

        `keys` and each of the uint32 `words` are shaped `(rows, columns)`. One of the rows that
        `weights` describes may have several of these entries, side by side.
        """

        def spread(per_row: Array) -> Array:
            repeats = max(len(keys) // max(len(per_row), 1), 1)
            width = max(len(per_row) // max(len(keys), 1), 1)
            return xp.repeat(per_row, repeats).reshape(len(keys), width)

        weight = spread(xp.where(weights.keep, 1 if weights.weight is None else weights.weight, 0))
        words = (*words, as_words(xp.broadcast_to(weight, keys.shape)))
        group = None if weights.groups is None else spread(weights.groups.ids)
        return _NewRows(words, xp.where(weight != 0, keys, 0).astype(np.float32), group)

    def merge(self, other: "TopRows | _NewRows") -> Self:
        if isinstance(other, _NewRows):
            return cast(Self, other.added_to(jax.tree.map(namespace(self, other).asarray, self)))
        capacity = self.keys.shape[-1]
        both = type(self)(
            xp.concatenate([self.table, other.table], axis=-2),
            xp.concatenate([self.keys, other.keys], axis=-1),
            self.filled + other.filled,
            xp.maximum(self.floor, other.floor),
            self.count + other.count,
        )
        is_full = both._above(both.floor) > capacity
        raised = functools.partial(_raised, is_full=is_full, above=both._above, most=capacity // 2)
        return both._sifted(_when(is_full.any(), raised, both.floor), capacity)

    @property
    def is_whole(self) -> bool:
        return not np.any(self.floor)

    def read(self, column: int) -> tuple[float, NDArray[np.uint32], Floats]:
        """A floor, and the words and weights of all rows above it.

        It is the highest floor that these rows could have led to, so their order doesn't matter.
        """
        keys, floor = np.asarray(self.keys[column]), float(self.floor[column])
        if floor:
            floor = max(floor, float(np.sort(keys)[-1 - len(keys) // 2]))
        table = np.asarray(self.table[column])[keys > floor]
        return floor, table[:, :-1], table[:, -1].view(np.float32).astype(np.float64)

    def _above(self, floor: Array) -> Array:
        above: Array = (self.keys > floor[..., None]).sum(axis=-1, dtype=np.float32)
        return above

    def _sifted(self, floor: Array, capacity: int) -> Self:
        """The rows above a floor, at the start of a table of this capacity."""
        stays = self.keys > floor[..., None]
        if is_on_host(stays):
            source: AnyArray = np.argsort(~stays, axis=-1, kind="stable")[..., :capacity]
        else:
            place = xp.where(stays, stays.cumsum(axis=-1, dtype=np.int32) - 1, capacity)
            ids = indices_along(place, place.ndim - 1)
            start = xp.zeros_like(place[..., :capacity])
            source = xp.put_along_axis(start, place, ids, -1, inplace=False, mode="drop")
        filled = self._above(floor)
        is_taken = (
            xp.broadcast_to(np.arange(capacity, dtype="f4"), source.shape) < filled[..., None]
        )
        table = xp.where(
            is_taken[..., None], xp.take_along_axis(self.table, source[..., None], -2), 0
        )
        keys = xp.where(is_taken, xp.take_along_axis(self.keys, source, -1), 0)
        return type(self)(table, keys, filled, floor, self.count)


class _NewRows(Accumulator):
    """One batch, with the rows that were left out still in it. Their key is 0."""

    words: tuple[Array, ...]
    keys: Array
    group: Array | None

    def merge(self, other: Any) -> Any:
        return other.merge(self)

    def added_to(self, top: TopRows) -> TopRows:
        capacity = top.keys.shape[-1]
        count = top.count + self._above(xp.zeros_like(top.floor))
        added = self._above(top.floor)
        is_full = top.filled + added > capacity

        def make_room(top: TopRows) -> TopRows:
            def above(floor: Array) -> Array:
                return top._above(floor) + self._above(floor)

            # Those that have overflowed before make room too, so that this is seldom needed.
            floor = _raised(top.floor, is_full | (top.floor > 0), above, capacity // 2)
            return top._sifted(floor, capacity)

        top = _when(is_full.any(), make_room, dataclasses.replace(top, count=count))
        # XLA would move a loop's work on the batch out of it, so this one is a `cond`.
        return cond(added.any(), lambda: self._appended(top), lambda: top)

    def _owner(self, per_column: Array) -> Array:
        """For each entry, the flat index of its group and column."""
        columns = indices_along(self.keys, 1)
        return columns if self.group is None else self.group * per_column.shape[-1] + columns

    def _for_entries(self, per_column: Array) -> Array:
        if self.group is None:
            return per_column[None]
        return per_column.ravel().take(self._owner(per_column), mode="clip")

    def _above(self, floor: Array) -> Array:
        flags = (self.keys > self._for_entries(floor)).astype(np.int32)
        if self.group is None:
            return flags.sum(axis=0, dtype=np.int32).astype(np.float32)
        sums = Segments(self._owner(floor).ravel(), floor.size).sum(flags.ravel())
        return sums.reshape(floor.shape).astype(np.float32)

    def _appended(self, top: TopRows) -> TopRows:
        stays, added = self.keys > self._for_entries(top.floor), self._above(top.floor)
        start = top.filled.astype(np.int32)
        if self.group is None:
            number = stays.cumsum(axis=0, dtype=np.int32)
        else:  # Rows are numbered in the order of their groups, so earlier groups are taken off.
            order = xp.argsort(self.group, axis=0)
            number = xp.take_along_axis(stays, order, 0).cumsum(axis=0, dtype=np.int32)
            number = xp.take_along_axis(number, xp.argsort(order, axis=0), 0)
            start -= (added.cumsum(axis=0) - added).astype(np.int32)
        place = self._owner(start) * top.keys.shape[-1] + self._for_entries(start) + number - 1
        place = xp.where(stays, place, top.keys.size)
        rows = xp.stack(self.words, axis=-1)
        table = scattered(top.table.reshape(top.keys.size, -1), place, rows, "set")
        keys = scattered(top.keys.ravel(), place, self.keys, "set")
        both = table.reshape(top.table.shape), keys.reshape(top.keys.shape)
        return TopRows(*both, top.filled + added, top.floor, top.count)


def _raised(floor: Array, is_full: Array, above: Callable[[Array], Array], most: int) -> Array:
    """Where `is_full`, the lowest floor from this one up with at most `most` rows above it."""

    def step(low: Array, stride: AnyArray) -> Array:
        return xp.where(is_full & (above(low + (stride - 1)) > most), low + stride, low)

    strides = np.float32(2) ** np.arange(_KEY_BITS, dtype=np.float32)[::-1]
    if is_on_host(floor, is_full):
        return functools.reduce(step, strides, floor)
    raised: Array = lax.scan(lambda *args: (step(*args), None), floor, strides)[0]
    return raised


def _when(flag: Array, change: Callable[[T], T], state: T) -> T:
    """`change(state)` if the flag is set. Under `vmap`, `cond` would always do the work."""
    if is_on_host(flag):
        return change(state) if flag else state
    # Inside `shard_map`, this makes the state vary as the flag does. XLA drops it.
    state = jax.tree.map(lambda x: xp.where(flag, x, x), state)
    return lax.while_loop(lambda x: x[0], lambda x: (~x[0], change(x[1])), (flag, state))[1]

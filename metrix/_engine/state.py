"""A metric's state, the pure functions that define it, and its packed form on a device."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from jax import lax

from metrix import accumulators
from metrix._kernels import limbs
from metrix._util.arrays import is_on_host
from metrix._util.typing import AnyArray, PyTree
from metrix.accumulators import Accumulator, Count
from metrix.accumulators._base import is_accumulator, map_parts
from metrix.accumulators._kept import KeptRows
from metrix.inputs._base import Rows
from metrix.inputs._causes import Cause
from metrix.inputs._filter import TALLY_SIZE, RowFilter

MAX_STATE_BYTES = 512 * 2**20
_MAX_PACKED_SIZE = 256
_MAX_PIECES = 48


class State(NamedTuple):
    """The metric's own accumulators, and a count of the rows that were kept and set aside."""

    totals: PyTree
    tally: Count

    def merge(self, other: Self) -> Self:
        return accumulators.merge(self, other)

    def as_tables(self) -> Self:
        """The same state, with the arrays that an empty one has."""
        return map_parts(lambda part: part._as_table() if is_accumulator(part) else part, self)

    @property
    def has_rows(self) -> bool:
        return bool(self.tally.value[0])

    @property
    def set_aside(self) -> dict[Cause, int]:
        counts = zip(Cause, self.tally.value[1:-1].tolist(), strict=True)
        return {cause: int(count) for cause, count in counts if count}


class Packed(NamedTuple):
    """One or more states in few arrays, since each array adds to the cost of a call.

    Attributes:
        sums: the limbs of all small accumulators that merge by addition, shaped `(n, 3)`.
        small: the other small float32 arrays, end to end, or None if there are none.
        large: the remaining arrays, as they are.
    """

    sums: AnyArray
    small: AnyArray
    large: tuple[AnyArray, ...]


class Form(NamedTuple):
    """The accumulators of a state that are not among its `sums`, without their values.

    Many different metrics have one form, and so share the program that merges their states.
    """

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]


class Definition(Protocol):
    """What the engine needs of a metric. `Metric` documents each member."""

    _ways_to_shrink: str

    @property
    def _shares_passes(self) -> bool: ...
    @property
    def _runs_on_numpy(self) -> bool: ...
    def empty(self) -> PyTree: ...
    def summarize(self, rows: Rows) -> PyTree: ...


class MetricSpec:
    """A metric without its data. Equal specs share their compiled programs.

    Args:
        metric: a copy of the metric that holds no rows.
        row_filter: which rows it sees.
        kind: its class and arguments as text, so that states of different metrics never merge.
        settings: everything that its `summarize` may read.
    """

    def __init__(
        self, metric: Definition, row_filter: RowFilter, kind: str, settings: Hashable
    ) -> None:
        self.metric, self.row_filter, self.kind = metric, row_filter, kind
        self._key = type(metric), row_filter, kind, settings
        self._hash = hash(self._key)
        self.empty = State(metric.empty(), Count.empty((TALLY_SIZE,)))
        self.num_bytes = num_bytes(self.empty)
        if self.num_bytes > MAX_STATE_BYTES:
            raise ValueError(
                f"{kind} would need a state of {self.num_bytes / 2**20:,.0f} MB, and the limit is "
                f"{MAX_STATE_BYTES // 2**20} MB; {metric._ways_to_shrink}"
            )
        self._parts = jax.tree.leaves(self.empty, is_leaf=is_accumulator)
        self._structure: PyTree = jax.tree.structure(self.empty, is_leaf=is_accumulator)
        # A state that keeps rows has no fixed shape, so it lies on the host.
        self.grows = any(isinstance(part, KeptRows) for part in self._parts)
        self._is_sum = list(map(_is_small_sum, self._parts))
        self._sums, self._others = self._sorted(self._parts)
        leaves, structure = jax.tree.flatten(self._others)
        self.form = Form(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))
        self.num_sums = sum(x.size for x in jax.tree.leaves(self._sums)) // limbs.LIMBS
        self.small_size = sum(x.size for x in jax.tree.leaves(self._others) if _is_small(x))
        self.num_large = sum(not _is_small(x) for x in jax.tree.leaves(self._others))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MetricSpec) and self._key == other._key

    def pack(self, state: State) -> Packed:
        sums, others = self._sorted(jax.tree.leaves(state.as_tables(), is_leaf=is_accumulator))
        return Packed(_stacked_limbs(sums), *_pack_others(others))

    def unpack(self, packed: Packed) -> State:
        sums = iter(_unpack(self._sums, packed.sums.ravel(), ()))
        others = iter(_unpack(self._others, packed.small, packed.large))
        parts = [next(sums if is_sum else others) for is_sum in self._is_sum]
        state: State = jax.tree.unflatten(self._structure, parts)
        return state

    def summarize(self, rows: Rows) -> PyTree:
        """The totals of one batch, for `finish`."""
        if self.metric._shares_passes:
            rows = rows.with_weights(rows.weights.waiting())
        return self.metric.summarize(rows)

    def prepare_merge(self, packed: Packed, summary: State) -> Packed:
        """`packed` with a summary merged in, except that its `sums` are only those to add."""
        parts, structure = jax.tree.flatten(summary, is_leaf=is_accumulator)
        if self._structure != structure:
            raise self._misshapen(summary)
        sums, others = self._sorted(parts)
        others = accumulators.merge(_unpack(self._others, packed.small, packed.large), others)
        sums = [part._as_table() if is_accumulator(part) else part for part in sums]
        if _shapes((sums, others)) != _shapes((self._sums, self._others)):
            raise self._misshapen(summary)
        return Packed(_stacked_limbs(sums), *_pack_others(others))

    def _sorted(self, parts: Sequence[Accumulator]) -> tuple[list[Accumulator], list[Accumulator]]:
        is_other = (not is_sum for is_sum in self._is_sum)
        sums, others = itertools.compress(parts, self._is_sum), itertools.compress(parts, is_other)
        return list(sums), list(others)

    def _misshapen(self, summary: State) -> TypeError:
        found, wanted = (jax.tree.map(np.shape, state.totals) for state in (summary, self.empty))
        return TypeError(
            f"{type(self.metric).__name__}.summarize gives a state shaped {found}, but its empty() "
            f"is shaped {wanted}"
        )


def join(states: Sequence[Packed]) -> Packed:
    """Several metrics' states as one."""
    small = [each.small for each in states if each.small is not None]
    large = itertools.chain.from_iterable(each.large for each in states)
    return Packed(_concatenate([each.sums for each in states]), _concatenate(small), tuple(large))


def split(specs: Sequence[MetricSpec], joined: Packed) -> list[Packed]:
    """The inverse of `join`."""
    if len(specs) == 1:
        return [joined]
    states, row, start, large = [], 0, 0, iter(joined.large)
    for spec in specs:
        small = joined.small[start : start + spec.small_size] if spec.small_size else None
        sums = joined.sums[row : row + spec.num_sums]
        states.append(Packed(sums, small, tuple(itertools.islice(large, spec.num_large))))
        row, start = row + spec.num_sums, start + spec.small_size
    return states


def merge(form: Form, a: Packed, b: Packed) -> Packed:
    """Two packed states of one metric as one."""
    like = jax.tree.unflatten(*form)
    others = [_unpack(like, each.small, each.large) for each in (a, b)]
    return Packed(limbs.add(a.sums, b.sums), *_pack_others(accumulators.merge(*others)))


def num_bytes(tree: PyTree) -> int:
    return sum(math.prod(np.shape(leaf)) * 4 for leaf in jax.tree.leaves(tree))


def _is_small(array: AnyArray) -> bool:
    return bool(array.dtype == np.float32 and 0 < array.size <= _MAX_PACKED_SIZE)


def _is_small_sum(part: Accumulator) -> bool:
    is_sum = is_accumulator(part) and part._merges_by_addition
    return is_sum and all(map(_is_small, jax.tree.leaves(part)))


def _stacked_limbs(sums: Sequence[Accumulator]) -> AnyArray:
    pieces = [leaf.ravel() for leaf in jax.tree.leaves(sums)]
    if not is_on_host(pieces) and sum(map(len, pieces)) <= _MAX_PIECES:
        # Most of these were just stacked from scalars. Cutting them up lets XLA drop those
        # concatenations, each of which would be a kernel to compile.
        pieces = [lax.slice(x, (i,), (i + 1,)) for x in pieces for i in range(len(x))]
    return _concatenate(pieces).reshape(-1, limbs.LIMBS)


def _pack_others(others: Sequence[Accumulator]) -> tuple[AnyArray, tuple[AnyArray, ...]]:
    leaves = jax.tree.leaves(others)
    small = _concatenate([leaf.ravel() for leaf in leaves if _is_small(leaf)])
    return small, tuple(leaf for leaf in leaves if not _is_small(leaf))


def _unpack(
    like: list[Accumulator], small: AnyArray, large: Sequence[AnyArray]
) -> list[Accumulator]:
    start, rest = 0, iter(large)

    def take(leaf: AnyArray) -> AnyArray:
        nonlocal start
        if not _is_small(leaf):
            return next(rest)
        start += leaf.size
        return small[start - leaf.size : start].reshape(leaf.shape)

    parts: list[Accumulator] = jax.tree.map(take, like)
    return parts


def _concatenate(arrays: Sequence[AnyArray]) -> AnyArray:
    if is_on_host(arrays):
        return np.concatenate(arrays) if arrays else None
    return lax.concatenate(arrays, 0)


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

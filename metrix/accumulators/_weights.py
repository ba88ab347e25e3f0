"""Which rows of a batch count, how much, and towards which group."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels import limbs, order, reduce, shards, totals, wide
from metrix._util.arrays import indices_along, namespace, xp
from metrix._util.typing import PyTree

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Pending:
    """Stands for the accumulator that `make` gives for the sums of these terms.

    Each reduction costs a launch on a GPU and compile time on a CPU, so one serves many of them.
    """

    make: Callable[..., object]
    terms: Sequence[Array]
    groups: totals.Segments | None = None


@limbs.in_float64
def finish(tree: PyTree) -> PyTree:
    """The tree with each `Pending` replaced by its accumulator."""
    by_groups = collections.defaultdict(list)
    done: dict[Pending, object] = {}
    for each in dict.fromkeys(x for x in jax.tree.leaves(tree) if isinstance(x, Pending)):
        by_groups[id(each.groups)].append(each)
    for alike in by_groups.values():
        sums = iter(totals.sums([term for each in alike for term in each.terms], alike[0].groups))
        done |= {each: each.make(*(next(sums) for _ in each.terms)) for each in alike}
    return jax.tree.map(lambda x: done[x] if isinstance(x, Pending) else x, tree)


@dataclasses.dataclass(frozen=True)
class Weights:
    """One entry per row. A row that is not kept may hold anything, NaN included.

    >>> weights = Weights(jnp.array([True, True, False])).times(jnp.array([0.0, 2.0, 2.0]))
    >>> weights.keep.tolist()
    [False, True, False]

    Args:
        keep: booleans of shape `(rows,)`.
        weight: non-negative float32 weights of that shape, or None for ones.
    """

    keep: Array
    weight: Array | None = None
    # With groups, every accumulator's `of` gains a leading axis with one entry per group.
    groups: totals.Segments | None = None
    # For rows that are kept and dealt into folds later: each one's cluster, and its fold.
    clusters: tuple[Array, Array] | None = None
    # False where sums have nothing to cancel, or are judged against the size of their terms.
    _is_exact: bool = True
    # Whether `of` may give a `Pending`. Only a `summarize` that just returns it can take one.
    _may_wait: bool = False

    def where(self, condition: Array) -> Self:
        """These weights, less the rows where `condition` is false."""
        return dataclasses.replace(self, keep=self.keep & condition)

    def times(self, factor: Array) -> Self:
        """These weights, each multiplied by a non-negative factor."""
        factor = factor.astype(np.float32)
        weight = factor if self.weight is None else self.weight * factor
        return dataclasses.replace(self, keep=self.keep & (factor != 0), weight=weight)

    def grouped(self, ids: Array, num_groups: int) -> Self:
        return dataclasses.replace(self, groups=totals.Segments(ids, num_groups))

    def in_clusters(self, ids: Array, folds: Array) -> Self:
        return dataclasses.replace(self, clusters=(ids, folds))

    def by_example(self, size: int) -> Self:
        """One entry for each `size` neighbouring rows, taken from the first of them that counts."""
        keep = self.keep.reshape(-1, size)

        def first(x: Array) -> Array:
            return xp.take_along_axis(x.reshape(keep.shape), keep.argmax(1)[:, None], 1)[:, 0]

        weight = None if self.weight is None else first(self.weight)
        groups = self.groups and self.groups._replace(ids=first(self.groups.ids))
        return dataclasses.replace(self, keep=keep.any(axis=1), weight=weight, groups=groups)

    def inexact(self) -> Self:
        return dataclasses.replace(self, _is_exact=False)

    def waiting(self) -> Self:
        return dataclasses.replace(self, _may_wait=True)

    def kept(self, values: Array, otherwise: float = 0) -> Array:
        if values.shape[:1] != self.keep.shape:
            raise ValueError(
                f"an accumulator got values of shape {values.shape} for {len(self.keep)} rows; "
                "the first axis must have one entry per row"
            )
        return xp.where(along_rows(self.keep, values), values, np.array(otherwise, values.dtype))

    @limbs.in_float64
    def summed(self, make: Callable[..., T], *values: wide.Numbers) -> T:
        """`make` of the total weight and of each weighted sum of values, all in float64."""

        def term(x: wide.Numbers) -> Array:
            is_rough = x.dtype == np.float32 and (x.shape[:1] == (1,) or not self._is_exact)
            if self.weight is None and (x.dtype == bool or is_rough):
                return self.keep if x is self.keep else self.kept(xp.asarray(x))
            exact = wide.float64(x)[0]
            return self.kept(
                exact if self.weight is None else exact * along_rows(self.weight, exact)
            )

        pending = Pending(make, list(map(term, (self.keep, *values))), self.groups)
        return cast(T, pending if self._may_wait else finish(pending))

    def greatest(self, *keys: Array) -> list[Array]:
        """The greatest of the kept rows' integer keys, or without any, the least integer."""
        kept = [self.kept(x, jnp.iinfo(x.dtype).min) for x in keys]
        if self.groups is None:
            return list(shards.selected(_maxima, kept))
        return list(map(self.groups.max, kept))

    @limbs.in_float64
    def heaviest(self, values: wide.Numbers) -> wide.Numbers:
        """The values in each group's heaviest kept row, or without one, zeros."""
        rows = self.keep, self.weight, values
        found = _heaviest(rows, self.groups) if self.groups else shards.selected(_heaviest, rows)
        return cast(wide.Numbers, found[-1])

    def per_row(self, summary: Array) -> Array:
        """Hand each row its group's entry of a summary."""
        if self.groups is None:
            return summary[None]
        return xp.take(summary, self.groups.ids, axis=0, mode="clip")


def _maxima(keys: list[Array]) -> list[Array]:
    return reduce.fused(list(map(reduce.maximum, keys)), 0)


def _heaviest(rows: PyTree, groups: totals.Segments | None = None) -> PyTree:
    """Of `keep`, `weight` and values, the entries in the last of the heaviest rows."""
    keep, weight, _ = rows
    keys = indices_along(keep, 0)
    if weight is not None:
        keys = keys + (order.key(weight).astype(np.int64) << 32)
    keys = xp.where(keep, keys, -1)
    row = xp.maximum(groups.max(keys) if groups else _maxima([keys])[0], -1).astype(np.int32)

    def at_row(x: Array) -> Array:
        if not len(x):
            return xp.asarray(namespace(x).zeros(row.shape + x.shape[1:], x.dtype))
        picked = xp.take(x, row, axis=0, mode="clip")
        return xp.where(along_rows(row >= 0, picked), picked, xp.zeros_like(picked))

    return row >= 0, *jax.tree.map(at_row, rows[1:])


def along_rows(per_row: Array, values: Array) -> Array:
    """`per_row` with trailing axes of one, so that it broadcasts against `values`."""
    return per_row.reshape(per_row.shape + (1,) * (values.ndim - per_row.ndim))


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is."""
    return xp.where(denominator == 0, xp.zeros_like(numerator), numerator / denominator)

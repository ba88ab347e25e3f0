"""Which rows of a batch count, how much, and towards which group."""

import dataclasses
from typing import Self, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from metrix._kernels import limbs, passes, totals, wide
from metrix._kernels.passes import Steps, Total
from metrix._util.typing import PyTree

T = TypeVar("T")

Values: TypeAlias = Array | wide.Parts


def as_parts(values: Values) -> wide.Parts:
    return values if isinstance(values, tuple) else wide.parts(jnp.asarray(values))


@dataclasses.dataclass(frozen=True, eq=False)
class Unfinished:
    """Stands for an accumulator until `finish` has done its sums, along with all others'."""

    steps: Steps[object]


def finish(tree: PyTree, is_on_cpu: bool | None) -> PyTree:
    """The tree with each `Unfinished` replaced by its accumulator."""
    waiting = list(dict.fromkeys(x for x in jax.tree.leaves(tree) if isinstance(x, Unfinished)))
    results = passes.run_together([each.steps for each in waiting], is_on_cpu)
    done = dict(zip(waiting, results, strict=True))
    return jax.tree.map(lambda x: done[x] if isinstance(x, Unfinished) else x, tree)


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
    _groups: totals.Segments | None = None
    # For rows that are kept and dealt into folds later: each one's cluster, and its fold.
    _clusters: tuple[Array, Array] | None = None
    # False where sums have nothing to cancel, or are judged against the size of their terms.
    _is_exact: bool = True
    # Whether `of` may give an `Unfinished`. Only a `summarize` that just returns it can take one.
    _may_wait: bool = False

    def where(self, condition: Array) -> Self:
        """These weights, less the rows where `condition` is false."""
        return dataclasses.replace(self, keep=self.keep & condition)

    def times(self, factor: Array) -> Self:
        """These weights, each multiplied by a non-negative factor."""
        factor = factor.astype(jnp.float32)
        weight = factor if self.weight is None else self.weight * factor
        return dataclasses.replace(self, keep=self.keep & (factor != 0), weight=weight)

    def _grouped(self, ids: Array, num_groups: int) -> Self:
        return dataclasses.replace(self, _groups=totals.Segments(ids, num_groups))

    def _in_clusters(self, ids: Array, folds: Array) -> Self:
        return dataclasses.replace(self, _clusters=(ids, folds))

    def _by_example(self, size: int) -> Self:
        """One entry for each `size` neighbouring rows, taken from the first of them that counts."""
        keep = self.keep.reshape(-1, size)

        def first(x: Array) -> Array:
            return jnp.take_along_axis(x.reshape(keep.shape), keep.argmax(1)[:, None], 1)[:, 0]

        weight = None if self.weight is None else first(self.weight)
        groups = self._groups and self._groups._replace(ids=first(self._groups.ids))
        return dataclasses.replace(self, keep=keep.any(axis=1), weight=weight, _groups=groups)

    def _inexact(self) -> Self:
        return dataclasses.replace(self, _is_exact=False)

    def _waiting(self) -> Self:
        return dataclasses.replace(self, _may_wait=True)

    def _summary(self, steps: Steps[T]) -> T:
        return cast(T, Unfinished(steps)) if self._may_wait else passes.run(steps)

    def _kept(self, values: Array, otherwise: float = 0) -> Array:
        if values.shape[:1] != self.keep.shape:
            raise ValueError(
                f"an accumulator got values of shape {values.shape} for {len(self.keep)} rows; "
                "the first axis must have one entry per row"
            )
        return jnp.where(along_rows(self.keep, values), values, jnp.array(otherwise, values.dtype))

    def _count(self, flags: Array) -> Total:
        flags = flags if flags is self.keep else self._kept(flags)
        if self.weight is None:
            return Total("count", (flags,), self._groups)
        weights = jnp.where(flags, along_rows(self.weight, flags), 0)
        return Total("exact sum", (weights,), self._groups)

    def _sum(self, parts: wide.Parts) -> Total:
        if self.weight is not None:
            weight = along_rows(self.weight, parts[0])
            lower = (part * weight for part in parts[1:])
            parts = (*totals.product_parts(parts[0], weight), *lower)
        kept = tuple(map(self._kept, parts))
        return Total("exact sum" if self._is_exact else "sum", kept, self._groups)

    def _total(self) -> Total:
        return self._count(self.keep)

    def _max(self, keys: Array) -> Total:
        """The greatest of the kept rows' int32 keys, or without any, the least int32."""
        return Total("max", (self._kept(keys, -(2**31)),), self._groups)

    def _per_row(self, summary: Array) -> Array:
        """Hand each row its group's entry of a summary."""
        if self._groups is None:
            return summary[None]
        return summary.at[self._groups.ids].get(mode="clip")


def along_rows(per_row: Array, values: Array) -> Array:
    """`per_row` with trailing axes of one, so that it broadcasts against `values`."""
    return per_row.reshape(per_row.shape + (1,) * (values.ndim - per_row.ndim))


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is."""
    xp = limbs.namespace(numerator, denominator)
    quotient: Array = xp.where(denominator == 0, xp.zeros_like(numerator), numerator / denominator)
    return quotient

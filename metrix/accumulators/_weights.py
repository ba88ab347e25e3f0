"""Which rows of a batch count, how much, and towards which group."""

import dataclasses
from typing import Self, TypeAlias

import jax.numpy as jnp
from jax import Array

from metrix._kernels import limbs, totals, wide

Values: TypeAlias = Array | wide.Parts

_MAX_ALWAYS_EXACT = 4096


def as_parts(values: Values) -> wide.Parts:
    return values if isinstance(values, tuple) else wide.parts(jnp.asarray(values))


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
    # False where sums have nothing to cancel, or are judged against the size of their terms.
    _is_exact: bool = True
    # Flags that have been counted, and their count. Counting `keep` again would be another pass.
    _counted: tuple[Array, Array] | None = None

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

    def _inexact(self) -> Self:
        return dataclasses.replace(self, _is_exact=False)

    def _kept(self, values: Array, otherwise: float = 0) -> Array:
        if values.shape[:1] != self.keep.shape:
            raise ValueError(
                f"an accumulator got values of shape {values.shape} for {len(self.keep)} rows; "
                "the first axis must have one entry per row"
            )
        return jnp.where(along_rows(self.keep, values), values, jnp.array(otherwise, values.dtype))

    def _count(self, flags: Array) -> Array:
        flags = self._kept(flags)
        if self.weight is None:
            return totals.count(flags, self._groups)
        return totals.exact_sum([jnp.where(flags, along_rows(self.weight, flags), 0)], self._groups)

    def _sum(self, parts: wide.Parts) -> Array:
        is_long_vector = parts[0].ndim == 1 and len(parts[0]) > _MAX_ALWAYS_EXACT
        if is_long_vector and not self._is_exact and self._groups is None:
            values = wide.join(parts) * (1 if self.weight is None else self.weight)
            return totals.folded_sum(self._kept(values))
        if self.weight is not None:
            weight = along_rows(self.weight, parts[0])
            lower = (part * weight for part in parts[1:])
            parts = (*totals.product_parts(parts[0], weight), *lower)
        return totals.exact_sum([self._kept(part) for part in parts], self._groups)

    def _total(self) -> Array:
        is_plain = self.weight is None and self._groups is None
        if is_plain and self._counted is not None and self._counted[0] is self.keep:
            return limbs.from_int(self._counted[1])
        return self._count(self.keep)

    def _per_row(self, summary: Array) -> Array:
        """Hand each row its group's entry of a summary."""
        if self._groups is None:
            return summary[None]
        return summary.at[self._groups.ids].get(mode="clip")

    def _mean(self, parts: wide.Parts, total: Array) -> Array:
        sums = limbs.to_float(self._sum(parts))
        return safe_divide(sums, along_rows(limbs.to_float(total), sums))


def along_rows(per_row: Array, values: Array) -> Array:
    """`per_row` with trailing axes of one, so that it broadcasts against `values`."""
    return per_row.reshape(per_row.shape + (1,) * (values.ndim - per_row.ndim))


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is."""
    xp = limbs.namespace(numerator, denominator)
    quotient: Array = xp.where(denominator == 0, xp.zeros_like(numerator), numerator / denominator)
    return quotient

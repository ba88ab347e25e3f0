"""Inputs of any shape, whose rows are whatever a function gives one value for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metrix._kernels import wide
from metrix.inputs._base import Inputs, Rows, Traced
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, Shape, same_rows, squeezed, without


@dataclasses.dataclass(frozen=True, eq=False)
class Mapped(Inputs):
    """`function` always sees the axes that the caller gave; only the first may change its size."""

    function: Callable[[Any, Any], Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapped) and self.function is other.function

    def __hash__(self) -> int:
        return id(self.function)  # It may be unhashable.

    @property
    def _needs_labels(self) -> bool:
        return False

    @property
    def _reads_labels(self) -> bool:
        return True

    def _layout(self, arrays: Arrays) -> Layout:
        shapes = [None if x is None else x.shape for x in arrays[:2]]
        if not shapes[1] or (shapes[0] is not None and shapes[0][:1] != shapes[1][:1]):
            raise ValueError(
                f"labels {shapes[0]} and predictions {shapes[1]} must have the same number of rows "
                "along their first axis"
            )
        given = [None if x is None else _abstract(x) for x in arrays[:2]]
        rows = jax.eval_shape(self._apply, *given).shape
        leading = squeezed(rows) or rows[:1]
        if not rows or _other_axes(shapes[1], leading) is None:
            raise ValueError(
                f"the function gives shape {rows} for predictions of shape {shapes[1]}; it must "
                "give one value for each row, so that shape less some axes, and take no mean"
            )
        inner = [None if shape is None else tuple(range(1, len(shape))) for shape in shapes]
        return Layout(leading, inner[0], inner[1] or (), tuple(range(1, len(leading))))

    def _apply(self, labels: Any, preds: Any) -> Array:
        if labels is not None and same_rows(labels.shape, preds.shape):
            labels = labels.reshape(preds.shape)  # (N, 1) and (N,) would broadcast to (N, N).
        return jnp.asarray(self.function(labels, preds))

    def _rows(self, batch: Traced, layout: Layout) -> "MappedRows":
        return MappedRows(batch, layout, self)


def _other_axes(shape: Shape, rows: Shape) -> Shape | None:
    """The axes of `shape` that lie within a row: its last ones, or else any one but the first."""
    choices = [tuple(range(len(rows), len(shape))), *((axis,) for axis in range(1, len(shape)))]
    return next((axes for axes in choices if without(shape, axes) == rows), None)


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jax.ShapeDtypeStruct(x.shape, jnp.float32 if is_narrow else dtype)


class MappedRows(Rows):
    def __init__(self, batch: Traced, layout: Layout, inputs: Mapped) -> None:
        super().__init__(batch, layout)
        labels, self._preds = (None if x is None else wide.to_native(x) for x in batch.arrays[:2])
        self.values = inputs._apply(labels, self._preds).ravel()

    def _has_label(self, label: float) -> Array:
        return self._by_row(wide.equals(self._batch.arrays.labels, label), jnp.all)

    def _faults(self) -> dict[Cause, Array]:
        assert self._preds is not None
        is_nan = self._by_row(jnp.isnan(self._preds), jnp.any) | jnp.isnan(self.values)
        return {Cause.NAN_PREDICTION: is_nan}

    def _by_row(self, flags: Array, combine: Callable[..., Array]) -> Array:
        rows = self._layout.rows
        axes = _other_axes(flags.shape, rows) or tuple(range(len(rows), flags.ndim))
        flags = combine(flags, axis=axes)
        return jnp.ravel(self._layout.spread(flags, jnp))

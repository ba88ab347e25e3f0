"""Inputs of any shape, whose rows are whatever a function gives one value for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metrix._kernels import wide
from metrix._util.typing import AnyArray, Shape
from metrix.inputs._base import Inputs, Rows, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, same_rows, squeezed, without


@dataclasses.dataclass(frozen=True, eq=False)
class Mapped(Inputs):
    """`function` always sees the axes that the caller gave; only the first may change its size."""

    function: Callable[[Any, Any], Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapped) and self.function is other.function

    def __hash__(self) -> int:
        return id(self.function)  # It may be unhashable.

    @property
    def needs_labels(self) -> bool:
        return False

    @property
    def reads_labels(self) -> bool:
        return True

    def explain(self, cause: Cause) -> str:
        if cause is not Cause.BAD_LABEL:
            return cause.explanation
        return (
            "ignore_label among other labels, which the function's one value for the row cannot "
            "leave out; return a value for each label, or drop ignore_label and leave them out in "
            "the function"
        )

    def layout(self, arrays: Arrays) -> Layout:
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

    def _apply(self, labels: Array | None, preds: Array) -> Array:
        if labels is not None and same_rows(labels.shape, preds.shape):
            labels = labels.reshape(preds.shape)  # (N, 1) and (N,) would broadcast to (N, N).
        return jnp.asarray(self.function(labels, preds))

    def rows(self, batch: TracedBatch, layout: Layout) -> "MappedRows":
        return MappedRows(batch, layout, self)


def _other_axes(shape: Shape, rows: Shape) -> Shape | None:
    """The axes of `shape` that lie within a row: its last ones, or else any one but the first."""
    choices = [tuple(range(len(rows), len(shape))), *((axis,) for axis in range(1, len(shape)))]
    return next((axes for axes in choices if without(shape, axes) == rows), None)


def _abstract(x: AnyArray) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jax.ShapeDtypeStruct(x.shape, jnp.float32 if is_narrow else dtype)


class MappedRows(Rows):
    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Mapped) -> None:
        super().__init__(batch, layout)
        labels, self._preds = batch.arrays.labels, wide.to_native(batch.arrays.preds)
        labels = None if labels is None else wide.to_native(labels)
        self.values = inputs._apply(labels, self._preds).ravel()

    def has_label(self, label: float) -> tuple[Array, Array]:
        matches = wide.equals(self._batch.arrays.labels, label)
        return self._by_row(matches, jnp.all), self._by_row(matches, jnp.any)

    def faults(self) -> dict[Cause, Array]:
        is_nan = self._by_row(jnp.isnan(self._preds), jnp.any) | jnp.isnan(self.values)
        return {Cause.NAN_PREDICTION: is_nan}

    def _by_row(self, flags: Array, combine: Callable[..., Array]) -> Array:
        rows = self._layout.rows
        axes = _other_axes(flags.shape, rows) or tuple(range(len(rows), flags.ndim))
        flags = combine(flags, axis=axes)
        return jnp.ravel(self._layout.spread(flags))

"""Inputs that are plain numbers: values on their own, or pairs of a label and a prediction."""

import dataclasses
import functools
from typing import Self

import jax.numpy as jnp
from jax import Array

from metrix._kernels import wide
from metrix._util import checks
from metrix.inputs._base import Inputs, Rows, Traced
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, Shape, by_row, find_axis, same_rows, without


@dataclasses.dataclass(frozen=True)
class Values(Inputs):
    """Predictions of any shape, each element a row. Labels are read only for `ignore_label`.

    Its rows offer `values`, in float32, and `exact_values`, which accumulators take in their place
    to keep every digit of 64-bit input.
    """

    def _layout(self, arrays: Arrays) -> Layout:
        if arrays.labels is None:
            return Layout(arrays.preds.shape, label_axes=None)
        return _elementwise(arrays.labels.shape, arrays.preds.shape)

    def _rows(self, batch: Traced, layout: Layout) -> "ValueRows":
        return ValueRows(batch, layout)

    @property
    def _needs_labels(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairs(Inputs):
    """Labels and predictions of one shape. Each element is a row; with `axis`, each vector is.

    Its rows offer `labels`, `preds` and `errors` (predictions less labels, taken before rounding)
    in float32, and `exact_labels` and `exact_preds`, which accumulators take in their place.
    """

    axis: int | None = None
    # The length that each vector must have, if any.
    _length: int | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.axis is not None:
            checks.whole("axis", self.axis)

    def _layout(self, arrays: Arrays) -> Layout:
        labels, preds = arrays.labels.shape, arrays.preds.shape
        if self.axis is None:
            return _elementwise(labels, preds)
        if labels != preds:
            raise ValueError(f"labels {labels} and predictions {preds} must have the same shape")
        axes = (find_axis(self.axis, "predictions", preds),)
        if self._length not in (None, preds[axes[0]]):
            raise ValueError(
                f"predictions {preds} must have {self._length} outputs on the last axis"
            )
        return Layout(without(preds, axes), axes, axes)

    def _rows(self, batch: Traced, layout: Layout) -> "PairRows":
        return PairRows(batch, layout)

    def _flat(self) -> Self:
        return self if self.axis is None else dataclasses.replace(self, axis=-1)


def _elementwise(labels: Shape, preds: Shape) -> Layout:
    if not same_rows(labels, preds):
        raise ValueError(
            f"labels {labels} and predictions {preds} must have the same shape, trailing ones "
            "aside; they are never broadcast"
        )
    return Layout(labels)


def _any_in_row(flags: Array) -> Array:
    return jnp.any(flags, axis=tuple(range(1, flags.ndim)))


class ValueRows(Rows):
    """What `summarize` receives for `Values`."""

    @functools.cached_property
    def exact_values(self) -> wide.Parts:
        return wide.parts(by_row(self._batch.arrays.preds, ()))

    @property
    def values(self) -> Array:
        return wide.join(self.exact_values)

    def _faults(self) -> dict[Cause, Array]:
        return {Cause.NAN_PREDICTION: jnp.isnan(self.exact_values[0])}


class PairRows(Rows):
    """What `summarize` receives for `Pairs`."""

    @functools.cached_property
    def exact_labels(self) -> wide.Parts:
        return wide.parts(by_row(self._batch.arrays.labels, self._layout.pred_axes))

    @functools.cached_property
    def exact_preds(self) -> wide.Parts:
        return wide.parts(by_row(self._batch.arrays.preds, self._layout.pred_axes))

    @property
    def labels(self) -> Array:
        return wide.join(self.exact_labels)

    @property
    def preds(self) -> Array:
        return wide.join(self.exact_preds)

    @property
    def errors(self) -> Array:
        return wide.subtract(self.exact_preds, self.exact_labels)

    def _faults(self) -> dict[Cause, Array]:
        return {
            Cause.NON_FINITE_LABEL: _any_in_row(~jnp.isfinite(self.exact_labels[0])),
            Cause.NAN_PREDICTION: _any_in_row(jnp.isnan(self.exact_preds[0])),
        }

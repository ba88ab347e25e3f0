"""Inputs that are plain numbers: values on their own, or pairs of a label and a prediction."""

import dataclasses
from typing import Self

import numpy as np
from jax import Array

from metrix._kernels import wide
from metrix._util import checks
from metrix._util.arrays import xp
from metrix._util.typing import Shape
from metrix.inputs._base import Inputs, Rows, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, by_row, find_axis, same_rows, without

_TOO_LARGE = "a number beyond 3e38, which is the range of the totals; pass it in a larger unit"


@dataclasses.dataclass(frozen=True)
class Values(Inputs):
    """Predictions of any shape, each element a row. Labels are read only for `ignore_label`.

    A metric with these inputs is given `ValueRows` to summarize.

    >>> import metrix
    >>> class MeanSquare(metrix.Mean):
    ...     inputs = Values()
    ...     def summarize(self, rows):
    ...         return metrix.accumulators.Average.of(rows.values**2, rows.weights)
    >>> metric = MeanSquare()
    >>> metric.update(None, [1, 3])
    >>> metric.get()
    ('meansquare', 5.0)
    """

    # Whether the numbers are kept as they are, and so need not fit a float32.
    _is_verbatim: bool = dataclasses.field(default=False, repr=False)

    def layout(self, arrays: Arrays) -> Layout:
        if arrays.labels is None:
            return Layout(arrays.preds.shape, label_axes=None)
        return _elementwise(arrays.labels.shape, arrays.preds.shape)

    def rows(self, batch: TracedBatch, layout: Layout) -> "ValueRows":
        return ValueRows(batch, layout, self)

    def explain(self, cause: Cause) -> str:
        return _TOO_LARGE if cause is Cause.BAD_PREDICTION else cause.explanation

    @property
    def needs_labels(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairs(Inputs):
    """Labels and predictions of one shape, which a metric is given as `PairRows`.

    >>> import metrix
    >>> class Bias(metrix.Mean):
    ...     inputs = Pairs()
    ...     def summarize(self, rows):
    ...         return metrix.accumulators.Average.of(rows.errors, rows.weights)
    >>> metric = Bias()
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('bias', 2.0)

    Args:
        axis: if given, each vector along this axis is a row. By default each element is.

    Raises:
        TypeError: if `axis` is not an integer.
    """

    axis: int | None = None
    # For vectors of separate outputs, how many there must be.
    _length: int | None = dataclasses.field(default=None, repr=False)
    # Whether the numbers are kept as they are, and so need not fit a float32.
    _is_verbatim: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.axis is not None:
            checks.whole("axis", self.axis)

    def layout(self, arrays: Arrays) -> Layout:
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

    def rows(self, batch: TracedBatch, layout: Layout) -> "PairRows":
        return PairRows(batch, layout, self)

    def explain(self, cause: Cause) -> str:
        if cause is not Cause.BAD_LABEL:
            return _TOO_LARGE if cause is Cause.BAD_PREDICTION else cause.explanation
        return "ignore_label for only some outputs; mask whole rows, or score each output apart"

    def flat(self) -> Self:
        return self if self.axis is None else dataclasses.replace(self, axis=-1)


def _elementwise(labels: Shape, preds: Shape) -> Layout:
    if not same_rows(labels, preds):
        raise ValueError(
            f"labels {labels} and predictions {preds} must have the same shape, trailing ones "
            "aside; they are never broadcast"
        )
    return Layout(labels)


def any_in_row(flags: Array) -> Array:
    return xp.any(flags, axis=tuple(range(1, flags.ndim)))


def _too_large(given: wide.Numbers) -> dict[Cause, Array]:
    """The rows with a finite number that would count as infinite. Only a float64 can be one."""
    if given.dtype != np.float64:
        return {}
    return {Cause.BAD_PREDICTION: any_in_row(wide.is_finite(given) & xp.isinf(wide.float32(given)))}


class ValueRows(Rows):
    """What `summarize` receives for `Values`.

    >>> import metrix
    >>> class SharePositive(metrix.Mean):
    ...     def summarize(self, rows: ValueRows):
    ...         return metrix.accumulators.Average.of(rows.values > 0, rows.weights)
    >>> metrix.evaluate(SharePositive(), None, [2, -1, 0, 5])
    0.5

    Attributes:
        weights: which rows count and how much. Pass it to every accumulator.
        values: the values, in float32.
        exact_values: the same with every digit of 64-bit input, which only accumulators take.
    """

    values: Array
    exact_values: wide.Numbers

    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Values) -> None:
        super().__init__(batch, layout)
        self._is_verbatim = inputs._is_verbatim
        self.exact_values = by_row(batch.arrays.preds, ())
        self.values = wide.float32(self.exact_values)

    def faults(self) -> dict[Cause, Array]:
        too_large = {} if self._is_verbatim else _too_large(self.exact_values)
        return too_large | {Cause.NAN_PREDICTION: xp.isnan(self.values)}


class PairRows(Rows):
    """What `summarize` receives for `Pairs`.

    >>> import metrix
    >>> class Overshoot(metrix.Mean):
    ...     inputs = Pairs()
    ...     def summarize(self, rows: PairRows):
    ...         too_high = rows.weights.where(rows.errors > 0)
    ...         return metrix.accumulators.Average.of(rows.errors, too_high)
    >>> metrix.evaluate(Overshoot(), [1, 2, 3], [2, 5, 0])
    2.0

    Attributes:
        weights: which rows count and how much. Pass it to every accumulator.
        labels: the labels, in float32.
        preds: the predictions, in float32.
        errors: the predictions less the labels, subtracted before they are rounded to float32.
        exact_labels: the labels with every digit of 64-bit input, which only accumulators take.
        exact_preds: likewise.
    """

    labels: Array
    preds: Array
    errors: Array
    exact_labels: wide.Numbers
    exact_preds: wide.Numbers

    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Pairs) -> None:
        super().__init__(batch, layout)
        self._has_outputs, self._is_verbatim = inputs._length is not None, inputs._is_verbatim
        given = [by_row(x, layout.pred_axes) for x in batch.arrays[:2]]
        self.exact_labels, self.exact_preds = given
        self.labels, self.preds = map(wide.float32, given)
        self.errors = wide.subtract(self.exact_preds, self.exact_labels)

    def has_label(self, label: float) -> tuple[Array, Array | None]:
        matches = by_row(wide.equals(self._batch.arrays.labels, label), self._layout.pred_axes)
        # Within one vector, such as an embedding, the number may well be an ordinary entry.
        return ~any_in_row(~matches), any_in_row(matches) if self._has_outputs else None

    def faults(self) -> dict[Cause, Array]:
        labels = self.exact_labels if self._is_verbatim else self.labels
        return {
            Cause.NON_FINITE_LABEL: any_in_row(~wide.is_finite(labels)),
            **({} if self._is_verbatim else _too_large(self.exact_preds)),
            Cause.NAN_PREDICTION: any_in_row(xp.isnan(self.preds)),
        }

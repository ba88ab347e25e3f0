"""Pairs of numbers that must lie in a range, such as probabilities."""

import dataclasses
import math

from jax import Array

from metrix.inputs._base import TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Layout
from metrix.inputs._numbers import PairRows, Pairs, any_in_row

Bounds = tuple[float, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundedPairs(Pairs):
    """`Pairs` whose labels and predictions each have a least and a greatest value.

    Args:
        label_bounds: those of the labels.
        pred_bounds: those of the predictions.
        bad_label: what a label outside them is, and the remedy.
        bad_prediction: the same for a prediction.
    """

    label_bounds: Bounds
    pred_bounds: Bounds = (-math.inf, math.inf)
    bad_label: str
    bad_prediction: str

    def rows(self, batch: TracedBatch, layout: Layout) -> "BoundedRows":
        return BoundedRows(batch, layout, self)

    def explain(self, cause: Cause) -> str:
        own = {Cause.BAD_LABEL: self.bad_label, Cause.BAD_PREDICTION: self.bad_prediction}
        return own.get(cause, cause.explanation)


class BoundedRows(PairRows):
    def __init__(self, batch: TracedBatch, layout: Layout, inputs: BoundedPairs) -> None:
        super().__init__(batch, layout, inputs)
        self._inputs = inputs

    def faults(self) -> dict[Cause, Array]:
        faults, is_outside = super().faults(), _outside(self.preds, self._inputs.pred_bounds)
        return faults | {
            Cause.BAD_LABEL: _outside(self.labels, self._inputs.label_bounds),
            Cause.BAD_PREDICTION: is_outside | faults.get(Cause.BAD_PREDICTION, False),
        }


def _outside(values: Array, bounds: Bounds) -> Array:
    return any_in_row((values < bounds[0]) | (values > bounds[1]))

"""A distribution over classes for each row, on its own or beside a reference's."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from jax import Array

from metrix._kernels import divergence, wide
from metrix._kernels.row_stats import below_top
from metrix._kernels.window import Source, load
from metrix._util.arrays import bitcast, xp
from metrix.inputs._base import Inputs, Rows, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, by_row, find_axis, without
from metrix.inputs._linear_head import is_head

# Probabilities that were rounded to a narrow type add up to 1 only this nearly.
_SLACK = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distributions(Inputs):
    """Probabilities or logits along `axis`. With `has_reference`, the labels are such too."""

    has_reference: bool
    axis: int = -1
    from_logits: bool = False

    def layout(self, arrays: Arrays) -> Layout:
        preds = arrays.preds.shape
        axes = (find_axis(self.axis, "predictions", preds),)
        if not preds[axes[0]]:
            raise ValueError(f"predictions {preds} have no classes along axis {self.axis}")
        if is_head(arrays.labels):
            raise ValueError(
                "only the predictions may be a LinearHead; pass the reference's logits"
            )
        if self.has_reference and arrays.labels.shape != preds:
            raise ValueError(
                f"the reference {arrays.labels.shape} and the predictions {preds} must have one "
                "shape, with a score for each class; for class ids as labels, use CrossEntropy"
            )
        return Layout(without(preds, axes), axes if self.has_reference else None, axes, scores=True)

    def rows(self, batch: TracedBatch, layout: Layout) -> "DistributionRows":
        return DistributionRows(batch, layout, self)

    def flat(self) -> Self:
        return dataclasses.replace(self, axis=-1)

    def explain(self, cause: Cause) -> str:
        if cause not in (Cause.BAD_LABEL, Cause.BAD_PREDICTION):
            return cause.explanation
        what = "reference" if cause is Cause.BAD_LABEL else "predicted"
        if self.from_logits:
            return f"{what} logits whose highest is not finite; leave such rows out with a mask"
        return (
            f"{what} probabilities that are outside [0, 1] or don't add up to 1; if they are "
            "logits, pass from_logits=True, and if the classes lie along another axis, pass axis="
        )

    @property
    def needs_labels(self) -> bool:
        return self.has_reference


class Logits(NamedTuple):
    """Float32 logits shaped (rows, classes), each row's highest, and the rows that are faulty."""

    table: Array
    top: Array
    is_nan: Array
    is_bad: Array


class DistributionRows(Rows):
    """What `summarize` receives for `Distributions`."""

    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Distributions) -> None:
        super().__init__(batch, layout)
        self._inputs = inputs
        self.preds = self._logits(batch.arrays.preds)
        if inputs.has_reference:
            self.reference = self._logits(batch.arrays.labels)

    def _logits(self, given: Source) -> Logits:
        axes = self._layout.pred_axes
        exact = by_row(given if isinstance(given, wide.WordPairs) else load(given), axes)
        table = wide.float32(exact)
        if not self._inputs.from_logits:
            is_bad = xp.any(table < 0, axis=1) | ~(abs(table.sum(axis=1) - 1) <= _SLACK)
            logs = xp.log(table)
            return Logits(logs, divergence.tops(logs), xp.isnan(table).any(axis=1), is_bad)
        top = divergence.tops(table)
        found = Logits(table, top, xp.isnan(top), ~xp.isfinite(top))
        if exact.dtype.itemsize < 8:
            return found
        if not isinstance(exact, wide.WordPairs):
            exact = wide.WordPairs(bitcast(exact, np.uint32), exact.dtype)
        return found._replace(table=below_top(exact, 1), top=xp.zeros_like(top))

    def faults(self) -> dict[Cause, Array]:
        faults = {Cause.NAN_PREDICTION: self.preds.is_nan, Cause.BAD_PREDICTION: self.preds.is_bad}
        if not self._inputs.has_reference:
            return faults
        return {Cause.BAD_LABEL: self.reference.is_bad} | faults

"""Several samples for each row, such as a model's tries at a question or an ensemble's members."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np
from jax import Array

from metrix._kernels import wide
from metrix._util.arrays import xp
from metrix.inputs._base import Inputs, Rows, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, by_row, same_rows


@dataclasses.dataclass(frozen=True)
class Samples(Inputs):
    """A label for each row, and its samples along a last axis. A mask may cover single samples."""

    _has_labels: ClassVar[bool] = True

    def layout(self, arrays: Arrays) -> Layout:
        preds = arrays.preds.shape
        if len(preds) < 2 or not preds[-1]:
            raise ValueError(
                f"predictions {preds} must be shaped (rows, samples), with one sample or more. Pad "
                "rows that have fewer samples, and leave the padding out with mask="
            )
        if self._has_labels and not same_rows(arrays.labels.shape, preds[:-1]):
            raise ValueError(
                f"labels {arrays.labels.shape} must have the shape {preds[:-1]}, with one for all "
                f"the samples along the last axis of the predictions {preds}"
            )
        label_axes = () if self._has_labels else None
        return Layout(preds[:-1], label_axes, (len(preds) - 1,), items=preds[-1:])

    def rows(self, batch: TracedBatch, layout: Layout) -> "SampleRows":
        return SampleRows(batch, layout)

    @property
    def needs_labels(self) -> bool:
        return self._has_labels


class SampleRows(Rows):
    """What `summarize` receives for `Samples`. Only the samples that are `present` count."""

    @property
    def samples(self) -> wide.Numbers:
        """Shaped (rows, samples), in the type that they were given in."""
        samples: wide.Numbers = by_row(self._batch.arrays.preds, self._layout.pred_axes)
        return samples

    @property
    def count(self) -> Array:
        """How many samples each row has, as a column."""
        return self.present.sum(axis=1, keepdims=True, dtype=np.float32)

    @property
    def errors(self) -> Array:
        """Each sample less its row's label."""
        return wide.subtract(self.samples, jax.tree.map(lambda x: x[:, None], self._labels))

    @property
    def _labels(self) -> wide.Numbers:
        labels: wide.Numbers = by_row(self._batch.arrays.labels, ())
        return labels

    def any_sample(self, flags: Array) -> Array:
        return xp.any(flags & self.present, axis=1)

    def has_label(self, label: float) -> tuple[Array, None]:
        return xp.repeat(wide.equals(self._labels, label), self._layout.items[0]), None

    def faults(self) -> dict[Cause, Array]:
        faults = {Cause.NAN_PREDICTION: self.any_sample(xp.isnan(wide.float32(self.samples)))}
        if self._layout.label_axes is None:
            return faults
        return {Cause.NON_FINITE_LABEL: ~xp.isfinite(wide.float32(self._labels))} | faults

"""Maps of classes whose pictures stay whole on their way to a metric."""

import dataclasses
import math
from typing import Self

import numpy as np
from jax import Array

from metrix._kernels import limbs
from metrix._util.arrays import indices_along, namespace, scattered, xp
from metrix.accumulators import Weights
from metrix.inputs._base import TracedBatch
from metrix.inputs._classes import Classes, ClassRows
from metrix.inputs._layout import Arrays, Layout


@dataclasses.dataclass(frozen=True, kw_only=True)
class Maps(Classes):
    """`Classes` with pictures along the first axis. Each pixel is still a row."""

    def layout(self, arrays: Arrays) -> Layout:
        pixels = super().layout(arrays)
        if len(pixels.rows) < 2 or not pixels.rows_come_first:
            raise ValueError(
                f"labels {arrays.labels.shape} must be shaped (pictures, ...) for "
                "per_picture=True; pass one picture as picture[None]"
            )
        shapes = arrays.labels.shape, arrays.preds.shape, pixels.rows
        labels, preds, rows = (tuple(range(1, len(shape))) for shape in shapes)
        return Layout(pixels.rows, labels, preds, rows)

    def rows(self, batch: TracedBatch, layout: Layout) -> "MapRows":
        pixels = super().layout(batch.arrays)
        alone = dataclasses.replace(batch, readers=[(self, pixels, batch.arrays.mask)], cache={})
        return MapRows(alone, pixels, self)

    def flat(self) -> Self:
        return self


class MapRows(ClassRows):
    def by_picture(self) -> tuple[Array, Weights]:
        """Hits, misses and false alarms, shaped (3, pictures, classes), and the pictures' weights.

        A picture weighs as much as its heaviest pixel.
        """
        (count, *within), classes = self._layout.rows, self._inputs.class_limit
        shape, pixels = (count, math.prod(within)), self.weights
        labels, predicted, keep = (
            x.reshape(shape) for x in (self.labels, self.predicted, pixels.keep)
        )
        pictures, shares = pixels.by_example(shape[1]), keep.astype(np.float32)
        if pixels.weight is not None:
            shares = xp.where(keep, pixels.weight.reshape(shape), 0)
            pictures = dataclasses.replace(pictures, weight=shares.max(axis=1))
            shares = xp.where(keep, shares / shares.max(axis=1, keepdims=True), 0)
        first, size, is_hit = (
            indices_along(labels, 0) * classes,
            count * classes,
            labels == predicted,
        )
        of_label = xp.where(keep, first + labels + xp.where(is_hit, 0, size), 3 * size)
        of_predicted = xp.where(keep & ~is_hit, 2 * size + first + predicted, 3 * size)
        return _totals([of_label, of_predicted], shares, 3 * size).reshape(3, count, -1), pictures


@limbs.in_float64
def _totals(indices: list[Array], shares: Array, size: int) -> Array:
    table: Array = namespace(shares).zeros(size, np.float64)
    for index in indices:
        table = scattered(table, index.ravel(), shares.ravel().astype(np.float64), "add")
    return table.astype(np.float32)

"""Decides which rows of a batch count: shapes, masks, weights, ignored labels and bad values."""

import dataclasses
import functools
import reprlib
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from jax import Array

from metrix._kernels import limbs, wide
from metrix._util.arrays import xp
from metrix.accumulators import Count, Weights
from metrix.accumulators._weights import Pending
from metrix.inputs._base import Inputs, Rows, TracedBatch, unmasked
from metrix.inputs._causes import Cause
from metrix.inputs._class_names import ClassNames, are_numbers, ids_among
from metrix.inputs._layout import Arrays, Layout, check_fits_rows
from metrix.inputs._linear_head import is_head

# A tally counts the good rows, then those set aside for each cause, then those that `all_reduce`
# took from every process.
TALLY_SIZE = 1 + len(Cause) + 1


@dataclasses.dataclass(frozen=True)
class RowFilter:
    """All the settings that decide which rows a metric sees."""

    inputs: Inputs
    ignore_label: float | None = None
    num_groups: int | None = None
    group_names: ClassNames | None = None
    reads_clusters: bool = False

    @property
    def needs_labels(self) -> bool:
        return self.inputs.needs_labels or self.ignore_label is not None

    @property
    def reads_labels(self) -> bool:
        return self.inputs.reads_labels or self.ignore_label is not None

    def explain(self, cause: Cause) -> str:
        """What was wrong with a row that was set aside, and what to do about it."""
        if cause is Cause.BAD_GROUP and self.group_names:
            names = reprlib.repr(list(self.group_names))
            return f"a group that is none of {names}; spell it as it is there, or add it"
        return self.inputs.explain(cause)

    def flat(self) -> Self:
        """This filter, for a batch that has been flattened to one axis of rows."""
        return dataclasses.replace(self, inputs=self.inputs.flat())

    def layout(self, arrays: Arrays) -> Layout:
        """How the batch lines up. Raises `ValueError` if it doesn't."""
        if arrays.labels is None and self.needs_labels:
            raise ValueError("labels are needed, but got None")
        if self.num_groups is not None and arrays.group is None:
            raise ValueError("group ids are needed; pass group=, with one for each row")
        layout = self.inputs.layout(arrays if self.reads_labels else arrays._replace(labels=None))
        if is_head(arrays.preds) and not (
            layout.scores and layout.pred_axes == (len(arrays.preds.shape) - 1,)
        ):
            raise ValueError(
                f"a LinearHead stands for class scores of shape {arrays.preds.shape}, with the "
                "classes last; this metric does not read those, so pass it the logits themselves"
            )
        for name in ("mask", "weight", "cluster", "group")[: 3 if self.num_groups is None else 4]:
            if (array := getattr(arrays, name)) is not None:
                check_fits_rows(name, array.shape, layout.rows + layout.items * (name == "mask"))
        return layout

    def apply(self, batch: TracedBatch, layout: Layout) -> tuple[Rows, Pending]:
        arrays = batch.arrays
        rows = batch.once((self.inputs, layout), lambda: self.inputs.rows(batch, layout))
        keep, weight, group = unmasked(arrays.mask, layout, arrays.preds), None, None
        is_partly_ignored = None
        if self.ignore_label is not None:
            is_ignored, is_partly_ignored = rows.has_label(self.ignore_label)
            keep = keep & ~is_ignored
        if layout.items:
            rows = rows.with_items(keep.reshape(-1, *layout.items))
            keep = rows.present.any(axis=1)
        faults = rows.faults()
        if is_partly_ignored is not None:
            also_bad = faults.pop(Cause.BAD_LABEL, False)
            faults = {Cause.BAD_LABEL: is_partly_ignored | also_bad} | faults
        if self.num_groups is not None:
            names, given = self.group_names or (), arrays.group
            ids = ids_among(names, given) if are_numbers(names) else wide.to_ids(given)
            group = layout.spread(ids).ravel()
            faults = {Cause.BAD_GROUP: (group < 0) | (group >= self.num_groups)} | faults
        if arrays.weight is not None:
            weight = layout.spread(wide.float32(arrays.weight)).ravel()
            keep = keep & (weight != 0)
            faults = {Cause.BAD_WEIGHT: ~((weight > 0) & xp.isfinite(weight))} | faults

        # A row with several faults is counted for the first.
        set_aside = {}
        for cause, flags in faults.items():
            set_aside[cause] = keep & flags
            keep = keep if cause is self.inputs.cause_if_in_all else keep & ~flags
        rows = rows.with_weights(Weights(keep, weight))
        if group is not None:
            rows.group = group
        if self.reads_clusters:
            rows.cluster = layout.spread(arrays.cluster).ravel()
        return rows, Pending(functools.partial(_tally, set_aside), [keep, *set_aside.values()])


def filter_rows(
    filters: Sequence[RowFilter], batches: Sequence[Arrays], is_on_cpu: bool | None = None
) -> list[tuple[Rows, Pending]]:
    """Each filter's rows of its batch, and their tally. Work on the same arrays is done once."""
    layouts = list(map(RowFilter.layout, filters, batches))
    shared: dict[tuple[int, int], TracedBatch] = {}
    for row_filter, arrays, layout in zip(filters, batches, layouts, strict=True):
        key = id(arrays.labels), id(arrays.preds)
        batch = shared.setdefault(key, TracedBatch(arrays, [], {}, is_on_cpu))
        batch.readers.append((row_filter.inputs, layout, arrays.mask))

    def apply(row_filter: RowFilter, arrays: Arrays, layout: Layout) -> tuple[Rows, Pending]:
        batch = dataclasses.replace(shared[id(arrays.labels), id(arrays.preds)], arrays=arrays)
        return batch.once((row_filter, *map(id, arrays)), lambda: row_filter.apply(batch, layout))

    return list(map(apply, filters, batches, layouts))


def _tally(causes: Iterable[Cause], good: Array, *bad: Array) -> Count:
    counts: dict[Cause | None, Array] = dict(zip(causes, map(limbs.of, bad), strict=True))
    zero = np.zeros(limbs.LIMBS, np.float32)
    each = [limbs.of(good), *(counts.get(cause, zero) for cause in (*Cause, None))]
    return Count(xp.concatenate(each).reshape(TALLY_SIZE, limbs.LIMBS))

"""Decides which rows of a batch count: shapes, masks, weights, ignored labels and bad values."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Self

import jax.numpy as jnp
from jax import Array

from metrix._kernels import limbs, reduce, wide
from metrix.accumulators import Count, Weights
from metrix.inputs._base import Inputs, Rows, TracedBatch, unmasked
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, check_fits_rows

# A tally counts the good rows, then those set aside for each cause, then those that `all_reduce`
# took from every process.
TALLY_SIZE = 1 + len(Cause) + 1


@dataclasses.dataclass(frozen=True)
class RowFilter:
    """All the settings that decide which rows a metric sees."""

    inputs: Inputs
    ignore_label: float | None = None
    num_groups: int | None = None

    @property
    def reads_labels(self) -> bool:
        return self.inputs._reads_labels or self.ignore_label is not None

    def flat(self) -> Self:
        """This filter, for a batch that has been flattened to one axis of rows."""
        return dataclasses.replace(self, inputs=self.inputs._flat())

    def layout(self, arrays: Arrays) -> Layout:
        """How the batch lines up. Raises `ValueError` if it doesn't."""
        if arrays.labels is None and (self.inputs._needs_labels or self.ignore_label is not None):
            raise ValueError("labels are needed, but got None")
        if self.num_groups is not None and arrays.group is None:
            raise ValueError("group ids are needed; pass group=, with one for each row")
        layout = self.inputs._layout(arrays if self.reads_labels else arrays._replace(labels=None))
        for name in ("mask", "weight", "group")[: 2 if self.num_groups is None else 3]:
            if (array := getattr(arrays, name)) is not None:
                check_fits_rows(name, array.shape, layout.rows)
        return layout

    def _apply(self, batch: TracedBatch, layout: Layout) -> tuple[Rows, Count]:
        arrays = batch.arrays
        rows = batch.once((self.inputs, layout), lambda: self.inputs._rows(batch, layout))
        keep, weight, group = unmasked(arrays.mask, layout), None, None
        faults = rows._faults()
        if self.ignore_label is not None:
            is_ignored, is_partly_ignored = rows._has_label(self.ignore_label)
            keep &= ~is_ignored
            if is_partly_ignored is not None:
                faults = {Cause.BAD_LABEL: is_partly_ignored} | faults
        if self.num_groups is not None:
            group = layout.spread(wide.to_ids(arrays.group), jnp).ravel()
            faults = {Cause.BAD_GROUP: (group < 0) | (group >= self.num_groups)} | faults
        if arrays.weight is not None:
            weight = layout.spread(wide.join(wide.parts(arrays.weight)), jnp).ravel()
            keep &= weight != 0
            faults = {Cause.BAD_WEIGHT: ~((weight > 0) & jnp.isfinite(weight))} | faults

        # A row with several faults is counted for the first.
        set_aside = {}
        for cause, flags in faults.items():
            set_aside[cause], keep = keep & flags, keep & ~flags
        tally = _tally(keep, set_aside)
        rows = rows._with_weights(Weights(keep, weight, _counted=(keep, tally[0])))
        if group is not None:
            rows._group = group
        return rows, Count(limbs.from_int(jnp.stack(tally)))


def filter_rows(
    filters: Sequence[RowFilter], batches: Sequence[Arrays]
) -> list[tuple[Rows, Count]]:
    """Each filter's rows of its batch, and their tally. Work on the same arrays is done once."""
    layouts = list(map(RowFilter.layout, filters, batches))
    sharing: dict[Hashable, TracedBatch] = collections.defaultdict(
        lambda: TracedBatch(batches[0], [], {})
    )
    shared = [sharing[id(batch.labels), id(batch.preds)] for batch in batches]
    for row_filter, batch, layout, each in zip(filters, batches, layouts, shared, strict=True):
        each.readers = [*each.readers, (row_filter.inputs, layout, batch.mask)]

    def apply(
        row_filter: RowFilter, batch: Arrays, layout: Layout, each: TracedBatch
    ) -> tuple[Rows, Count]:
        own = dataclasses.replace(each, arrays=batch)
        return each.once((row_filter, *map(id, batch)), lambda: row_filter._apply(own, layout))

    return list(map(apply, filters, batches, layouts, shared))


def _tally(keep: Array, set_aside: dict[Cause, Array]) -> list[Array]:
    good, *bad = reduce.fused([reduce.total(f) for f in (keep, *set_aside.values())], axis=0)
    counts: dict[Cause | None, Array] = dict(zip(set_aside, bad, strict=True))
    return [good, *(counts.get(cause, jnp.int32(0)) for cause in (*Cause, None))]

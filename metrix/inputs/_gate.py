"""The one way from a batch to a metric's rows: shapes, masks, weights and bad values."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from metrix._kernels import limbs, reduce, wide
from metrix.accumulators import Count, Weights
from metrix.inputs._base import Inputs, Rows, Traced
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout

TALLY_SIZE = 1 + len(Cause) + 1  # See `State`.


@dataclasses.dataclass(frozen=True)
class Gate:
    """All that decides which rows a metric sees."""

    inputs: Inputs
    ignore_label: float | None = None
    num_groups: int | None = None

    @property
    def reads_labels(self) -> bool:
        return self.inputs._reads_labels or self.ignore_label is not None

    def flat(self) -> Self:
        return dataclasses.replace(self, inputs=self.inputs._flat())

    def layout(self, arrays: Arrays) -> Layout:
        """How the batch lines up. Raises if it doesn't."""
        if arrays.labels is None and (self.inputs._needs_labels or self.ignore_label is not None):
            raise ValueError("labels are needed, but got None")
        if self.num_groups is not None and arrays.group is None:
            raise ValueError("group ids are needed; pass group=, with one for each row")
        layout = self.inputs._layout(arrays if self.reads_labels else arrays._replace(labels=None))
        for name in ("mask", "weight", "group")[: 2 if self.num_groups is None else 3]:
            if (array := getattr(arrays, name)) is not None:
                layout.check_fits(name, array.shape)
        return layout

    def _admit(self, batch: Traced, layout: Layout) -> tuple[Rows, Count]:
        arrays = batch.arrays
        rows = batch.once((self.inputs, layout), lambda: self.inputs._rows(batch, layout))
        keep, weight, group, faults = batch.unmasked(layout), None, None, {}
        if self.ignore_label is not None:
            keep &= ~rows._has_label(self.ignore_label)
        if arrays.weight is not None:
            weight = layout.spread(wide.join(wide.parts(arrays.weight)), jnp).ravel()
            keep &= weight != 0
            faults[Cause.BAD_WEIGHT] = ~((weight > 0) & jnp.isfinite(weight))
        if self.num_groups is not None:
            group = layout.spread(wide.to_ids(arrays.group), jnp).ravel()
            faults[Cause.BAD_GROUP] = (group < 0) | (group >= self.num_groups)

        set_aside = {}
        for cause, flags in (faults | rows._faults()).items():
            set_aside[cause], keep = keep & flags, keep & ~flags
        tally = _tally(keep, set_aside)
        rows = rows._with_weights(Weights(keep, weight, _counted=(keep, tally[0])))
        if group is not None:
            rows._group = group
        return rows, Count(limbs.from_int(jnp.stack(tally)))


def admit(gates: Sequence[Gate], arrays: Arrays) -> list[tuple[Rows, Count]]:
    """Each gate's rows, and its tally: the count of good rows, then of each `Cause`."""
    readers = [(gate.inputs, gate.layout(arrays)) for gate in gates]
    batch = Traced(jax.lax.stop_gradient(arrays), readers)
    pairs = dict(zip(gates, (layout for _, layout in readers), strict=True))
    admitted = {gate: gate._admit(batch, layout) for gate, layout in pairs.items()}
    return [admitted[gate] for gate in gates]


def _tally(keep: Array, set_aside: dict[Cause, Array]) -> list[Array]:
    good, *bad = reduce.fused([reduce.total(f) for f in (keep, *set_aside.values())], axis=0)
    counts: dict[Cause | None, Array] = dict(zip(set_aside, bad, strict=True))
    return [good, *(counts.get(cause, jnp.int32(0)) for cause in (*Cause, None))]

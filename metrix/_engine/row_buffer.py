"""Gathers small host batches into one of a fixed size.

Copying a small batch costs far less than a compiled call, and any size then needs only one program.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np

from metrix._engine import host_memory, programs
from metrix._engine.placement import Placement, call
from metrix._engine.store import Cell, StateStore, Transaction, reduce_batch
from metrix._util.typing import DType, HostArray, Shape
from metrix.inputs._layout import Arrays

MAX_BYTES = 256 * 1024
MAX_ROWS = 4096

# For each field of `Arrays` that batches have, the shape and type of one row.
Columns: TypeAlias = tuple[tuple[str, Shape, DType], ...]


class RowBuffer(Cell[tuple[Sequence[HostArray], int]]):
    """Rows on their way to some metrics. Its value is its arrays, and how many rows they hold.

    Args:
        stores: the metrics' stores.
        placement: where the rows are reduced.
        columns: what a row consists of.
        mask_shape: the shape of one row's mask, whether or not the batches have one.
    """

    def __init__(
        self,
        stores: Sequence[StateStore],
        placement: Placement,
        columns: Columns,
        mask_shape: Shape,
    ) -> None:
        super().__init__(((), 0))
        self.placement, self.targets = placement, [store.on(placement) for store in stores]
        self._stores, self._columns, self._mask_shape = stores, columns, mask_shape
        readers = tuple(programs.Reader(store.spec, is_flat=True) for store in stores)
        self._program = programs.update(readers, placement)
        widest = max(math.prod(shape) * dtype.itemsize for _, shape, dtype in columns)
        self.capacity = max(1, min(MAX_ROWS, MAX_BYTES // max(widest, 1)))
        # A metric that cannot be traced must fail in this update, and not in some later read.
        windows = [each.empty for each in self.targets]
        call(self._program.trace, windows, self._as_batch(self._allocate(), 0))

    def add(
        self, rows: int, places: Sequence[int], inputs: Sequence[HostArray], changes: Transaction
    ) -> None:
        """Copy in no more than `capacity` rows, whose columns lie at `places` among the inputs."""
        arrays, start = changes.get(self) or self.value
        if not start or start + rows > self.capacity:
            self.flush(changes)
            for store in self._stores:
                store.watch(self, changes)
            arrays, start = self._allocate(), 0
        stop = start + rows
        for column, place in enumerate(places):
            arrays[column][start:stop] = inputs[place]
        changes[self] = arrays, stop

    def flush(self, changes: Transaction) -> None:
        arrays, filled = changes[self]
        if filled:
            self.reduce(self._as_batch(arrays, filled), changes)
            changes[self] = (), 0

    def reduce(self, batch: Arrays, changes: Transaction) -> jax.Array:
        """Reduce a flat batch of any length at once. See `reduce_batch`."""
        return reduce_batch(self._program, self.targets, batch, changes)

    def _as_batch(self, arrays: Sequence[HostArray], filled: int) -> Arrays:
        fields = {name: array for (name, _, _), array in zip(self._columns, arrays, strict=True)}
        mask = np.zeros((self.capacity, *self._mask_shape), bool)
        mask[:filled] = fields.pop("mask")[:filled] if "mask" in fields else True
        packed = {name: host_memory.packed(array) for name, array in fields.items()}
        return Arrays(**{"labels": None, "mask": mask, **packed})

    def _allocate(self) -> list[HostArray]:
        # JAX may still be reading the last arrays, so they cannot be used again.
        arrays = [host_memory.aligned_empty((self.capacity, *s), t) for _, s, t in self._columns]
        for array in arrays:
            array.fill(0)
        return arrays

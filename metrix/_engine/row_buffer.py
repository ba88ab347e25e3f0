"""Gathers small host batches into one of a fixed size.

Copying a small batch costs far less than a compiled call, and any size then needs only one program.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np

from metrix._engine import host_memory, programs
from metrix._engine.numpy_route import NumpyRoute
from metrix._engine.placement import Placement, Program, call
from metrix._engine.store import Cell, DeviceStates, StateStore, Transaction, reduce_batch
from metrix._util.typing import DType, HostArray, Shape
from metrix.inputs._layout import Arrays

MAX_BYTES = 4 * 2**20
# A buffer that is far from full is cut to a quarter, and again, down to about this size.
_MIN_BYTES = 2**18
MAX_ROWS = 4096

# For each field of `Arrays` that batches have, the shape and type of one row.
Columns: TypeAlias = tuple[tuple[str, Shape, DType], ...]


class RowBuffer(Cell[tuple[Sequence[HostArray], int]]):
    """Rows on their way to some metrics. Its value is its arrays, and how many rows they hold.

    Args:
        stores: the metrics' stores.
        columns: what a row consists of.
        mask_shape: the shape of one row's mask, whether or not the batches have one.
    """

    def __init__(self, stores: Sequence[StateStore], columns: Columns, mask_shape: Shape) -> None:
        super().__init__(((), 0))
        self._stores, self._columns, self._mask_shape = stores, columns, mask_shape
        self._readers = tuple(programs.Reader(store.spec, is_flat=True) for store in stores)
        self._device, self._was_read = jax.default_device.value, False
        widest = max(1, *(math.prod(shape) * dtype.itemsize for _, shape, dtype in columns))
        self.capacity = max(1, min(MAX_ROWS, MAX_BYTES // widest))
        self._sizes = [self.capacity]
        while self._sizes[0] > 1 and self._sizes[0] * widest >= 3 * _MIN_BYTES:
            self._sizes.insert(0, math.ceil(self._sizes[0] / 4))
        one_row = self._as_batch([np.zeros((1, *s), t) for _, s, t in columns], 0, 1)
        self._on_numpy = {
            size: NumpyRoute(stores, self._readers, one_row, (columns, size))
            for size in self._sizes
        }
        self.on_numpy = self._on_numpy[self.capacity]
        if not self.on_numpy.is_possible:
            # A metric that cannot be traced must fail in this update, and not in some later read.
            windows = [each.empty for each in self.targets]
            call(self._program.trace, windows, self._as_batch(self._allocate(), 0, self._sizes[0]))

    @functools.cached_property
    def placement(self) -> Placement:
        """Where the rows are reduced. Finding that starts JAX, which NumPy's route does without."""
        with jax.default_device(self._device):
            return Placement.default()

    @functools.cached_property
    def targets(self) -> list[DeviceStates]:
        return [store.on(self.placement) for store in self._stores]

    @functools.cached_property
    def _program(self) -> Program:
        return programs.update(self._readers, self.placement)

    def add(
        self, rows: int, places: Sequence[int], inputs: Sequence[HostArray], changes: Transaction
    ) -> None:
        """Copy in no more than `capacity` rows, whose columns lie at `places` among the inputs."""
        arrays, start = changes.get(self) or self.value
        if not start or start + rows > self.capacity:
            self._reduce_rows(changes)
            for store in self._stores:
                store.watch(self, changes)
            arrays, start = self._allocate(), 0
        stop = start + rows
        for column, place in enumerate(places):
            arrays[column][start:stop] = inputs[place]
        changes[self] = arrays, stop
        # Each read reduces the waiting rows anew, so few may wait while reads are frequent.
        if stop + rows > (self._sizes[0] if self._was_read else self.capacity):
            self._reduce_rows(changes)
            self._was_read = False

    def flush(self, changes: Transaction) -> None:
        self._reduce_rows(changes)
        self._was_read = True

    def _reduce_rows(self, changes: Transaction) -> None:
        arrays, filled = changes[self]
        if not filled:
            return
        size = next(size for size in self._sizes if size >= filled)
        if self._on_numpy[size].affords(filled):
            self.on_numpy.add(self._as_batch(arrays, filled, filled), changes)
        else:
            self.reduce(self._as_batch(arrays, filled, size), changes)
        changes[self] = (), 0

    def reduce(self, batch: Arrays, changes: Transaction) -> jax.Array:
        """Reduce a flat batch of any length at once. See `reduce_batch`."""
        return reduce_batch(self._program, self.targets, batch, changes)

    def _as_batch(self, arrays: Sequence[HostArray], filled: int, size: int) -> Arrays:
        fields = {name: x[:size] for (name, _, _), x in zip(self._columns, arrays, strict=True)}
        mask = np.zeros((size, *self._mask_shape), bool)
        mask[:filled] = fields.pop("mask")[:filled] if "mask" in fields else True
        packed = {name: host_memory.packed(array) for name, array in fields.items()}
        return Arrays(**{"labels": None, "mask": mask, **packed})

    def _allocate(self) -> list[HostArray]:
        arrays = [host_memory.recycled((self.capacity, *s), t) for _, s, t in self._columns]
        for array in () if self.on_numpy.is_possible else arrays:
            array.fill(0)  # A user's code may read masked rows, and must not find old ones there.
        return arrays

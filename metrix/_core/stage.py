"""Gathers small batches into one of a fixed size.

Copying a small batch costs far less than a dispatch, and any size then needs only one program.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metrix._core import host, programs
from metrix._core.ledger import Lane, Ledger, run
from metrix._core.placement import Placement, outside_any_mesh
from metrix.inputs._layout import Arrays, Shape

MAX_BYTES = 256 * 1024
MAX_ROWS = 4096
MASK = Arrays._fields.index("mask")

# For each field of `Arrays`, the shape and type of one row, or None.
Columns = tuple[tuple[Shape, np.dtype[Any]] | None, ...]


class Stage:
    """Rows on their way to some ledgers. Hold the ledgers' lock to use it."""

    def __init__(self, ledgers: Sequence[Ledger], placement: Placement, columns: Columns) -> None:
        self.ledgers, self.placement, self._columns = ledgers, placement, columns
        self._program = programs.update(tuple(x.recipe for x in ledgers), placement, True)
        widest = max(math.prod(shape) * dtype.itemsize for shape, dtype in filter(None, columns))
        self.capacity = max(1, min(MAX_ROWS, MAX_BYTES // max(widest, 1)))
        self._buffers: list[Any] = []
        # The buffers that a table fills, by their place in it: with its mask, and without one.
        self._targets: Sequence[list[tuple[int, Any]]] = ()
        self._filled = 0
        # A metric that cannot be traced must fail in this update, and not in some later read.
        windows = [ledger.lane(placement).window for ledger in ledgers]
        outside_any_mesh(self._program.trace, windows, Arrays(*map(host.packed, self._allocate())))

    def add(self, rows: int, table: Sequence[Any]) -> None:
        """Copy in no more than `capacity` rows."""
        start, stop = self._filled, self._filled + rows
        if not start or stop > self.capacity:
            self._begin()
            start, stop = 0, rows
        for place, buffer in self._targets[table[MASK] is None]:
            buffer[start:stop] = table[place]
        self._filled = stop

    def _begin(self) -> None:
        self.flush()
        self._buffers = self._allocate()
        present = [each for each in enumerate(self._buffers) if each[1] is not None]
        self._targets = present, [each for each in present if each[0] != MASK]
        for ledger in self.ledgers:
            ledger.pending.add(self)

    def flush(self) -> None:
        if self._filled:
            batch = Arrays(*self._buffers)
            mask = batch.mask.copy()
            mask[self._filled :] = False
            before = self.ledgers[0].lane(self.placement).window
            try:
                self.dispatch(Arrays(*map(host.packed, batch._replace(mask=mask))))
            finally:
                if self.ledgers[0].lane(self.placement).window is not before:
                    self._buffers, self._targets, self._filled = [], (), 0
        for ledger in self.ledgers:
            ledger.pending.discard(self)

    def dispatch(self, table: Arrays) -> list[Lane]:
        """Reduce a table of any length now."""
        with jax.transfer_guard_host_to_device("allow"):
            return run(self._program, self.ledgers, self.placement, table)

    def _allocate(self) -> list[Any]:
        # Each dispatch gets new memory, since JAX may still be reading the last.
        buffers = Arrays(
            *(c and host.aligned_empty((self.capacity, *c[0]), c[1]) for c in self._columns)
        )
        for buffer in buffers:
            if buffer is not None:
                buffer.fill(buffer is buffers.mask)
        return list(buffers)

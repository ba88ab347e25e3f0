"""Runs built-in metrics on NumPy, until that has cost about as much as compiling them would.

The cost is counted and not timed, so a script gives the same digits on every run.
"""

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from metrix._engine import forks, host_memory, programs
from metrix._engine.programs import Reader
from metrix._engine.store import StateStore, Transaction
from metrix._util.typing import HostArray

# Costs are multiples of the time that NumPy takes for one class score, which is about 3 ns. So the
# budget is about 0.4 s.
BUDGET = 2**27
_COST_OF_CALL, _COST_OF_ROW = 2**17, 16
# NumPy's temporaries are several times a batch's size, so one batch may take only this share.
_MOST_OF_BUDGET = 1 / 2


class _Spent:
    cost = 0.0


@functools.lru_cache(maxsize=4096)
def _spent_without(*program: Hashable) -> _Spent:
    """What NumPy has cost in place of a program. Equal metrics share both."""
    return _Spent()


class NumpyRoute:
    """Stands in for the program of some metrics, for batches with rows like those of `example`.

    Args:
        stores: the metrics' stores.
        readers: where each finds its batch.
        example: some inputs. Only their shapes are read.
        program: what tells the program apart from others of these metrics.
    """

    def __init__(
        self,
        stores: Sequence[StateStore],
        readers: tuple[Reader, ...],
        example: Sequence[HostArray],
        program: Hashable,
    ) -> None:
        self._stores, self._readers = stores, readers
        self._read = {at for at, x in enumerate(example) if x is not None}
        self._spent = _spent_without(readers, program)
        self._fixed_cost = _COST_OF_CALL + max(reader.spec.num_bytes for reader in readers) / 4
        self._cost_of_row = max(_cost_of_row(reader, example) for reader in readers)
        self.is_possible = all(reader.spec.metric._runs_on_numpy for reader in readers)

    def affords(self, rows: int) -> bool:
        """Whether NumPy should take a batch of this length. If so, it is charged for."""
        cost = self._fixed_cost + rows * self._cost_of_row
        left = min(BUDGET - self._spent.cost, BUDGET * _MOST_OF_BUDGET)
        if not self.is_possible or (cost > left and not forks.has_lost_threads()):
            return False
        self._spent.cost += cost
        return True

    def add(self, inputs: Sequence[HostArray], changes: Transaction) -> None:
        given = [host_memory.packed(x) if at in self._read else None for at, x in enumerate(inputs)]
        with np.errstate(all="ignore"):
            found = programs.summarize(self._readers, [r.batch(given) for r in self._readers])
        for store, summary in zip(self._stores, found, strict=True):
            store.add_summary(summary, changes)


def _cost_of_row(reader: Reader, example: Sequence[HostArray]) -> float:
    """The cost of one entry along the first axis of the predictions."""
    batch, row_filter = reader.batch(example), reader.row_filter
    # Dealing rows into folds takes several times as long as counting them.
    rows = math.prod(row_filter.layout(batch).rows) * (8 if row_filter.reads_clusters else 1)
    cost = rows * _COST_OF_ROW + math.prod(batch.preds.shape) * row_filter.inputs.cost_on_numpy
    return cost / math.prod(batch.preds.shape[:1])

"""Counts the rows on which two models' accuracies differ."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from metrix._core.base import EvalMetric
from metrix._engine import host_memory
from metrix._engine.convert import as_batches
from metrix._engine.state import MetricSpec
from metrix._metrics.classification.accuracy import Accuracy, BinaryAccuracy, TopKAccuracy
from metrix._metrics.mean_of import MeanOf
from metrix._scoring._batch import Batch, num_rows
from metrix._scoring._intervals import Flips
from metrix._scoring._scorer import fields
from metrix.inputs._filter import filter_rows
from metrix.inputs._layout import Arrays

_ACCURACIES = Accuracy, BinaryAccuracy, TopKAccuracy  # A subclass may count in its own way.


class FlipCounter:
    """The rows that one accuracy has `lost` and `won`.

    McNemar's test needs rows that are independent and count alike, which tokens of one sentence
    and weighted rows are not; `flips` is then None.
    """

    def __init__(self, accuracy: MeanOf) -> None:
        self.lost = self.won = self._rows = 0
        self._accuracy = accuracy
        self._is_simple = True

    @classmethod
    def for_each(cls, members: Sequence[EvalMetric]) -> dict[str, "FlipCounter"]:
        exact: list[Any] = [each for each in members if type(each) in _ACCURACIES]
        return {each.name: cls(each) for each in exact}

    def update(self, batch: Batch, baseline: Any, candidate: Any) -> None:
        (kept, before), (also_kept, after) = (self._hits(batch, x) for x in (baseline, candidate))
        self.lost += int(np.count_nonzero(before & ~after))
        self.won += int(np.count_nonzero(after & ~before))
        self._rows += int(np.count_nonzero(kept))
        weights = np.asarray(1 if batch.weight is None else batch.weight)
        is_unweighted = bool(((weights == 0) | (weights == 1)).all())
        is_paired = len(kept) == num_rows(batch) and np.array_equal(kept, also_kept)
        self._is_simple &= is_unweighted and is_paired

    @property
    def flips(self) -> Flips | None:
        return Flips(self.lost, self.won, self._rows) if self._is_simple and self._rows else None

    def _hits(self, batch: Batch, outputs: Any) -> Any:
        spec, found = self._accuracy._store.spec, [np.zeros((2, 0), bool)]
        for arrays in as_batches(fields(self._accuracy, batch, outputs)[:4])[0]:
            owned = Arrays(*map(host_memory.owned, arrays))
            found.append(np.array(_kept_and_right(spec, owned)))
        return np.concatenate(found, axis=1)


@functools.partial(jax.jit, static_argnums=0)
def _kept_and_right(spec: MetricSpec, arrays: Arrays) -> tuple[Array, Array]:
    ((rows, _),) = filter_rows([spec.row_filter], [arrays])
    return rows.weights.keep, rows.weights.keep & cast(Accuracy, spec.metric)._per_row(rows)

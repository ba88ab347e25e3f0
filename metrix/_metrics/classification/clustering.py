"""How well clusters match classes, whichever ids they have."""

import numpy as np

from metrix._core.registry import built_in
from metrix._core.settings import declared
from metrix._metrics.classification.outcomes import FromOutcomes
from metrix._util.arrays import xp
from metrix._util.typing import Floats, Totals, Value
from metrix.accumulators import Histogram, Sum
from metrix.inputs._classes import ClassRows


@declared(without=["threshold"])
class FromContingency(FromOutcomes):
    """The base of metrics that read the weight of the rows in each class and cluster."""

    _broken_value = 0
    _ways_to_shrink = "number the classes and the clusters from 0, without gaps"

    def empty(self) -> Totals:
        return {"table": Histogram.empty(self.inputs.class_limit**2)}

    def summarize(self, rows: ClassRows) -> Totals:
        size = self.inputs.class_limit
        return {"table": Histogram.of(rows.labels * size + rows.predicted, rows.weights, size**2)}

    def _table(self, state: Totals) -> Floats:
        return np.asarray(state["table"].value, np.float64).reshape(self.inputs.class_limit, -1)


@built_in("ari")
class AdjustedRand(FromContingency):
    """The share of pairs of rows on which clusters and classes agree, rescaled so that chance is 0.

    A weight counts as that many rows, and a row is never paired with itself.

    >>> metric = AdjustedRand(num_classes=3)
    >>> metric.update([0, 0, 1, 1], [2, 2, 0, 1])
    >>> round(metric.get()[1], 4)
    0.5714

    Args:
        num_classes: what the ids of both the classes and the clusters lie below.
    """

    default_name = "adjusted_rand"
    value_range = (-1, 1)

    def empty(self) -> Totals:
        return super().empty() | {"own_pairs": Sum.empty()}

    def summarize(self, rows: ClassRows) -> Totals:
        weight = rows.weights.weight
        own = xp.ones_like(rows.labels, np.float32) if weight is None else xp.minimum(weight, 1)
        return super().summarize(rows) | {"own_pairs": Sum.of(own, rows.weights)}

    def finalize(self, state: Totals) -> Value:
        table = self._table(state)
        in_class, in_cluster = (table.sum(axis, keepdims=True) - table for axis in (1, 0))
        together = max(np.sum(table**2) - state["own_pairs"].value, 0)
        split, joined = np.sum(table * in_class), np.sum(table * in_cluster)
        apart = np.sum(table * (table.sum() - table - in_class - in_cluster))
        if not (split or joined):
            return 1.0
        scale = (together + split) * (split + apart) + (together + joined) * (joined + apart)
        return float(2 * (together * apart - split * joined) / scale)


@built_in("nmi")
class NormalizedMutualInfo(FromContingency):
    """The mutual information of clusters and classes, over the mean of their two entropies.

    As in scikit-learn, one class that is one cluster reads 1.

    >>> metric = NormalizedMutualInfo(num_classes=3)
    >>> metric.update([0, 0, 1, 1], [2, 2, 0, 1])
    >>> round(metric.get()[1], 4)
    0.8

    Args:
        num_classes: what the ids of both the classes and the clusters lie below.
    """

    default_name = "normalized_mutual_info"

    def finalize(self, state: Totals) -> Value:
        table = self._table(state)
        apart = _entropy(table.sum(axis=0)) + _entropy(table.sum(axis=1))
        return float(np.clip(2 - 2 * _entropy(table) / apart, 0, 1)) if apart else 1.0


def _entropy(weights: Floats) -> float:
    used = weights[weights > 0]
    return float(-(used / used.sum()) @ np.log(used / used.sum()))

"""The base of metrics that need only each class's hits, misses and false alarms."""

import dataclasses
from typing import NamedTuple

import numpy as np

from metrix._core.metric import Metric
from metrix._core.settings import declared, setting
from metrix._metrics.classification.scores import ScoreSettings
from metrix._util.arrays import xp
from metrix._util.typing import Floats, HostArray, PyTree, Value
from metrix.accumulators import Histogram, merge
from metrix.inputs import Classes
from metrix.inputs._classes import ClassRows

_MANY_ROWS = 2**15


class Outcomes(NamedTuple):
    """Weights by class: true positives, false negatives, false positives and true negatives."""

    hits: Floats
    misses: Floats
    false_alarms: Floats
    rejections: Floats

    @property
    def labelled(self) -> Floats:
        return self.hits + self.misses

    @property
    def predicted(self) -> Floats:
        return self.hits + self.false_alarms

    @classmethod
    def read(cls, state: Histogram) -> "Outcomes":
        """The true negatives hold only if each row has one label."""
        hits, misses, false_alarms = state.value.reshape(3, -1).astype(np.float64)
        rest = (hits + misses).sum() - (hits + misses + false_alarms)
        return cls(hits, misses, false_alarms, np.maximum(rest, 0))


@declared()
class FromOutcomes(Metric, ScoreSettings):
    """The base of those metrics. Its state grows with the class count, and not with its square."""

    inputs = Classes(uses=("predicted",))
    higher_is_better: bool | None = True
    value_range = (0.0, 1.0)
    num_classes: int | None = setting(default=None)
    threshold: float | None = setting(default=None)

    def _configure(self) -> None:
        self.inputs = dataclasses.replace(self.inputs, num_classes=self.inputs.num_classes or 2)

    def _seen(self, outcomes: Outcomes) -> HostArray:
        """The classes that an average covers: those labelled or predicted, less the ignored one."""
        seen = outcomes.labelled + outcomes.false_alarms > 0
        if not self.inputs.multilabel:
            labels = self.inputs.class_names if self.inputs.has_own_ids else range(len(seen))
            seen &= np.array(labels) != self.ignore_label
        return seen

    def empty(self) -> PyTree:
        return Histogram.empty(3 * self.inputs.class_limit)

    def summarize(self, rows: ClassRows) -> PyTree:
        size, labels, predicted = self.inputs.class_limit, rows.labels, rows.predicted
        if self.inputs.multilabel:
            outcome = xp.where(labels == 1, 1 - predicted, 2)
            index = xp.where(labels + predicted == 0, -1, outcome * size + rows.column)
        else:
            is_hit = predicted == labels
            of_label = xp.where(is_hit, labels, size + labels)
            of_predicted = xp.where(is_hit, -1, 2 * size + predicted)
            if len(labels) >= max(size, _MANY_ROWS):  # Interleaving so many takes longer on a CPU.
                counts = (Histogram.of(x, rows.weights, 3 * size) for x in (of_label, of_predicted))
                return merge(*counts)
            index = xp.stack([of_label, of_predicted], axis=1)
        return Histogram.of(index, rows.weights, 3 * size)


def ratio_or_zero(numerator: Value, denominator: Value) -> Floats:
    return np.where(denominator == 0, 0.0, numerator / np.where(denominator == 0, 1, denominator))

"""Which classes are taken for which."""

import math
from typing import Literal

import numpy as np

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._metrics.classification.outcomes import FromOutcomes, ratio_or_zero
from metrix._util.typing import HostArray, Value
from metrix.accumulators import Histogram
from metrix.inputs._classes import ClassRows

_SUMMED_AXES = {"true": (-1,), "pred": (-2,), "all": (-2, -1)}


@built_in()
@declared()
class ConfusionMatrix(FromOutcomes):
    """The weight of rows with each label (down) and predicted class (across).

    >>> metric = ConfusionMatrix()
    >>> metric.update([0, 1, 1, 1], [0, 0, 1, 1])
    >>> metric.get()[1].tolist()
    [[1, 0], [1, 2]]

    Args:
        normalize: divide by the total of each label ("true"), of each prediction, or of all.
        multilabel: give a 2 x 2 matrix for each of `num_classes` yes-or-no entries.
    """

    default_name = "confusion_matrix"
    higher_is_better = None
    _variant_options = ("normalize",)
    _ways_to_shrink = "F1, Precision, Recall, MCC and CohenKappa need no matrix"
    normalize: Literal["true", "pred", "all"] | None = setting(default=None)
    multilabel: bool = setting(default=False)

    def _configure(self) -> None:
        self.default_name += f"_{self.normalize}" if self.normalize else ""
        self.is_total = self.normalize is None
        self.value_range = (0, 1 if self.normalize else math.inf)
        super()._configure()

    @property
    def _cells(self) -> int:
        count = self.inputs.class_limit
        return 4 * count if self.inputs.multilabel else count**2

    def empty(self) -> Histogram:
        return Histogram.empty(self._cells)

    def summarize(self, rows: ClassRows) -> Histogram:
        if self.inputs.multilabel:
            cell = (rows.column * 2 + rows.labels) * 2 + rows.predicted
        else:
            cell = rows.labels * self.inputs.class_limit + rows.predicted
        return Histogram.of(cell, rows.weights, self._cells)

    def finalize(self, state: Histogram) -> Value:
        matrix = self._matrix(state)
        return matrix if self.normalize is None else ratio_or_zero(matrix, self.support(state))

    def support(self, state: Histogram) -> Value:
        axes = _SUMMED_AXES[self.normalize or "all"]
        return np.asarray(self._matrix(state).sum(axes, keepdims=True))

    def _matrix(self, state: Histogram) -> HostArray:
        count = self.inputs.class_limit
        return state.value.reshape((count, 2, 2) if self.inputs.multilabel else (count, count))

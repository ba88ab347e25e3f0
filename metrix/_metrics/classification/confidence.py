"""Whether a classifier's probabilities can be taken at their word."""

from typing import NamedTuple

import numpy as np
from jax import Array

from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._metrics.classification.scores import ScoreSettings
from metrix._metrics.mean_of import MeanOf
from metrix._util.arrays import indices_along, searchsorted, xp
from metrix._util.typing import HostArray, Value
from metrix.accumulators import Histogram
from metrix.inputs import Classes
from metrix.inputs._classes import ClassRows


class ReliabilityCurve(NamedTuple):
    """For each bin that has rows: their mean probability, the share that came true, and their
    weight.
    """

    predicted: HostArray
    observed: HostArray
    weight: HostArray


@built_in("ece")
@declared()
class CalibrationError(Metric, ScoreSettings):
    """The expected calibration error: the mean gap between a probability and how often it comes
    true, over even bins that each include their upper edge.

    With a class axis, the probability is the predicted class's. With one score for each row, it is
    that of class 1.

    >>> metric = CalibrationError()
    >>> metric.update([1, 0], [[0.25, 0.75], [0.25, 0.75]])
    >>> metric.get()
    ('calibration_error', 0.25)

    Args:
        num_bins: how many bins lie between 0 and 1.
    """

    default_name = "calibration_error"
    value_range = (0, 1)
    higher_is_better = False
    _ways_to_shrink = "pass a lower num_bins="
    inputs = Classes(uses=("confidence", "hit"))
    num_bins: int = setting(default=15, least=1)

    def empty(self) -> dict[str, Histogram]:
        return dict.fromkeys(("rows", "claimed", "true"), Histogram.empty(self.num_bins))

    def summarize(self, rows: ClassRows) -> dict[str, Histogram]:
        claim, is_true = (
            (rows.confidence, rows.hit)
            if rows.has_class_axis
            else (rows._probabilities, rows.labels == 1)
        )
        claim = claim.astype(np.float32)
        edges = (np.arange(1, self.num_bins) / self.num_bins).astype(np.float32)
        index = searchsorted(edges, claim)
        weights = rows.weights
        each = {"rows": weights, "claimed": weights.times(claim), "true": weights.where(is_true)}
        return {name: Histogram.of(index, w, self.num_bins) for name, w in each.items()}

    def finalize(self, state: dict[str, Histogram]) -> Value:
        return float(
            abs(state["claimed"].value - state["true"].value).sum() / state["rows"].value.sum()
        )

    def curve(self, *, local: bool = False) -> ReliabilityCurve:
        """`(predicted, observed, weight)` since `reset()`, or over the window."""
        state = self._read(local=local)
        scale = 1 if self._is_readable(state) else np.nan
        rows, claimed, true = (state.totals[name].value for name in ("rows", "claimed", "true"))
        used = rows > 0
        predicted, observed = (scale * each[used] / rows[used] for each in (claimed, true))
        return ReliabilityCurve(predicted, observed, rows[used])


@built_in("brier")
@declared()
class BrierScore(MeanOf, ScoreSettings):
    """The mean of `sum((p - y)²)` over the classes, where `y` is the one-hot label.

    As in scikit-learn, it is halved for two classes, which makes it `(p - y)²` for class 1 alone.

    >>> metric = BrierScore()
    >>> metric.update([1, 0], [0.75, 0.25])
    >>> metric.get()
    ('brier_score', 0.0625)
    """

    default_name = "brier_score"
    value_range = (0, 2)
    _is_continuous = True
    higher_is_better = False
    inputs = Classes(uses=("probabilities",))

    def _per_row(self, rows: ClassRows) -> Array:
        probabilities = rows.probabilities
        if probabilities.ndim == 1:
            return (probabilities - rows.labels.astype(probabilities.dtype)) ** 2
        classes = indices_along(probabilities, 1)
        gaps = xp.where(classes == rows.labels[:, None], 1 - probabilities, probabilities)
        return xp.sum(gaps**2, axis=1) * (0.5 if classes.shape[1] == 2 else 1)

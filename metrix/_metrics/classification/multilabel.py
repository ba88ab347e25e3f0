"""Metrics of examples that have several yes-or-no labels."""

import math

import numpy as np
from jax import Array

from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import wide
from metrix._metrics.mean_of import MeanOf
from metrix._util.arrays import xp
from metrix._util.typing import Value
from metrix.accumulators import Average
from metrix.inputs import Classes, ClassRows, PairRows
from metrix.inputs._bounded import BoundedPairs
from metrix.inputs._causes import Cause


@built_in()
@declared()
class SubsetAccuracy(Metric):
    """The share of examples whose labels are all right. Labels that are masked don't count.

    >>> metric = SubsetAccuracy(num_classes=2, threshold=0.5)
    >>> metric.update([[1, 0], [1, 1]], [[0.9, 0.2], [0.8, 0.4]])
    >>> metric.get()
    ('subset_accuracy', 0.5)

    Args:
        num_classes: how many labels an example has.
        threshold: the probability above which a score means yes. Without it, predictions are 0
            or 1.
    """

    inputs = Classes(num_classes=1, multilabel=True)
    default_name = "subset_accuracy"
    value_range = (0, 1)
    higher_is_better = True
    num_classes: int = setting()
    threshold: float | None = setting(default=None)
    from_logits: bool = setting(default=False)
    axis: int = setting(default=-1)

    def empty(self) -> Average:
        return Average.empty()

    def summarize(self, rows: ClassRows) -> Average:
        size = self.inputs.class_limit
        is_right = (rows.hit | ~rows.weights.keep).reshape(-1, size).all(axis=1)
        return Average.of(is_right, rows.weights.by_example(size))

    def finalize(self, state: Average) -> Value:
        return state.value


@built_in()
@declared()
class HammingLoss(MeanOf):
    """The share of labels that are predicted wrongly. Every element of the labels is one.

    >>> metric = HammingLoss(threshold=0.5)
    >>> metric.update([[1, 0], [1, 1]], [[0.9, 0.2], [0.8, 0.4]])
    >>> metric.get()
    ('hamming_loss', 0.25)
    """

    default_name = "hamming_loss"
    value_range = (0, 1)
    higher_is_better = False
    inputs = Classes()
    threshold: float | None = setting(default=None)
    from_logits: bool = setting(default=False)
    axis: int = setting(default=-1)

    def _per_row(self, rows: ClassRows) -> Array:
        return ~rows.hit


@built_in("bce")
@declared()
class BinaryCrossEntropy(MeanOf):
    """The mean of `-y log(p) - (1 - y) log(1 - p)` over all elements. Labels lie from 0 to 1.

    >>> metric = BinaryCrossEntropy(from_logits=True)
    >>> metric.update([1, 0], [0.0, -2.0])
    >>> round(metric.get()[1], 4)
    0.41

    Args:
        eps: the least that a label's probability is taken to be. Logits need no floor.
    """

    default_name = "binary_cross_entropy"
    value_range = (0, math.inf)
    _is_continuous = True
    higher_is_better = False
    from_logits: bool = setting(default=False)
    eps: float = setting(default=1e-12, least=0, most=0.5)

    def _configure(self) -> None:
        self.inputs = BoundedPairs(
            label_bounds=(0, 1),
            pred_bounds=(-np.inf, np.inf) if self.from_logits else (0, 1),
            bad_label="a label outside [0, 1]; leave padding out with a mask or ignore_label=",
            bad_prediction=Cause.BAD_PROBABILITY.explanation,
        )

    def _per_row(self, rows: PairRows) -> Array:
        labels, preds = rows.labels, rows.preds
        if self.from_logits:
            if_yes, if_no = xp.logaddexp(0, -preds), xp.logaddexp(0, preds)
        else:
            rest = wide.subtract(xp.ones_like(preds), rows.exact_preds)
            if_yes, if_no = self._loss(preds, rest), self._loss(rest, preds)
        return xp.where(labels > 0, labels * if_yes, 0) + xp.where(
            labels < 1, (1 - labels) * if_no, 0
        )

    def _loss(self, probability: Array, rest: Array) -> Array:
        """Near 1, a probability's logarithm is found from its distance to 1, which is finer."""
        return -xp.where(rest < 0.5, xp.log1p(-rest), xp.log(xp.maximum(probability, self.eps)))

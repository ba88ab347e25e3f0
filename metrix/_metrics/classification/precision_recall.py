"""Precision, recall and their blends."""

import abc
from typing import Unpack

import numpy as np

from metrix._core.base import Names
from metrix._core.registry import built_in
from metrix._metrics.classification import averaging
from metrix._metrics.classification.averaging import Averaging
from metrix._metrics.classification.outcomes import (
    ClassOptions,
    ClassRowOptions,
    FromOutcomes,
    Outcomes,
    ratio_or_zero,
)
from metrix._util import checks
from metrix._util.typing import Floats, Value
from metrix.accumulators import Histogram
from metrix.inputs._class_names import class_count


class ClassScore(FromOutcomes):
    """The base of metrics that are a ratio for each class, averaged as `average` says."""

    default_name: str
    _variant_options: tuple[str, ...] = ("average",)

    def __init__(
        self,
        *,
        num_classes: int | None = None,
        average: Averaging = "auto",
        multilabel: bool = False,
        **options: Unpack[ClassOptions],
    ) -> None:
        num_classes = class_count(num_classes, options.get("class_names"))
        self.average = averaging.resolve(average, num_classes, multilabel)
        self.default_name = averaging.variant_name(self.default_name, self.average)
        super().__init__(num_classes, multilabel, **options)

    def _state_arguments(self) -> dict[str, object]:
        return averaging.resolved_arguments(self, self.average)

    @abc.abstractmethod
    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        """The numerator and the denominator."""

    def finalize(self, state: Histogram) -> Value:
        outcomes = Outcomes.read(state)
        numerator, denominator = self._fraction(outcomes)
        if self.average == "micro":
            return ratio_or_zero(numerator.sum(), denominator.sum())
        scores = ratio_or_zero(numerator, denominator)
        if self.average == "binary":
            return float(scores[1])
        seen = outcomes.labelled + outcomes.false_alarms > 0
        if not self.inputs.multilabel:
            seen &= np.arange(len(seen)) != self.ignore_label
        return np.nan_to_num(averaging.over_classes(scores, self.average, outcomes.labelled, seen))


@built_in()
class Precision(ClassScore):
    """`TP / (TP + FP)`: how often a predicted class is right.

    >>> metric = Precision()
    >>> metric.update([1, 0, 0, 1], [1, 1, 0, 0])
    >>> metric.get()
    ('precision', 0.5)
    """

    default_name = "precision"

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        return outcomes.hits, outcomes.predicted


@built_in()
class Recall(ClassScore):
    """`TP / (TP + FN)`: how much of a class is found.

    >>> metric = Recall(num_classes=3, average=None)
    >>> metric.update([0, 1, 1, 2], [0, 1, 2, 2])
    >>> metric.get()
    ('recall_per_class', array([1. , 0.5, 1. ]))
    """

    default_name = "recall"

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        return outcomes.hits, outcomes.labelled


@built_in()
class F1(ClassScore):
    """`2 TP / (2 TP + FP + FN)`, the harmonic mean of precision and recall.

    Predictions are scores with a class axis, class ids shaped like the labels or, with a
    `threshold`, one score for class 1. A zero denominator gives 0.

    >>> metric = F1(threshold=0.5)
    >>> metric.update([1, 1, 0, 1], [0.9, 0.2, 0.7, 0.4])
    >>> metric.get()
    ('f1', 0.4)
    """

    default_name = "f1"

    def __init__(
        self,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
        average: Averaging = "auto",
        *,
        num_classes: int | None = None,
        multilabel: bool = False,
        **options: Unpack[ClassRowOptions],
    ) -> None:
        super().__init__(
            name=name,
            output_names=output_names,
            label_names=label_names,
            average=average,
            num_classes=num_classes,
            multilabel=multilabel,
            **options,
        )

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        return 2 * outcomes.hits, outcomes.labelled + outcomes.predicted


@built_in()
class FBeta(ClassScore):
    """The F-score in which recall counts `beta` times as much as precision:
    `(1 + beta²) TP / ((1 + beta²) TP + beta² FN + FP)`.

    >>> metric = FBeta(beta=2)
    >>> metric.update([1, 0, 0], [1, 1, 1])
    >>> metric.get()
    ('fbeta_2', 0.7142857142857143)

    Args:
        beta: how many times as much recall counts. At 1 this is `F1`, and at 0 `Precision`.
    """

    _variant_options = ("beta", "average")

    def __init__(
        self,
        *,
        beta: float = 1.0,
        num_classes: int | None = None,
        average: Averaging = "auto",
        multilabel: bool = False,
        **options: Unpack[ClassOptions],
    ) -> None:
        self.beta = checks.number("beta", beta, least=0, most=1e100)
        self.default_name = f"fbeta_{self.beta:g}"
        super().__init__(num_classes=num_classes, average=average, multilabel=multilabel, **options)

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        square = self.beta**2
        return (1 + square) * outcomes.hits, square * outcomes.labelled + outcomes.predicted


@built_in()
class Jaccard(ClassScore):
    """`TP / (TP + FP + FN)`, the intersection over the union.

    >>> metric = Jaccard(num_classes=2)
    >>> metric.update([[0, 0], [1, 1]], [[0, 1], [1, 1]])
    >>> round(metric.get()[1], 4)
    0.5833
    """

    default_name = "jaccard"

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        return outcomes.hits, outcomes.labelled + outcomes.false_alarms

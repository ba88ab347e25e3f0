"""Precision, recall and their blends."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import NAMES, declared, setting
from metrix._metrics.classification import averaging
from metrix._metrics.classification.averaging import Averaging
from metrix._metrics.classification.outcomes import (
    FromOutcomes,
    Outcomes,
    ratio_or_zero,
)
from metrix._statistics.support import Support
from metrix._util.arrays import xp
from metrix._util.typing import AnyArray, Floats, HostArray, PyTree, Value
from metrix.accumulators import Average, Histogram
from metrix.accumulators._weights import safe_divide
from metrix.inputs._class_names import are_numbers
from metrix.inputs._classes import ClassRows
from metrix.inputs._maps import MapRows, Maps


@declared()
class ClassScore(FromOutcomes):
    """The base of metrics that are a ratio for each class, averaged as `average` says."""

    default_name = ""
    _variant_options: tuple[str, ...] = ("average",)
    average: Averaging = setting(default="auto", kw_only=False)
    multilabel: bool = setting(default=False)
    _classes: Any = setting(default=None, alias="classes")

    def _configure(self) -> None:
        count, names = self.inputs.num_classes, self.inputs.class_names
        # Unlike `num_classes`, names for the two sides of a threshold don't ask to score both.
        is_named_cut = self.inputs.threshold is not None and not (self.num_classes or self._classes)
        self.average = averaging.resolve(self.average, self.inputs, has_one_score=is_named_cut)
        self.default_name = averaging.variant_name(self.default_name, self.average)
        if self._classes is not None:
            if count is None or self.average == "binary":
                raise ValueError('classes= needs num_classes, and an average other than "binary"')
            self._classes = averaging.chosen_classes(self._classes, count, names)
            self._arguments["classes"] = [
                names[x] if names and are_numbers(names) else x for x in self._classes
            ]
        super()._configure()

    def _state_arguments(self) -> dict[str, object]:
        return averaging.resolved_arguments(self, self.average)

    def _entry_names(self, name: str) -> Sequence[str] | None:
        names = super()._entry_names(name)
        if self._classes is None:
            return names
        return [names[each] if names else str(each) for each in self._classes]

    @property
    def _chosen(self) -> slice | HostArray:
        return slice(None) if self._classes is None else np.array(self._classes)

    @abc.abstractmethod
    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        """The numerator and the denominator."""

    def empty(self) -> PyTree:
        return Average.empty() if self.average == "samples" else super().empty()

    def summarize(self, rows: ClassRows) -> PyTree:
        if self.average != "samples":
            return super().summarize(rows)
        size, is_label, is_predicted = (
            self.inputs.class_limit,
            rows.labels == 1,
            rows.predicted == 1,
        )

        def count(flags: Array) -> AnyArray:
            by_example = (flags & rows.weights.keep).reshape(-1, size)
            return by_example[:, self._chosen].sum(axis=1, dtype=np.float32)

        cases = [(is_label, is_predicted), (is_label, ~is_predicted)]
        cases += [(~is_label, is_predicted), (~is_label, ~is_predicted)]
        fraction: AnyArray = self._fraction(Outcomes(*(count(a & b) for a, b in cases)))
        return Average.of(safe_divide(*fraction), rows.weights.by_example(size).inexact())

    def finalize(self, state: PyTree) -> Value:
        if self.average == "samples":
            return float(state.value)
        outcomes = self._outcomes(state)
        seen = self._seen(outcomes)[self._chosen]
        outcomes = Outcomes(*(x[self._chosen] for x in outcomes))
        numerator, denominator = self._fraction(outcomes)
        if self.average == "micro":
            return ratio_or_zero(numerator.sum(), denominator.sum())
        scores = ratio_or_zero(numerator, denominator)
        if self.average == "binary":
            return float(scores[1])
        return np.nan_to_num(averaging.over_classes(scores, self.average, outcomes.labelled, seen))

    def _supports(self, state: PyTree) -> dict[str, Support]:
        if self.average == "samples":
            return super()._supports(state)
        rows = self._rows_behind(Outcomes(*(x[self._chosen] for x in self._outcomes(state))))
        return {"": averaging.support(rows, self.average)}

    def _rows_behind(self, outcomes: Outcomes) -> Floats:
        return outcomes.labelled

    def _outcomes(self, state: PyTree) -> Outcomes:
        return Outcomes.read(state)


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

    def _rows_behind(self, outcomes: Outcomes) -> Floats:
        return outcomes.predicted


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
@declared(*NAMES, "average")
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

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        return 2 * outcomes.hits, outcomes.labelled + outcomes.predicted


@built_in()
@declared()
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
    beta: float = setting(default=1.0, least=0, most=1e100)

    def _configure(self) -> None:
        self.default_name = f"fbeta_{self.beta:g}"
        super()._configure()

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        square = self.beta**2
        return (1 + square) * outcomes.hits, square * outcomes.labelled + outcomes.predicted


@declared()
class Overlap(ClassScore):
    """The base of the scores of segmentation, which may be taken for each picture."""

    __per_picture: bool = setting(default=False, alias="per_picture")

    def _configure(self) -> None:
        super()._configure()
        if not self.__per_picture:
            return
        if self.inputs.multilabel or self.average not in ("binary", "macro", "micro"):
            raise ValueError(
                'per_picture=True takes one class for each pixel, and the average "binary", '
                '"macro" or "micro"; for the score of one class, pass classes=[that class]'
            )
        self.inputs = Maps(**vars(self.inputs))
        self.default_name += "_per_picture"

    def empty(self) -> PyTree:
        return Average.empty() if isinstance(self.inputs, Maps) else super().empty()

    def summarize(self, rows: ClassRows) -> PyTree:
        if not isinstance(rows, MapRows):
            return super().summarize(rows)
        counts: AnyArray
        (counts, weights), ids = rows.by_picture(), np.arange(self.inputs.class_limit)
        scored = ids[1:] if self.average == "binary" else ids[self._chosen]
        names = np.array(self.inputs.class_names) if self.inputs.has_own_ids else ids
        counts = counts[..., scored[names[scored] != self.ignore_label]]
        counts = counts.sum(axis=2, keepdims=True) if self.average == "micro" else counts
        fraction: AnyArray = self._fraction(
            Outcomes(counts[0], counts[1], counts[2], 0 * counts[0])
        )
        seen = (fraction[1] > 0).sum(axis=1, dtype=np.float32)
        scores = xp.where(seen > 0, safe_divide(*fraction).sum(axis=1) / seen, 1)
        return Average.of(scores, weights.inexact())

    def finalize(self, state: PyTree) -> Value:
        return float(state.value) if isinstance(state, Average) else super().finalize(state)

    def _supports(self, state: PyTree) -> dict[str, Support]:
        if isinstance(state, Average):
            return {"": Support.of_each(state.weight.value)}
        return super()._supports(state)


@built_in("iou")
class Jaccard(Overlap):
    """`TP / (TP + FP + FN)`, the intersection over the union.

    >>> metric = Jaccard(num_classes=2)
    >>> metric.update([[0, 0], [1, 1]], [[0, 1], [1, 1]])
    >>> round(metric.get()[1], 4)
    0.5833
    """

    default_name = "jaccard"

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        return outcomes.hits, outcomes.labelled + outcomes.false_alarms


@built_in()
class Dice(Overlap):
    """`2 TP / (2 TP + FP + FN)` over the pixels of all pictures: segmentation's name for `F1`.

    >>> metric = Dice(num_classes=3, classes=[1, 2])  # Class 0 is the background.
    >>> metric.update([[0, 1], [2, 2]], [[0, 1], [2, 0]])
    >>> round(metric.get()[1], 4)
    0.8333
    """

    default_name = "dice"

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        return 2 * outcomes.hits, outcomes.labelled + outcomes.predicted


@built_in()
class Specificity(ClassScore):
    """`TN / (TN + FP)`: how often a row that is not of a class is not taken for it.

    >>> metric = Specificity()
    >>> metric.update([0, 0, 0, 0, 1], [0, 0, 0, 1, 1])
    >>> metric.get()
    ('specificity', 0.75)
    """

    default_name = "specificity"

    @property
    def _counts_rejections(self) -> bool:
        """A mask may cover single labels, so their true negatives don't follow from the rest."""
        return self.inputs.multilabel and self.average != "samples"

    def empty(self) -> PyTree:
        if not self._counts_rejections:
            return super().empty()
        return {
            "outcomes": super().empty(),
            "rejections": Histogram.empty(self.inputs.class_limit),
        }

    def summarize(self, rows: ClassRows) -> PyTree:
        if not self._counts_rejections:
            return super().summarize(rows)
        index = xp.where(rows.labels + rows.predicted == 0, rows.column, -1)
        rejections = Histogram.of(index, rows.weights, self.inputs.class_limit)
        return {"outcomes": super().summarize(rows), "rejections": rejections}

    def _outcomes(self, state: PyTree) -> Outcomes:
        if not self._counts_rejections:
            return Outcomes.read(state)
        return Outcomes.read(state["outcomes"])._replace(rejections=state["rejections"].value)

    def _fraction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        return outcomes.rejections, self._rows_behind(outcomes)

    def _rows_behind(self, outcomes: Outcomes) -> Floats:
        return outcomes.rejections + outcomes.false_alarms

"""How far predictions agree with labels beyond chance, whatever the classes' sizes."""

import dataclasses
from typing import Literal

import numpy as np

from metrix._core.registry import built_in
from metrix._core.settings import NAMES, declared, setting
from metrix._metrics.classification import averaging
from metrix._metrics.classification.outcomes import (
    FromOutcomes,
    Outcomes,
    ratio_or_zero,
)
from metrix._statistics.support import Support
from metrix._util.arrays import xp
from metrix._util.typing import Floats, PyTree, Shape, Totals, Value
from metrix.accumulators import Histogram, Sum
from metrix.inputs import Classes
from metrix.inputs._classes import ClassRows


@built_in()
class BalancedAccuracy(FromOutcomes):
    """The mean recall of the classes that occur in the labels.

    >>> metric = BalancedAccuracy()
    >>> metric.update([0, 0, 0, 1], [0, 0, 0, 0])
    >>> metric.get()
    ('balanced_accuracy', 0.5)
    """

    default_name = "balanced_accuracy"

    def finalize(self, state: Histogram) -> Value:
        outcomes = Outcomes.read(state)
        recalls = ratio_or_zero(outcomes.hits, outcomes.labelled)
        return float(recalls.sum() / np.count_nonzero(outcomes.labelled))

    def _supports(self, state: Histogram) -> dict[str, Support]:
        return {"": Support.of_mean(Outcomes.read(state).labelled)}


class BeyondChance(FromOutcomes):
    """The base of metrics that read 0 for a model that guesses."""

    value_range = (-1, 1)
    _broken_value = 0

    def _supports(self, state: PyTree) -> dict[str, Support]:
        # Getting the largest class right is no better than chance, so they rest on all the others.
        labelled = Outcomes.read(state["outcomes"] if isinstance(state, dict) else state).labelled
        return {"": Support.of_any(_others(labelled))}


@built_in()
@declared(*NAMES, "average")
class MCC(BeyondChance):
    """Matthews' correlation of predictions with labels, from -1 to 1; 0 if either is constant.

    For two classes it is `(TP TN - FP FN) / sqrt((TP + FP) (TP + FN) (TN + FP) (TN + FN))`.

    >>> metric = MCC()
    >>> metric.update([1, 1, 0, 0], [0, 0, 1, 1])
    >>> metric.get()
    ('mcc', -1.0)

    Args:
        average: it can only be "micro", which is MXNet's word for the value over all rows.
    """

    __average: str = setting(default="micro", alias="average", kw_only=False)

    def _configure(self) -> None:
        averaging.check_pooled(self.__average)
        super()._configure()

    def finalize(self, state: Histogram) -> Value:
        return _correlation(Outcomes.read(state))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _UncountedClasses(Classes):
    """Any number of classes, up to a limit."""

    @property
    def class_limit(self) -> int:
        return 2**16

    def _check_count(self, name: str, shape: Shape, count: int, *, binary: bool) -> None:
        super()._check_count(name, shape, count, binary=binary)
        if count > (limit := self.class_limit):
            raise ValueError(f"for more than {limit:,} classes, pass num_classes={count}")


@built_in()
@declared(*NAMES, "has_global_stats")
class PCC(BeyondChance):
    """Matthews' correlation for any number of classes.

    >>> metric = PCC()
    >>> metric.update([0, 2], [[0.8, 0.1, 0.1], [0.2, 0.3, 0.5]])
    >>> metric.get()
    ('pcc', 1.0)

    Args:
        num_classes: how many classes there are. None takes whatever count the scores have, up to
            65,536, and then the metric works only through `update`.
        has_global_stats: MXNet's argument, which changes nothing.
    """

    __has_global_stats: object = setting(default=True, alias="has_global_stats", kw_only=False)

    def _configure(self) -> None:
        if self.inputs.num_classes is None:
            self.inputs = _UncountedClasses(**vars(self.inputs))

    def _why_impure(self) -> str | None:
        reason = "a state's shape follows the class count, so pass num_classes="
        return reason if self.inputs.num_classes is None else None

    def finalize(self, state: Histogram) -> Value:
        return _correlation(Outcomes.read(state))


@built_in()
@declared()
class CohenKappa(BeyondChance):
    """One less the ratio of the disagreement seen to that expected by chance; NaN if none is.

    >>> metric = CohenKappa(num_classes=3, weights="quadratic")
    >>> metric.update([0, 1, 2, 2], [0, 2, 2, 2])
    >>> round(metric.get()[1], 4)
    0.8333

    Args:
        weights: how the cost of a wrong answer grows with the distance between the class ids:
            "linear", "quadratic", or None for not at all.
    """

    default_name = "cohen_kappa"
    _variant_options = ("weights",)
    weights: Literal["linear", "quadratic"] | None = setting(default=None)

    def _configure(self) -> None:
        self.default_name += f"_{self.weights}" if self.weights else ""
        super()._configure()

    def empty(self) -> Totals:
        return {"outcomes": super().empty(), "disagreement": Sum.empty()}

    def summarize(self, rows: ClassRows) -> Totals:
        gap = xp.abs(rows.predicted - rows.labels).astype(np.float32)
        cost = {None: xp.sign(gap), "linear": gap, "quadratic": gap**2}[self.weights]
        return {"outcomes": super().summarize(rows), "disagreement": Sum.of(cost, rows.weights)}

    def finalize(self, state: Totals) -> Value:
        outcomes = Outcomes.read(state["outcomes"])
        total = outcomes.labelled.sum()
        expected = self._chance_cost(outcomes.labelled / total, outcomes.predicted / total)
        return float(1 - state["disagreement"].value / total / expected)

    def _chance_cost(self, a: Floats, b: Floats) -> Value:
        """The mean cost between independent classes with these shares, without their matrix."""
        if self.weights is None:
            return a @ _others(b)
        if self.weights == "linear":
            return np.cumsum(a) @ _above(b) + np.cumsum(b) @ _above(a)
        ids = np.arange(len(a))
        return a @ (ids - a @ ids) ** 2 + b @ (ids - b @ ids) ** 2 + (a @ ids - b @ ids) ** 2


def _correlation(outcomes: Outcomes) -> Value:
    hits, misses, false_alarms, _ = outcomes
    true_negatives = _others(outcomes.labelled) - false_alarms
    covariance = hits @ true_negatives - misses @ false_alarms
    spreads = [each @ _others(each) for each in (outcomes.labelled, outcomes.predicted)]
    return np.clip(ratio_or_zero(covariance, np.sqrt(spreads[0] * spreads[1])), -1, 1)


def _above(weights: Floats) -> Floats:
    return np.append(np.cumsum(weights[:0:-1])[::-1], 0)


def _others(weights: Floats) -> Floats:
    """For each class, the weight of all others. Subtracting from the total would cancel."""
    return _above(weights) + _above(weights[::-1])[::-1]

"""Makes the metrics for a table of predictions, whose classes are known from the data."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from metrix._core.base import EvalMetric
from metrix._core.registry import create, find
from metrix._metrics.classification.clustering import FromContingency
from metrix._metrics.classification.likelihood import CrossEntropy
from metrix._metrics.classification.ranking import Ranking
from metrix._metrics.values import Mean
from metrix._metrics.wrappers.groups import PerGroup
from metrix._util.text import listing
from metrix.inputs._class_names import ClassNames, are_numbers

T = TypeVar("T")

_NO_AND_YES = {("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y")}
_NO_AND_YES |= {("neg", "pos"), ("negative", "positive")}


class KnownClasses(NamedTuple):
    """The classes that labels and predictions have.

    Attributes:
        names: in order, or None if the predictions' axis of scores numbers them.
        number: how many there are.
        has_positive: whether there are two, of which the second is the positive one.
        has_one_score: whether each prediction is a score for that one.
        columns: those that the labels have, and then those of each column of predicted classes.
    """

    names: ClassNames | None
    number: int
    has_positive: bool = False
    has_one_score: bool = False
    columns: Sequence[ClassNames] = ()

    @classmethod
    def named(
        cls, columns: Sequence[ClassNames], *, has_one_score: bool, positive: str | None = None
    ) -> Self:
        names: list[Any] = sorted(set[Any]().union(*columns))
        order: list[Any] = sorted(names, key=lambda x: x.casefold() if isinstance(x, str) else x)
        order = [0, 1] if set(order) <= {0, 1} else order
        if positive is not None:
            if order == [0, 1]:  # Truth values are read as these numbers.
                positive = {"false": "0", "true": "1"}.get(positive.lower(), positive)
            if len(order) != 2 or positive not in map(str, order):
                raise ValueError(
                    f"positive={positive!r} must be one of two classes; got {listing(order)}"
                )
            order.sort(key=lambda name: str(name) == positive)
        is_known = positive is not None or tuple(str(x).lower() for x in order) in _NO_AND_YES
        return cls(order, len(order), is_known, has_one_score, columns)


def metric_for(name: str, options: dict[str, Any], classes: KnownClasses | None) -> EvalMetric:
    """The metric of this name, with what the data tell of the classes unless `options` do."""
    kind, implied = find(name)
    accepted, given = inspect.signature(kind).parameters, implied | options
    if classes is None or "class_names" not in accepted:
        return create(name, **options)
    if "class_names" in given and classes.names:
        raise ValueError("the classes are those of the data, so leave class_names out")
    if not issubclass(kind, FromContingency):
        _check_meaning(classes, is_ranking=issubclass(kind, Ranking))
    if classes.has_one_score and classes.number == 2:
        if "threshold" in accepted and "threshold" not in given:
            raise ValueError(
                "the predictions are scores; to make classes of them, pass threshold=0.5"
            )
        if issubclass(kind, CrossEntropy):
            raise ValueError('it needs a score for each class; for one score, ask for "bce"')
    if "class_names" in given or given.get("num_classes", classes.number) != classes.number:
        return create(name, **options)
    own: dict[str, Any] = {"class_names": classes.names} if classes.names else {}
    if not classes.names and "num_classes" in accepted:
        own["num_classes"] = classes.number
    chooses_average = "average" in accepted and accepted["average"].default == "auto"
    if classes.has_positive and chooses_average and "average" not in given:
        own["average"] = "binary"
    return create(name, **own | options)


def _check_meaning(classes: KnownClasses, *, is_ranking: bool) -> None:
    """Raise if it would be a guess which class a predicted number stands for."""
    names: list[Any] = list(classes.names or ())
    for own in classes.columns[1:]:
        # On examples of one class, a model may well give one other class throughout.
        if set(own).isdisjoint(classes.columns[0]) and len(own) + len(classes.columns[0]) > 2:
            are_lists = str(own[0]).startswith("[")
            raise ValueError(
                f"the labels ({listing(classes.columns[0], 3)}) and the predictions "
                f"({listing(own, 3):.80}) have no class in common; "
                + ("save lists as Parquet or JSON Lines" if are_lists else "spell them alike")
            )
    if classes.has_one_score and classes.number == 2 and not classes.has_positive:
        raise ValueError(
            f"each score may be for either of {listing(names)}; say which, with the "
            "metric's class_names=[negative, positive]"
        )
    if classes.has_one_score and classes.number > 2 and not are_numbers(classes.names):
        raise ValueError(
            f"the labels are the names {listing(names)}, and the predictions are numbers; give "
            "both as names, or both as ids"
        )
    is_reversed = are_numbers(classes.names) and names != sorted(names)
    if is_ranking and is_reversed and not classes.has_one_score:
        raise ValueError(
            f"a prediction may be a class, or a score for the class {names[1]}; give probabilities"
        )


def mean_score(least: float, greatest: float) -> EvalMetric:
    """The mean of scores, of which higher is better.

    Scores from 0 to 1 are taken for shares, such as right and wrong. That widens the interval,
    since an example that wasn't drawn could then be wholly wrong.
    """
    metric = Mean("score")
    metric.higher_is_better = True
    if least >= 0 and greatest <= 1:
        metric.value_range = 0, 1
    return metric


def with_groups(metrics: Sequence[EvalMetric], names: ClassNames | None) -> list[EvalMetric]:
    """The metrics, and then each of them by group, unless the caller has seen to that."""
    if names is None or any(each._reads_groups for each in metrics):
        return list(metrics)
    return [*metrics, *(PerGroup(each, names) for each in metrics)]


def without_repeats(by_name: Mapping[str, T]) -> dict[str, T]:
    """The values less those over all groups, which the plain metrics have given already."""
    stems = {name: name.replace("_all_groups", "") for name in by_name}
    return {
        name: by_name[name] for name, stem in stems.items() if stem == name or stem not in stems
    }

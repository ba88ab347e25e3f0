"""What `average` means, for metrics that have a value for each class."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import numpy as np

from metrix._core import arguments
from metrix._core.base import EvalMetric
from metrix._statistics.support import Support
from metrix._util import checks
from metrix._util.typing import HostArray, Value
from metrix.inputs import Classes
from metrix.inputs._class_names import ClassNames, are_numbers

Averaging: TypeAlias = Literal["auto", "binary", "micro", "macro", "weighted", "samples"] | None

_PER_BATCH = (
    'In MXNet, average="macro" is the mean of one score per batch, which metrix never takes: '
    "leave average out for the value over all rows."
)


def resolve(average: Averaging, inputs: Classes, *, has_one_score: bool) -> Averaging:
    """What `average` comes to.

    By default only class 1 is scored if there is no `num_classes`, or if two classes are told apart
    by one score for each row.
    """
    num_classes, multilabel = inputs.num_classes, inputs.multilabel
    if average == "samples" and not multilabel:
        raise ValueError(
            'average="samples" scores the several labels of each example; pass multilabel=True'
        )
    if num_classes is None:
        if average in ("auto", "binary", "micro"):
            return "binary"
        meaning = ", and then goes over the classes, as in scikit-learn."
        meaning += f" {_PER_BATCH}" if average == "macro" else ""
        raise ValueError(f"average={average!r} needs num_classes={meaning}")
    if average == "binary" and (multilabel or num_classes != 2):
        raise ValueError('average="binary" is for two classes; pass "macro", "micro" or None')
    is_binary = has_one_score and num_classes == 2 and not multilabel
    return average if average != "auto" else "binary" if is_binary else "macro"


def chosen_classes(
    classes: Iterable[int | str] | None, count: int, names: ClassNames | None
) -> tuple[int, ...]:
    """The ids of the classes that `classes` asks for, by id or by name."""
    if classes is None:
        return tuple(range(count))
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of ids or names, such as [1, 2]; got {classes!r}")
    by_name = {name: number for number, name in enumerate(names or ())}
    classes = list(classes)
    named = [each for each in classes if isinstance(each, str) or are_numbers(names)]
    if unknown := [each for each in named if each not in by_name]:
        raise ValueError(f"classes has {unknown[0]!r}, which is none of class_names")
    given = [by_name.get(each, each) for each in classes]
    ids = tuple(checks.whole("each of classes", each, least=0, most=count - 1) for each in given)
    if not ids or len(set(ids)) < len(ids):
        raise ValueError(f"classes must name one or more classes, each once; got {list(ids)}")
    return ids


def resolved_arguments(metric: EvalMetric, average: Averaging) -> dict[str, object]:
    """The arguments with what "auto" came to, so that either spelling loads the other's files."""
    return metric._arguments | ({"average": average} if arguments.is_built_in(metric) else {})


def check_pooled(average: str) -> None:
    """For metrics that take `average` only because MXNet's do."""
    if average == "macro":
        raise ValueError(f"{_PER_BATCH} scikit-learn's mean over classes has no meaning here.")
    checks.choice("average", average, ("micro",))


def variant_name(stem: str, average: Averaging) -> str:
    return stem if average == "binary" else f"{stem}_{average or 'per_class'}"


def over_classes(
    values: HostArray, average: Averaging, support: HostArray, counted: HostArray
) -> Value:
    """All `values`, or their macro or weighted mean over the `counted` classes."""
    if average is None:
        return values
    weights = (support if average == "weighted" else np.ones(len(values)))[counted]
    return float(np.dot(values[counted], weights) / weights.sum())


def support(rows: HostArray, average: Averaging) -> Support:
    """What a value rests on, given the rows behind each class's score."""
    if average in (None, "binary"):
        return Support.of_each(rows if average is None else rows[1])
    return Support.of_mean(rows) if average == "macro" else Support.of_each(rows.sum())

"""Allows for metrics that were written as subclasses in MXNet's style.

MXNet hands `update` two lists of arrays, while metrix hands it two arrays. Nothing in a class says
which it was written for, so `expects_lists` tries a copy of it on the first batch.
"""

import contextlib
import copy
import functools
import inspect
import warnings
from typing import Any, NoReturn

import numpy as np

from metrix._core.base import EvalMetric, leaves
from metrix._core.composite import is_compiled
from metrix._core.metric import Metric
from metrix._core.plain import unmasked
from metrix._util.trees import is_array
from metrix._util.typing import ArrayLike, Floats

_WRAP = "`labels, preds = metrix.check_label_shapes(labels, preds, wrap=True)`"


class _IndexOnly:
    """Stands for a list of arrays, but allows only its first few entries to be picked by index.

    Its length is more than those few, so that a loop over the indices of rows fails on it.
    """

    def __init__(self, array: ArrayLike, uses: set[str]) -> None:
        self._array, self._uses = array, uses

    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: object) -> ArrayLike:
        if not (isinstance(index, int) and index < 4):
            self._refuse()
        self._uses.add("index")
        return self._array

    def __iter__(self) -> NoReturn:
        self._uses.add("loop")
        self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("only a list's entries can be read")

    __array__ = __eq__ = __ne__ = _refuse


def expects_lists(metric: EvalMetric, labels: ArrayLike, preds: ArrayLike, mask: ArrayLike) -> bool:
    """Whether this metric, which has seen no rows, needs the batch as lists of one array each."""
    plain = [each for each in leaves(metric) if not is_compiled(each, "update")]
    if not (plain and is_array(preds)):
        return False
    if mask is not None and (labels is None or is_array(labels)):
        with contextlib.suppress(ValueError):  # The real update reports a mask that doesn't fit.
            labels, preds = unmasked(labels, preds, mask)
    takers = [each for each in plain if _reads_lists(each, labels, preds)]
    for each in plain if takers else ():
        if each not in takers and not _same(*_both_trials(each, labels, preds)):
            raise TypeError(
                f"{takers[0].name} expects lists of arrays and {each.name} expects arrays, but a "
                f"composite gives them the same; start the former's update() with {_WRAP}"
            )
    return bool(takers)


def _reads_lists(metric: EvalMetric, labels: ArrayLike, preds: ArrayLike) -> bool:
    uses: set[str] = set()
    stand_ins = (_IndexOnly(x, uses) if is_array(x) else x for x in (labels, preds))
    if _trial(metric, *stand_ins) is not None and uses == {"index"}:
        return True
    if not uses:
        return False
    # It may go through a list's arrays or through an array's rows. Usually only one of them works.
    by_rows, by_arrays = _both_trials(metric, labels, preds)
    if by_rows is None or by_arrays is None:
        return by_arrays is not None
    if "loop" in uses and by_rows.shape == by_arrays.shape and not _same(by_rows, by_arrays):
        raise TypeError(
            f"{metric.name} has one value if the loop in its update() runs over rows, and another "
            "if it runs over lists of arrays, as in MXNet. If it was written for lists, start it "
            f"with {_WRAP}; if for rows, with np.asarray of each argument"
        )
    return False


def as_lists(*fields: ArrayLike) -> list[ArrayLike]:
    return [[field] if is_array(field) else field for field in fields]


def _same(a: Floats | None, b: Floats | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.shape == b.shape and np.allclose(a, b, equal_nan=True)


def _both_trials(metric: EvalMetric, *batch: ArrayLike) -> tuple[Floats | None, Floats | None]:
    return _trial(metric, *batch), _trial(metric, *as_lists(*batch))


def _trial(metric: EvalMetric, labels: ArrayLike, preds: ArrayLike) -> Floats | None:
    """The values of a copy of the metric after this batch, or None if the copy fails on it."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        trial = copy.deepcopy(metric)
        trial.update(labels, preds)
        return np.hstack([np.ravel(value) for _, value in trial.get_name_value()]).astype(float)
    return None


def inherited_value(metric: EvalMetric) -> float | None:
    """The value that `higher_is_better` was declared for, if a subclass reports another one.

    A subclass of `Accuracy` whose `get` returns the error rate still says that higher is better.
    """
    marks = {"higher_is_better", "_is_built_in"}
    owner = next(cls for cls in type(metric).__mro__ if marks & vars(cls).keys())
    if "higher_is_better" in vars(metric) or not issubclass(owner, EvalMetric):
        return None
    overridden = {
        name
        for name in ("get", "get_name_value", "finalize", "empty")
        if getattr(type(metric), name, None) is not getattr(owner, name, None)
    }
    # An abstract base has no value of its own, and no base can read a state of another kind.
    is_abstract = inspect.isabstract(owner) or owner.update is EvalMetric.update
    if not overridden or "empty" in overridden or is_abstract:
        return None
    view: Any = copy.deepcopy(metric)
    if issubclass(owner, Metric):
        vars(view)["finalize"] = functools.partial(owner.finalize, view)
    with warnings.catch_warnings(action="ignore"):  # Any warning is given when the metric is read.
        return float(np.mean(owner.get(view)[1]))

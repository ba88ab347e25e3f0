"""Compares columns of predictions as `compare` does models."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from metrix._core.base import EvalMetric
from metrix._core.registry import MetricLike, create
from metrix._data.batch import Batch
from metrix._data.outputs import on_host
from metrix._engine.convert import holds_numbers
from metrix._models import Model, ModelInputs, Outputs
from metrix._scoring.compare_models import compare
from metrix._scoring.report.comparison import Comparison
from metrix._scoring.report.report import Pair, Report
from metrix._scoring.saved.choices import (
    KnownClasses,
    mean_score,
    metric_for,
    with_groups,
    without_repeats,
)
from metrix._util.typing import ArrayLike, HostArray
from metrix.inputs._texts import is_missing

_VALUES_AT_ONCE = 2**20


class SavedColumn(Model):
    """Gives one of the columns that a batch's inputs hold, under their numbers as strings."""

    gives_new_arrays = True

    def __init__(self, number: int, title: str) -> None:
        self._key, self.title = str(number), title

    def __call__(self, inputs: ModelInputs) -> Outputs:
        return inputs[self._key]

    def weight_bytes(self, inputs: ModelInputs = None) -> None:
        return None


def batch_of(columns: Iterable[ArrayLike], labels: ArrayLike, **extras: ArrayLike) -> Batch:
    return Batch({str(number): x for number, x in enumerate(columns)}, labels, **extras)


def compare_columns(
    batches: Iterable[Batch], titles: Sequence[str], metrics: Sequence[EvalMetric] | None
) -> dict[str, Report]:
    """A report for each column after the first, without the figures that only models have."""
    first, *others = map(SavedColumn, range(len(titles)), titles)
    unknown = Pair(math.nan, math.nan)
    lacking: dict[str, Any] = {"examples_per_second": unknown, "warm_up_seconds": unknown}
    lacking |= {"speedup_is_significant": False, "snr_db": None, "logit_snr_db": None}
    found = compare(first, dict(zip(titles[1:], others, strict=True)), batches, metrics)
    return {
        name: dataclasses.replace(report, metrics=without_repeats(report.metrics), **lacking)
        for name, report in found.items()
    }


@overload
def compare_predictions(
    labels: ArrayLike,
    baseline: ArrayLike,
    candidates: Mapping[str, ArrayLike],
    metrics: MetricLike | None = None,
    *,
    group: ArrayLike = None,
    cluster: ArrayLike = None,
) -> Comparison: ...


@overload
def compare_predictions(
    labels: ArrayLike,
    baseline: ArrayLike,
    candidates: object,
    metrics: MetricLike | None = None,
    *,
    group: ArrayLike = None,
    cluster: ArrayLike = None,
) -> Report: ...


def compare_predictions(
    labels: ArrayLike,
    baseline: ArrayLike,
    candidates: object,
    metrics: MetricLike | None = None,
    *,
    group: ArrayLike = None,
    cluster: ArrayLike = None,
) -> Report | Comparison:
    """Compare predictions that were saved, as `compare` would the models that made them.

    Args:
        labels: an array, a list or a data frame's column, with an entry for each example. If None,
            the predictions are scores, such as 1 for right and 0 for wrong.
        baseline: the baseline's predictions for the same examples, in the same order.
        candidates: another model's, or a dict of several by name.
        metrics: anything that `create` takes. Those given by name get their classes from the data.
            The default is accuracy, or without labels, the mean score, of which higher is better.
        group: each example's group, as an integer or a string. Metrics are also given by group.
        cluster: an integer or a string that is the same for examples that belong together.

    Returns:
        A `Report`, or for a dict of candidates a `Comparison`. They have no speeds or sizes.

    Raises:
        ValueError: if the columns differ in length or in their index, or don't suit the metrics.

    >>> truth, old = ["cat", "dog", "owl"] * 40, ["cat", "dog", "dog"] * 40
    >>> report = compare_predictions(truth, old, truth, ["accuracy", "f1"])
    >>> round(report.metrics["f1_macro"].delta, 2), report.verdict(max_drop=0.01)
    (0.44, 'pass')
    """
    named = candidates if isinstance(candidates, Mapping) else {"candidate": candidates}
    if not named or not all(isinstance(name, str) for name in named):
        raise ValueError(f"name one or more candidates by strings; got the keys {list(named)}")
    given = [("labels", labels), ("group", group), ("cluster", cluster), ("baseline", baseline)]
    labels, group, cluster, *columns = _aligned([*given, *named.items()])
    groups = None if group is None else sorted(set(group.ravel().tolist()), key=_order)
    chosen = with_groups(_metrics(metrics, labels, columns), groups)

    def batches() -> Iterator[Batch]:
        step = max(1, _VALUES_AT_ONCE // max(columns[0][:1].size, 16))
        for rows in (slice(start, start + step) for start in range(0, len(columns[0]), step)):
            own, in_group, ids = (None if x is None else x[rows] for x in (labels, group, cluster))
            yield batch_of((x[rows] for x in columns), own, group=in_group, cluster=ids)

    reports = compare_columns(batches(), ["baseline", *named], chosen)
    return Comparison(reports) if named is candidates else reports["candidate"]


def _aligned(columns: Sequence[tuple[str, ArrayLike]]) -> list[Any]:
    """The columns as arrays, once they are known to hold the same examples."""
    indexed = [(name, x.index) for name, x in columns if hasattr(x, "iloc")]
    if other := next((name for name, x in indexed if not x.equals(indexed[0][1])), None):
        raise ValueError(
            f"{other} has another index than {indexed[0][0]}, so their rows may be in another "
            "order; join the frames first, or pass .to_numpy() if they are in the same"
        )
    arrays = [None if x is None else _array(name, x) for name, x in columns]
    shapes = {
        name: x.shape[:1] for (name, _), x in zip(columns, arrays, strict=True) if x is not None
    }
    if len(set(shapes.values())) > 1 or shapes.get("baseline", ()) in ((), (0,)):
        raise ValueError(
            f"each column needs one entry for each example; their lengths are {shapes}"
        )
    return arrays


def _array(name: str, column: ArrayLike) -> HostArray:
    """pandas gives strings, nullable numbers and lists of scores as objects."""
    if np.ma.is_masked(column) or getattr(column, "hasnans", False):
        raise ValueError(f"{name} has missing values; fill them in, or remove their rows")
    array = on_host(column.tolist() if getattr(column, "dtype", None) == "O" else column, copy=None)
    if array.dtype != object:
        return array
    if any(is_missing(x) for x in array.flat if not np.iterable(x)):
        raise ValueError(f"{name} has missing values; fill them in, or remove their rows")
    return on_host(array.tolist(), copy=None)


def _metrics(
    metrics: MetricLike | None, labels: HostArray | None, columns: Sequence[HostArray]
) -> list[EvalMetric]:
    if metrics is None and labels is None:
        if not all(map(holds_numbers, columns)):
            raise ValueError("without labels, the columns must be scores; pass the labels")
        return [mean_score(min(x.min() for x in columns), max(x.max() for x in columns))]
    classes = None if labels is None else _classes(labels, columns)
    if metrics is None and (classes is None or classes.has_one_score):
        raise ValueError('the predictions are no classes; pass metrics=, such as "mae" or "auroc"')
    listed: Any = metrics if isinstance(metrics, list | tuple) else [metrics or "accuracy"]
    is_name = [isinstance(x, str) and not x.lstrip().startswith(("{", "[")) for x in listed]
    return [
        metric_for(x, {}, classes) if named else create(x)
        for x, named in zip(listed, is_name, strict=True)
    ]


def _classes(labels: HostArray, columns: Sequence[HostArray]) -> KnownClasses | None:
    labels, *columns = map(_as_integers_if_whole, (labels, *columns))
    if labels.ndim != 1 or labels.dtype.kind not in "biuU":
        return None
    if columns[0].ndim == 2:
        return KnownClasses(None, columns[0].shape[1])
    has_one_score = any(
        x.dtype.kind == "f" or (labels.dtype.kind == "U" and x.dtype.kind in "biu") for x in columns
    )
    found = [np.unique(x) for x in (labels, *([] if has_one_score else columns))]
    kind = str if any(x.dtype.kind == "U" for x in found) else int
    return KnownClasses.named([x.astype(kind).tolist() for x in found], has_one_score=has_one_score)


def _as_integers_if_whole(column: HostArray) -> HostArray:
    """A data frame often holds classes as floats."""
    may_be = column.ndim == 1 and column.dtype.kind == "f" and (abs(column) < 2e9).all()
    return column.astype(int) if may_be and not (column % 1).any() else column


def _order(group: object) -> Any:
    if not isinstance(group, int | str):
        raise ValueError(f"groups must be integers or strings, with none missing; got {group!r}")
    return isinstance(group, str), group

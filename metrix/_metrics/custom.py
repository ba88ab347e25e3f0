"""Metrics made of a user's function."""

from collections.abc import Callable
from typing import TypeAlias, Unpack

from jax import Array

from metrix._core import plain
from metrix._core.base import EvalMetric, Names
from metrix._core.metric import Metric, Options
from metrix._core.option_docs import documented
from metrix._core.registry import built_in
from metrix._core.totals import widened
from metrix._engine.convert import is_array_list, pair_up
from metrix._metrics.mean_of import MeanOf
from metrix._util.typing import ArrayLike
from metrix.inputs._function import Mapped, MappedRows

# A function of labels and predictions.
BatchFunction: TypeAlias = Callable[[ArrayLike, ArrayLike], ArrayLike]


class FunctionMean(MeanOf):
    """What `from_function` makes."""

    _is_built_in = True
    _runs_on_numpy = False
    _may_cancel = True
    _not_in_state = ("value_range",)

    def __init__(
        self,
        function: BatchFunction,
        *,
        higher_is_better: bool | None = None,
        value_range: tuple[float, float] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.default_name = _name_of(function)
        self.inputs = Mapped(function)
        self.higher_is_better = higher_is_better
        self.value_range = value_range or self.value_range
        super().__init__(**options)

    def _per_row(self, rows: MappedRows) -> Array:
        return rows.values


@documented
def from_function(
    function: BatchFunction,
    *,
    higher_is_better: bool | None = None,
    value_range: tuple[float, float] | None = None,
    **options: Unpack[Options],
) -> Metric:
    """The weighted mean of a JAX function's values, as a compiled metric.

    >>> metric = from_function(lambda labels, preds: abs(preds - labels) < 1, name="close")
    >>> metric.update([1, 2], [1.5, 4.0])
    >>> metric.get()
    ('close', 0.5)

    Args:
        function: from a batch's labels (or None) and predictions to one value for each row. A
            row's value must not depend on other rows, since batches are joined, cut and padded
            along their first axis. A row whose value or prediction is NaN is set aside.
        higher_is_better: which way is good, for `PerGroup`'s worst group and for verdicts.
        value_range: the least and the greatest value, which lets intervals allow for unseen harm.

    Returns:
        The metric. It is named after the function.
    """
    return FunctionMean(
        function, higher_is_better=higher_is_better, value_range=value_range, **options
    )


@built_in()
class CustomMetric(EvalMetric):
    """A NumPy function of each batch. It runs on the host, so it waits for its arrays.

    >>> def errors(labels, preds):
    ...     return abs(labels - preds).sum(), labels.size
    >>> metric = CustomMetric(errors)
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('errors', 2.0)

    Args:
        feval: gives `(sum, count)`, or one number, which makes the value a mean over batches.
        allow_extra_outputs: whether a list of predictions may be longer than that of labels.
    """

    def __init__(
        self,
        feval: BatchFunction,
        name: str | None = None,
        allow_extra_outputs: bool = False,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self._feval, self._allow_extra_outputs = feval, allow_extra_outputs
        own_name = _name_of(feval)
        super().__init__(name or own_name, output_names, label_names)

    def update(self, labels: ArrayLike, preds: ArrayLike, mask: ArrayLike = None) -> None:
        """Add a batch, less the rows where `mask` is zero."""
        if self._allow_extra_outputs and is_array_list(preds):
            preds = preds[: len(labels) if is_array_list(labels) else 1]
        total, count = self.sum_metric, self.num_inst
        for batch in pair_up((labels, preds, mask)):
            kept = plain.unmasked(*batch)
            if kept[1].size:
                result = self._feval(*kept)
                value, rows = result if isinstance(result, tuple) else (result, 1)
                total, count = total + widened(value), count + widened(rows)
        vars(self).update(sum_metric=total, num_inst=count)  # An interrupt cannot part them.


def np(
    feval: BatchFunction,
    name: str | None = None,
    allow_extra_outputs: bool = False,
) -> CustomMetric:
    """Make a `CustomMetric` of a NumPy function, as `mxnet.metric.np` does.

    >>> metric = np(lambda labels, preds: abs(labels - preds).max(), "worst")
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('worst', 3.0)

    Args:
        feval: gives `(sum, count)`, or one number, which makes the value a mean over batches.
        name: what the value is called; by default the function's name.
        allow_extra_outputs: whether a list of predictions may be longer than that of labels.

    Returns:
        The metric.

    Raises:
        TypeError: if `feval` cannot be called.
    """
    return CustomMetric(feval, name, allow_extra_outputs)


def check_label_shapes(
    labels: ArrayLike, preds: ArrayLike, wrap: bool = False, shape: bool = False
) -> tuple[ArrayLike, ArrayLike]:
    """Check that labels and predictions match, as MXNet's metrics do at the top of `update`.

    >>> import numpy
    >>> check_label_shapes(numpy.array([1]), numpy.array([0]), wrap=True)
    ([array([1])], [array([0])])

    Args:
        labels: an array, or a list of them.
        preds: likewise.
        wrap: whether to return an array that is not in a list in one.
        shape: whether to compare whole shapes, and not only lengths.

    Returns:
        The labels and the predictions.

    Raises:
        ValueError: if they differ.
    """
    sizes = [tuple(each.shape) if shape else len(each) for each in (labels, preds)]
    if sizes[0] != sizes[1]:
        what = "shape" if shape else "length"
        raise ValueError(
            f"labels have {what} {sizes[0]} and predictions {sizes[1]}; they must match"
        )
    if wrap:
        labels, preds = ([x] if hasattr(x, "shape") else x for x in (labels, preds))
    return labels, preds


def _name_of(function: object) -> str:
    if not callable(function):
        raise TypeError(f"expected a function of labels and predictions; got {function!r}")
    name = getattr(function, "__name__", type(function).__name__)
    return f"custom({name})" if "<" in name else name

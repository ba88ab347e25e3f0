"""What a callback is told, and how it reads a metric's values."""

import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from metrix._core.base import EvalMetric, leaves
from metrix._core.results import distinct
from metrix._util.text import printable
from metrix._util.typing import Value

Values: TypeAlias = dict[str, Value]

_MAX_ELEMENTS = 100


class BatchEndParam(NamedTuple):
    """Where a training loop stands after a batch. Every callback is called with one.

    Args:
        epoch: the epoch, from 0.
        nbatch: the batch within the epoch, from 0.
        eval_metric: the metric, already updated with this batch.
        locals: anything else, for your own callbacks.
        num_examples: the size of this batch, if it may be short.

    >>> import metrix
    >>> BatchEndParam(epoch=0, nbatch=49, eval_metric=metrix.Accuracy()).nbatch
    49
    """

    epoch: int
    nbatch: int
    eval_metric: EvalMetric | None = None
    locals: Mapping[str, Any] | None = None
    num_examples: int | None = None


# For each metric, the (epoch, batch) at which a callback last closed its window, and the window's
# values. They can't be kept on the `BatchEndParam`, since a loop may make one for each callback.
_closed: weakref.WeakKeyDictionary[EvalMetric, tuple[tuple[int, int], Values]]
_closed = weakref.WeakKeyDictionary()


def window_values(param: BatchEndParam, *, reset: bool) -> Values:
    """The window that ends with this batch, even if another callback has just closed it."""
    metric, position = param.eval_metric, (param.epoch, param.nbatch)
    if metric is None:
        return {}
    closed_at, values = _closed.get(metric, (None, {}))
    if closed_at == position and _window_is_empty(metric):
        return values
    values = dict(distinct(metric.get_name_value()))
    if reset:
        metric.reset_local()
        _closed[metric] = position, values
    return values


def epoch_values(param: BatchEndParam) -> Values:
    metric = param.eval_metric
    return {} if metric is None else dict(distinct(metric.get_global_name_value()))


def one_value(metric: EvalMetric, option: str, name: str | None) -> tuple[str, float]:
    """The name and the global value that a callback's option asks for, or else the only one."""
    values = metric.result()
    if name is None and len(values) == 1:
        (name,) = values
    if name is None or name not in values:
        shown = list(values)[:_MAX_ELEMENTS]
        raise ValueError(f"{option} must name one of the metric's values, {shown}; got {name!r}")
    return name, values[name]


def scalars(metric: EvalMetric | None, values: Values) -> dict[str, float]:
    """Each number by name, as in `result`, but with the entries of matrices too."""
    return {} if metric is None else metric._flat(values.items(), most_axes=math.inf)


def entries(metric: EvalMetric | None, values: Values, spec: str = "f") -> list[str]:
    """Each number as `name=value`. Arrays too large for a line follow, with only their shapes."""
    shown = {name: value for name, value in values.items() if np.size(value) <= _MAX_ELEMENTS}
    found = [f"{name}={number:{spec}}" for name, number in scalars(metric, shown).items()]
    found += [f"{k}=<array of shape {np.shape(v)}>" for k, v in values.items() if k not in shown]
    # A log parser would take a tab or a line break in a name for the end of a field or a line.
    return list(map(printable, found))


def _window_is_empty(metric: EvalMetric) -> bool:
    return not any(np.any(member.num_inst) for member in leaves(metric))

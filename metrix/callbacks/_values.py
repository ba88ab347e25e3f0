"""Reads a metric for a callback."""

import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from metrix._core.base import EvalMetric
from metrix._core.composite import CompositeEvalMetric
from metrix.callbacks._param import BatchEndParam

Values: TypeAlias = dict[str, Any]

# The window that a callback last closed, and on which (epoch, batch). It is kept by metric and
# not on the `BatchEndParam`, since a loop may make a new one for each callback.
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
    values = dict(metric.get_name_value())
    if reset:
        metric.reset_local()
        _closed[metric] = position, values
    return values


def epoch_values(param: BatchEndParam) -> Values:
    return {} if param.eval_metric is None else dict(param.eval_metric.get_global_name_value())


def scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A number as it is, and each element of an array as "name/index"."""
    for index, number in np.ndenumerate(np.asarray(value, np.float64)):
        yield "/".join(map(str, (name, *index))), float(number)


def _window_is_empty(metric: EvalMetric) -> bool:
    if isinstance(metric, CompositeEvalMetric):
        return all(map(_window_is_empty, metric.metrics))
    return not np.any(metric.num_inst)

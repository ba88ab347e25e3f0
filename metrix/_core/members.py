"""Reaches the metrics that hold state, through any composites around them."""

import copy
from typing import Any

from metrix._core import ledger
from metrix._core.base import EvalMetric
from metrix._core.composite import CompositeEvalMetric
from metrix._core.metric import Metric


def members(metric: Any) -> list[EvalMetric]:
    if isinstance(metric, CompositeEvalMetric):
        return [inner for member in metric.metrics for inner in members(member)]
    if not isinstance(metric, EvalMetric):
        raise TypeError(f"expected a metric; got {type(metric).__name__}")
    return [metric]


def holdings(metric: EvalMetric) -> dict[Metric, ledger.Holdings]:
    """What each compiled member holds, all at one moment."""
    compiled = [member for member in members(metric) if isinstance(member, Metric)]
    held = ledger.holdings([member._ledger for member in compiled]) if compiled else []
    return dict(zip(compiled, held, strict=True))


def copy_to_fill(metric: EvalMetric) -> EvalMetric:
    """A copy whose compiled members hold nothing."""
    blanks = {id(m): m._blank() for m in members(metric) if isinstance(m, Metric)}
    return copy.deepcopy(metric, blanks)

"""What a callback is told."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from metrix._core.base import EvalMetric


class BatchEndParam(NamedTuple):
    """Where a training loop stands after a batch.

    Attributes:
        epoch: the epoch, from 0.
        nbatch: the batch within the epoch, from 0.
        eval_metric: the metric, already updated with this batch.
        locals: anything else, for your own callbacks.
        num_examples: the size of this batch, if it may be short.
    """

    epoch: int
    nbatch: int
    eval_metric: EvalMetric | None = None
    locals: Mapping[str, Any] | None = None
    num_examples: int | None = None

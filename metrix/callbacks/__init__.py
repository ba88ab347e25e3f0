"""Callbacks for training loops, and `fit` for those without a loop of their own.

A callback is called with a `BatchEndParam` after each batch. Reading a metric waits for the device,
so these callbacks read it only when they are about to show or write its values. In a distributed
job, only the first process shows or writes anything.

Callbacks that fire on one batch see the same window, in any order. If none resets it, the window is
the epoch so far. A log line gives only the shape of a value with over 100 elements, and the two
writers keep every element. In your own loop, call a writer's `epoch_end(param, split)` to record
the epoch's values.
"""

from metrix.callbacks._best import BestSoFar, EarlyStopping
from metrix.callbacks._fit import fit
from metrix.callbacks._loggers import LogValidationMetricsCallback, Speedometer, log_train_metric
from metrix.callbacks._progress import ProgressBar
from metrix.callbacks._values import BatchEndParam
from metrix.callbacks._writers import JSONLinesWriter, LogTo

__all__ = [
    "BatchEndParam",
    "BestSoFar",
    "EarlyStopping",
    "JSONLinesWriter",
    "LogTo",
    "LogValidationMetricsCallback",
    "ProgressBar",
    "Speedometer",
    "fit",
    "log_train_metric",
]

"""Callbacks for training loops, and `fit` for those without a loop of their own.

A callback is called with a `BatchEndParam` after each batch. None of these reads a metric, and so
waits for the device, unless it is about to show or write the values.
"""

from metrix.callbacks._fit import fit
from metrix.callbacks._loggers import LogValidationMetricsCallback, Speedometer, log_train_metric
from metrix.callbacks._param import BatchEndParam
from metrix.callbacks._progress import ProgressBar
from metrix.callbacks._writers import JSONLinesWriter, LogTo

__all__ = [
    "BatchEndParam",
    "JSONLinesWriter",
    "LogTo",
    "LogValidationMetricsCallback",
    "ProgressBar",
    "Speedometer",
    "fit",
    "log_train_metric",
]

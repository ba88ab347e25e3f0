"""Callbacks that write MXNet's log lines, at INFO, to the logger "metrix"."""

import math
from collections.abc import Callable
from time import perf_counter

from metrix._util import checks
from metrix.callbacks._lines import entries, log, log_epoch
from metrix.callbacks._param import BatchEndParam
from metrix.callbacks._values import epoch_values, window_values


class Speedometer:
    """Logs the speed and the window's values, whenever `nbatch` is a multiple of `frequent`.

    The clock starts at the first call of each epoch, wherever in the epoch that is.

    Args:
        batch_size: the examples in a full batch. A batch with a smaller `num_examples` counts for
            that many.
        frequent: the batches between two lines.
        auto_reset: whether each line starts a new window. The epoch's values are kept either way.
    """

    def __init__(self, batch_size: int, frequent: int = 50, auto_reset: bool = True) -> None:
        self.batch_size = checks.whole("batch_size", batch_size, least=1)
        self.frequent = checks.whole("frequent", frequent, least=1)
        self.auto_reset = auto_reset
        self._epoch: int | None = None
        self._last_batch = 0

    def __call__(self, param: BatchEndParam) -> None:
        batches = param.nbatch - self._last_batch
        is_new_epoch = param.epoch != self._epoch or batches <= 0
        self._epoch, self._last_batch = param.epoch, param.nbatch
        if is_new_epoch:
            self._start_clock()
            return
        size = getattr(param, "num_examples", None)  # MXNet's own tuple has no such field.
        self._examples += batches * self.batch_size
        if size is not None:
            self._examples -= max(0, self.batch_size - size)
        if param.nbatch % self.frequent == 0:
            self._log(param)
            self._start_clock()

    def _start_clock(self) -> None:
        self._first_batch, self._examples, self._start = self._last_batch, 0, perf_counter()

    def _log(self, param: BatchEndParam) -> None:
        # Reading comes first: until it returns, the steps may have been queued and not run.
        values = window_values(param, reset=self.auto_reset)
        seconds = perf_counter() - self._start
        speed = self._examples / seconds if seconds else math.inf
        if param.eval_metric is None:
            log("Iter[%d] Batch [%d]\tSpeed: %.2f samples/sec", param.epoch, param.nbatch, speed)
            return
        log(
            "Epoch[%d] Batch [%d-%d]\tSpeed: %.2f samples/sec%s",
            param.epoch,
            self._first_batch if self.auto_reset else 0,
            param.nbatch,
            speed,
            "".join(f"\t{entry}" for entry in entries(values)),
        )


def log_train_metric(period: int, auto_reset: bool = False) -> Callable[[BatchEndParam], None]:
    """A callback that logs a line for each of the window's values.

    Args:
        period: it logs whenever `nbatch` is a multiple of this, 0 included.
        auto_reset: whether it then starts a new window.
    """
    period = checks.whole("period", period, least=1)

    def callback(param: BatchEndParam) -> None:
        if param.nbatch % period == 0:
            for entry in entries(window_values(param, reset=auto_reset)):
                log("Iter[%d] Batch[%d] Train-%s", param.epoch, param.nbatch, entry)

    return callback


class LogValidationMetricsCallback:
    """Logs a line for each global value. Call it once, after the last validation batch."""

    def __call__(self, param: BatchEndParam) -> None:
        log_epoch(param.epoch, "validation", epoch_values(param))

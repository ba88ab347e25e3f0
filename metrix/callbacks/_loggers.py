"""Callbacks that write MXNet's log lines, at INFO, to the logger "metrix"."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable
from time import perf_counter

from metrix._util import checks
from metrix._util.processes import is_first_process
from metrix.callbacks._values import (
    BatchEndParam,
    Values,
    entries,
    epoch_values,
    one_value,
    window_values,
)

_logger = logging.getLogger("metrix")


def log(message: str, *args: object) -> None:
    if not (_logger.isEnabledFor(logging.INFO) and is_first_process()):
        return
    if not _logger.hasHandlers():
        logging.basicConfig()  # `logging.info` does this too, for scripts that only set the level.
    tqdm = sys.modules.get("tqdm")
    # A progress bar is wiped before the line, and drawn again below it.
    with tqdm.tqdm.external_write_mode(sys.stderr) if tqdm else contextlib.nullcontext():
        _logger.info(message, *args)


def log_epoch(param: BatchEndParam, split: str, values: Values) -> None:
    for entry in entries(param.eval_metric, values):
        log("Epoch[%d] %s-%s", param.epoch, split.capitalize(), entry)


class Speedometer:
    """Logs the speed and the window's values, whenever `nbatch` is a multiple of `frequent`.

    The clock starts at the first call of each epoch, wherever in the epoch that is. That call
    doesn't wait for its step, so an epoch's first line can read one step slow. Without a metric
    there is nothing to wait for, and steps that JAX has only queued count as done.

    Args:
        batch_size: the examples in a full batch. A batch with a smaller `num_examples` counts for
            that many.
        frequent: the batches between two lines.
        auto_reset: whether each line starts a new window. The epoch's values are kept either way.
        tokens: to log tokens per second too, the tokens in each example, or the name of a member
            that sums them, such as `tokens=metrix.Sum()` in a `Collection`.

    Raises:
        ValueError: if `batch_size`, `frequent` or `tokens` is below 1, or on the first call, if the
            metric has no value of that name.

    >>> import metrix
    >>> metric, speedometer = metrix.Accuracy(), Speedometer(batch_size=2, frequent=2)
    >>> for nbatch in range(3):
    ...     metric.update([0, 1], [0, 1])
    ...     speedometer(BatchEndParam(0, nbatch, metric))
    >>> metric.num_inst, metric.global_num_inst  # The line at batch 2 started a new window.
    (0, 6)
    """

    def __init__(
        self,
        batch_size: int,
        frequent: int = 50,
        auto_reset: bool = True,
        *,
        tokens: int | str | None = None,
    ) -> None:
        self.batch_size = checks.whole("batch_size", batch_size, least=1)
        self.frequent = checks.whole("frequent", frequent, least=1)
        self.auto_reset = auto_reset
        is_count = not isinstance(tokens, str | None)
        self._tokens = checks.whole("tokens", tokens, least=1) if is_count else tokens
        self._epoch: int | None = None
        self._last_batch = 0

    def __call__(self, param: BatchEndParam) -> None:
        batches = param.nbatch - self._last_batch
        is_new_epoch = param.epoch != self._epoch or batches <= 0
        self._epoch, self._last_batch = param.epoch, param.nbatch
        if is_new_epoch:
            self._tokens_before = self._summed_tokens(param)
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

    def _summed_tokens(self, param: BatchEndParam) -> float:
        """The global value, since other callbacks may close windows between two lines."""
        if not isinstance(self._tokens, str):
            return 0
        if param.eval_metric is None:
            raise ValueError(f"tokens={self._tokens!r} needs a metric in the BatchEndParam")
        return one_value(param.eval_metric, "tokens", self._tokens)[1]

    def _log(self, param: BatchEndParam) -> None:
        # The metric is read before the clock, because until then the steps may only be queued.
        values = window_values(param, reset=self.auto_reset)
        seconds = perf_counter() - self._start
        counts: dict[str, float] = {"samples": self._examples}
        if isinstance(self._tokens, str):
            before, self._tokens_before = self._tokens_before, self._summed_tokens(param)
            counts["tokens"] = self._tokens_before - before
        elif self._tokens:
            counts["tokens"] = self._examples * self._tokens
        speed = "\t".join(
            f"{count / seconds if seconds else math.inf:.2f} {unit}/sec"
            for unit, count in counts.items()
        )
        if param.eval_metric is None:
            log("Iter[%d] Batch [%d]\tSpeed: %s", param.epoch, param.nbatch, speed)
            return
        log(
            "Epoch[%d] Batch [%d-%d]\tSpeed: %s%s",
            param.epoch,
            self._first_batch if self.auto_reset else 0,
            param.nbatch,
            speed,
            "".join(f"\t{entry}" for entry in entries(param.eval_metric, values)),
        )


def log_train_metric(period: int, auto_reset: bool = False) -> Callable[[BatchEndParam], None]:
    """Make a callback that logs a line for each of the window's values.

    Args:
        period: it logs whenever `nbatch` is a multiple of this, 0 included.
        auto_reset: whether it then starts a new window.

    Returns:
        A function of a `BatchEndParam`, which logs lines like `Iter[0] Batch[50] Train-mae=0.5`.

    Raises:
        ValueError: if `period` is below 1.

    >>> import metrix
    >>> metric = metrix.Accuracy()
    >>> metric.update([0, 1], [0, 1])
    >>> log_train_metric(50, auto_reset=True)(BatchEndParam(0, 50, metric))
    >>> metric.num_inst, metric.global_num_inst
    (0, 2)
    """
    period = checks.whole("period", period, least=1)

    def callback(param: BatchEndParam) -> None:
        if param.nbatch % period == 0:
            for entry in entries(param.eval_metric, window_values(param, reset=auto_reset)):
                log("Iter[%d] Batch[%d] Train-%s", param.epoch, param.nbatch, entry)

    return callback


class LogValidationMetricsCallback:
    """Logs a line for each global value. Call it once, after the last validation batch.

    >>> import metrix
    >>> metric = metrix.Accuracy()
    >>> metric.update([0, 1], [0, 0])
    >>> callback = LogValidationMetricsCallback()
    >>> callback(BatchEndParam(3, 0, metric))  # Logs "Epoch[3] Validation-accuracy=0.500000".
    """

    def __call__(self, param: BatchEndParam) -> None:
        log_epoch(param, "validation", epoch_values(param))

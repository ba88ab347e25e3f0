"""Callbacks that hand values to a file or a function, on process 0."""

import abc
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metrix._util import checks
from metrix._util.files import PathLike
from metrix.callbacks._param import BatchEndParam
from metrix.callbacks._values import Values, epoch_values, scalars, window_values

_FORMAT_VERSION = 1


class Writer(abc.ABC):
    def __init__(self, period: int, auto_reset: bool) -> None:
        self.period = checks.whole("period", period, least=1)
        self.auto_reset = auto_reset

    def __call__(self, param: BatchEndParam) -> None:
        # Batch 0 alone is no window, unless every batch is one.
        is_due = param.nbatch % self.period == 0 and (param.nbatch > 0 or self.period == 1)
        if is_due and param.eval_metric is not None:
            # Every process closes its window, so that their metrics stay in step.
            values = window_values(param, reset=self.auto_reset)
            if jax.process_index() == 0:
                self._write(param, "window", values)

    def epoch_end(self, param: BatchEndParam, split: str = "train") -> None:
        """Write the global values, as those of `split`. `fit` calls this; so may your own loop."""
        if param.eval_metric is not None and jax.process_index() == 0:
            self._write(param, split, epoch_values(param))

    @abc.abstractmethod
    def _write(self, param: BatchEndParam, scope: str, values: Values) -> None: ...


class JSONLinesWriter(Writer):
    """Appends a line of JSON for each window and each epoch.

    A line holds `version`, `time`, `epoch`, `batch`, `scope` ("window", "train" or "validation")
    and `values`. Arrays are nested lists. NaN and infinities are null, since JSON has neither.
    No file is kept open, so each line can be read at once and there is nothing to close.

    Args:
        path: the file. It is made if need be, with its folders, and never truncated.
        period: the batches between two windows' lines.
        auto_reset: whether each of those starts a new window.
    """

    def __init__(self, path: PathLike, period: int = 50, *, auto_reset: bool = False) -> None:
        super().__init__(period, auto_reset)
        self.path = Path(path).absolute()
        if self.path.is_dir():
            raise IsADirectoryError(f"cannot write {path}: it is a folder; name a file in it")

    def _write(self, param: BatchEndParam, scope: str, values: Values) -> None:
        record = {
            "version": _FORMAT_VERSION,
            "time": round(time.time(), 3),
            "epoch": int(param.epoch),
            "batch": int(param.nbatch),
            "scope": scope,
            "values": {name: _finite_or_none(value) for name, value in values.items()},
        }
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            # A run that was killed in mid-line must not spoil this line too.
            file.write(b"\n" + line if _ends_in_mid_line(self.path) else line)


class LogTo(Writer):
    """Calls `function(values, step)` for each window and each epoch.

    `values` maps names such as "window/accuracy", "train/accuracy" and "validation/f1/3" to floats,
    one for each element of an array. `step` counts the training batches of all epochs so far.

    Args:
        function: `wandb.log`, `mlflow.log_metrics`, or any other.
        period: the batches between two windows.
        auto_reset: whether each of those starts a new window.
        initial_step: for a resumed run, the batches in the epochs before the one that it resumes.
    """

    def __init__(
        self,
        function: Callable[[dict[str, float], int], object],
        period: int = 50,
        *,
        auto_reset: bool = False,
        initial_step: int = 0,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"function must be callable as function(values, step); got {function!r}"
            )
        super().__init__(period, auto_reset)
        self.function = function
        self._step = checks.whole("initial_step", initial_step, least=0)
        self._last_batch = -1

    def __call__(self, param: BatchEndParam) -> None:
        # Some loops count `nbatch` on through the epochs; for the rest, it starts again.
        is_restart = param.nbatch <= self._last_batch
        self._step += int(param.nbatch) - (-1 if is_restart else self._last_batch)
        self._last_batch = int(param.nbatch)
        super().__call__(param)

    def _write(self, param: BatchEndParam, scope: str, values: Values) -> None:
        named = (scalars(f"{scope}/{name}", value) for name, value in values.items())
        self.function({key: number for each in named for key, number in each}, self._step)


def _finite_or_none(value: Any) -> Any:
    array = np.asarray(value)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()


def _ends_in_mid_line(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"

"""Callbacks that hand values to a file or a function, on the first process only."""

import abc
import collections
import json
import os
import re
import sys
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from metrix._util import checks
from metrix._util.files import PathLike
from metrix._util.processes import is_first_process
from metrix._util.typing import Value
from metrix.callbacks._values import BatchEndParam, Values, epoch_values, scalars, window_values

_FORMAT_VERSION = 1
# MLflow has the strictest rules for names. It takes 250 characters, and on Windows no colon.
_REFUSED = r"[^\w.\- ]+" if os.name == "nt" else r"[^\w.\- :]+"
_MAX_NAME_LENGTH = 238  # This leaves room for the scope.


class Writer(abc.ABC):
    """A callback that records a window's values every `period` batches, and an epoch's."""

    def __init__(self, period: int, auto_reset: bool) -> None:
        self.period = checks.whole("period", period, least=1)
        self.auto_reset = auto_reset

    def __call__(self, param: BatchEndParam) -> None:
        # Batch 0 is a multiple of every period, but it fills a window only if the period is 1.
        is_due = param.nbatch % self.period == 0 and (param.nbatch > 0 or self.period == 1)
        if is_due and param.eval_metric is not None:
            # Every process closes its window, so that their metrics stay in step.
            values = window_values(param, reset=self.auto_reset)
            if is_first_process():
                self._write(param, "window", values)

    def epoch_end(self, param: BatchEndParam, split: str = "train") -> None:
        """Write the global values, as those of `split`. `fit` calls this; so may your own loop."""
        if param.eval_metric is not None and is_first_process():
            self._write(param, split, epoch_values(param))

    @abc.abstractmethod
    def _write(self, param: BatchEndParam, scope: str, values: Values) -> None: ...


class JSONLinesWriter(Writer):
    """Appends a line of JSON for each window and each epoch.

    A line holds `version`, `time`, `epoch`, `batch`, `scope` ("window", "train" or "validation")
    and `values`. Arrays are nested lists. NaN and infinities are null, since JSON has neither.
    No file is kept open, so each line can be read at once and there is nothing to close.

    The `version` is 1, and `time` is in seconds since 1970. A resumed run appends, on a new line if
    the last one was cut short.

    Args:
        path: the file. It is made if need be, with its folders, and never truncated.
        period: the batches between two windows' lines.
        auto_reset: whether each of those starts a new window.

    Raises:
        IsADirectoryError: if `path` is a folder.
        ValueError: if `period` is below 1.

    >>> import tempfile
    >>> from metrix.callbacks import fit
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     writer = JSONLinesWriter(Path(folder, "log.jsonl"))
    ...     history = fit(tuple, [([0, 1], [0, 0])], "accuracy", callbacks=writer)
    ...     json.loads(writer.path.read_text())["values"]
    {'accuracy': 0.5}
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
    Characters that MLflow refuses in a name are replaced: "custom(<lambda>)" is "custom_lambda".
    Where that would make names alike, they are spelled out: ">50K" is "greater-than_sign_50K".

    Args:
        function: `wandb.log`, `mlflow.log_metrics`, or any other.
        period: the batches between two windows.
        auto_reset: whether each of those starts a new window.
        initial_step: for a resumed run, the batches in the epochs before the one that it resumes.

    Raises:
        TypeError: if `function` can't be called.
        ValueError: if `period` is below 1, or `initial_step` below 0.

    >>> from metrix.callbacks import fit
    >>> history = fit(tuple, [([0, 1], [0, 0])] * 3, "accuracy", callbacks=LogTo(print))
    {'train/accuracy': 0.5} 3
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
        # `wandb.init` replaces `wandb.log`, which until then is a placeholder that raises.
        is_wandb = function is getattr(sys.modules.get("wandb"), "log", None)
        self.function = _log_to_wandb if is_wandb else function
        self._step = checks.whole("initial_step", initial_step, least=0)
        self._last_batch = -1

    def __call__(self, param: BatchEndParam) -> None:
        # Some loops count `nbatch` on through the epochs; for the rest, it starts again.
        is_restart = param.nbatch <= self._last_batch
        self._step += int(param.nbatch) - (-1 if is_restart else self._last_batch)
        self._last_batch = int(param.nbatch)
        super().__call__(param)

    def _write(self, param: BatchEndParam, scope: str, values: Values) -> None:
        numbers = _renamed(scalars(param.eval_metric, values))
        self.function({f"{scope}/{name}": x for name, x in numbers.items()}, self._step)


def _log_to_wandb(values: dict[str, float], step: int) -> None:
    sys.modules["wandb"].log(values, step)


def _renamed(numbers: dict[str, float]) -> dict[str, float]:
    """The numbers under distinct names that MLflow takes. Those that it takes already are kept."""
    cleaned = {name: _cleaned(name) for name in numbers}
    counts = collections.Counter(cleaned.values())
    old_names: dict[str, str] = {}
    for name, key in cleaned.items():
        if key != name and counts[key] > 1:
            key = _cleaned(re.sub(r"[^\w/-]", _spelled_out, name))
        if key in old_names:
            raise ValueError(
                f"{old_names[key]!r} and {name!r} would both be logged as {key!r}; rename one"
            )
        old_names[key] = name
    return {key: numbers[name] for key, name in old_names.items()}


def _cleaned(name: str) -> str:
    if len(name) > _MAX_NAME_LENGTH:  # The end tells an array's elements apart.
        name = name[: _MAX_NAME_LENGTH // 2] + name[-_MAX_NAME_LENGTH // 2 :]
    parts = ("_".join(filter(None, re.split(_REFUSED, part))) for part in name.split("/"))
    # A name is also a path, so no part of it may be empty, "." or "..".
    return "/".join(part if part.strip(". ") else "_" for part in parts)


def _spelled_out(character: re.Match[str]) -> str:
    """Its name in Unicode, in brackets that `_cleaned` turns into separators."""
    words = unicodedata.name(character[0], f"u{ord(character[0]):04x}")
    return f"({words.lower().replace(' ', '_')})"


def _finite_or_none(value: Value) -> object:
    array = np.asarray(value)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()


def _ends_in_mid_line(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"

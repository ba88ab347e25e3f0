"""A progress bar with live values."""

import math
import shutil
from time import perf_counter
from typing import Any

import numpy as np

from metrix._util import checks
from metrix._util.extras import require
from metrix._util.processes import is_first_process
from metrix.callbacks._values import BatchEndParam, entries, epoch_values

_SECONDS_BETWEEN_DRAWS = 0.5
_LAYOUT = "{desc} {percentage:3.0f}%|{bar:WIDTH}| {n_fmt}/{total_fmt} {remaining}{postfix}"
_ROOM_FOR_COUNTS, _LEAST_WIDTH = 40, 10


class ProgressBar:
    """A tqdm bar for each epoch, with the epoch's values so far, on process 0's standard error.

    It reads the metric only when it draws: twice a second, and at the end.

    Args:
        total: the batches in an epoch.
        length: the most characters that the bar itself takes. It shrinks to leave the values room.

    Raises:
        ImportError: if tqdm, which the `progress` extra brings, is not installed.
        ValueError: if `total` or `length` is below 1.

    >>> from metrix.callbacks import fit
    >>> fit(tuple, [([0, 1], [0, 1])] * 3, "accuracy", callbacks=ProgressBar(total=3))
    [{'train': {'accuracy': 1.0}}]
    """

    def __init__(self, total: int, length: int = 80) -> None:
        self.total = checks.whole("total", total, least=1)
        self.length = checks.whole("length", length, least=1)
        self._tqdm = require("tqdm", extra="progress").tqdm
        self._bar: Any = None
        self._last = (-1, -1)
        self._drawn_at = -math.inf

    def __call__(self, param: BatchEndParam) -> None:
        if not is_first_process():
            return
        if param.epoch != self._last[0] or param.nbatch <= self._last[1]:
            self.close()
            self._bar = self._tqdm(
                desc=f"Epoch[{param.epoch}]",
                total=self.total,
                initial=min(param.nbatch + 1, self.total),
                bar_format=self._layout(""),
            )
            self._drawn_at = perf_counter()
        self._last = param.epoch, param.nbatch
        if param.nbatch + 1 >= self.total:
            self.epoch_end(param)
        elif self._bar is not None and perf_counter() - self._drawn_at >= _SECONDS_BETWEEN_DRAWS:
            self._draw(param)

    def epoch_end(self, param: BatchEndParam, split: str = "train") -> None:
        """Finish the bar of an epoch that ended before `total` batches."""
        if self._bar is not None:
            self._draw(param)
        self.close()

    def close(self) -> None:
        """Stop drawing the bar, and leave its last state on the screen."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _draw(self, param: BatchEndParam) -> None:
        numbers = {name: x for name, x in epoch_values(param).items() if not np.ndim(x)}
        text = " ".join(entries(param.eval_metric, numbers, ".4g"))
        self._bar.n = min(param.nbatch + 1, self.total)
        self._bar.bar_format = self._layout(text)
        self._bar.set_postfix_str(text)
        self._drawn_at = perf_counter()

    def _layout(self, text: str) -> str:
        room = shutil.get_terminal_size().columns - _ROOM_FOR_COUNTS - len(text)
        return _LAYOUT.replace("WIDTH", str(min(self.length, max(room, _LEAST_WIDTH))))

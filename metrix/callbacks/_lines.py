"""Puts values into log lines."""

import contextlib
import logging
import sys

import numpy as np

from metrix._util.text import printable
from metrix.callbacks._values import Values, scalars

_MAX_ELEMENTS = 100

_logger = logging.getLogger("metrix")


def log(message: str, *args: object) -> None:
    if not _logger.isEnabledFor(logging.INFO):
        return
    if not _logger.hasHandlers():
        logging.basicConfig()  # As `logging.info` does, for scripts that only set the level.
    tqdm = sys.modules.get("tqdm")
    # A progress bar is wiped before the line, and drawn again below it.
    with tqdm.tqdm.external_write_mode(sys.stderr) if tqdm else contextlib.nullcontext():
        _logger.info(message, *args)


def log_epoch(epoch: int, split: str, values: Values) -> None:
    for entry in entries(values):
        log("Epoch[%d] %s-%s", epoch, split.capitalize(), entry)


def entries(values: Values, spec: str = "f") -> list[str]:
    """Each number as `name=value`. An array too large for a line gives only its shape."""
    found = []
    for name, value in values.items():
        if np.size(value) > _MAX_ELEMENTS:
            found.append(f"{name}=<array of shape {np.shape(value)}>")
        else:
            found += [f"{key}={number:{spec}}" for key, number in scalars(name, value)]
    # A tab or a line break in a name must not pass for the end of a field or a line.
    return list(map(printable, found))

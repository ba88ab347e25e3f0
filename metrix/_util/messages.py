"""Warnings that point at the caller's line, and other libraries' errors in one line."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from metrix._util.extras import MissingExtraError

_PACKAGE = Path(__file__).parents[1]


def warn(message: str) -> None:
    """Issue a `RuntimeWarning` at the line that called into metrix."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _PACKAGE in Path(frame.f_code.co_filename).parents:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn a runtime's errors, which share no base class, into `ValueError`."""
    try:
        yield
    except (MemoryError, MissingExtraError):
        raise
    except Exception as error:
        raise ValueError(f"{what}: {' '.join(str(error).split())}") from error

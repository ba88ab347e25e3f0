"""Warnings that point at the caller's line."""

import sys
import warnings
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def warn(message: str) -> None:
    """Issue a `RuntimeWarning` at the line that called into metrix."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _PACKAGE in Path(frame.f_code.co_filename).parents:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)

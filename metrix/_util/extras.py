"""Imports an optional dependency when it is first used."""

import importlib
from typing import Any


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def require(module: str, *, extra: str) -> Any:
    """Import `module`, or say in one line which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed; in metrix's folder, run: "
            f'pip install ".[{extra}]"'
        ) from None

"""Tells whether two metrics compute the same thing."""

from typing import Any

import numpy as np

from metrix._core.base import EvalMetric

_LABELS = {"name", "default_name", "output_names", "label_names", "on_invalid", "_on_invalid"}


def describe(value: Any) -> str:
    """A metric's class and the arguments that bear on its state, the same in every process."""
    if isinstance(value, EvalMetric):
        given = {k: v for k, v in value._arguments.items() if k not in _LABELS and v is not None}
        listed = ", ".join(f"{name}={describe(given[name])}" for name in sorted(given))
        return f"{type(value).__name__}({listed})"
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str | int | float | None):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


def key(value: Any) -> Any:
    """Equal only for metrics whose attributes are all equal, so they can share programs."""
    if isinstance(value, EvalMetric):
        attributes = vars(value).keys() - _LABELS - {"_arguments", "_ledger", "_feed", "_global"}
        return type(value), tuple((name, key(vars(value)[name])) for name in sorted(attributes))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(key, value))
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value

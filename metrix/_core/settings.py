"""Tells whether two metrics compute the same thing."""

import functools
import inspect
from typing import Any

import numpy as np

from metrix._core.base import EvalMetric
from metrix.inputs import Classes

LABELS = {"name", "default_name", "output_names", "label_names", "on_invalid", "_on_invalid"}


def describe(value: Any) -> str:
    """A metric's class and the arguments that bear on its state, the same in every process.

    Checkpoints store it. Defaults are left out, so that a new argument doesn't change it.
    """
    if isinstance(value, EvalMetric):
        defaults = _defaults(type(value))
        is_ours = type(value).__module__.startswith("metrix.")
        given = {k: describe(v) for k, v in sorted(value._arguments.items()) if k not in LABELS}
        if is_ours and "average" in given:  # What "auto" came to, so that it equals that.
            given["average"] = describe(vars(value).get("average", value._arguments["average"]))
        listed = ", ".join(f"{k}={v}" for k, v in given.items() if v != defaults.get(k, "None"))
        return f"{'' if is_ours else 'custom '}{type(value).__name__}({listed})"
    if isinstance(value, functools.partial):
        return f"{describe(value.func)}{describe([*value.args, *sorted(value.keywords.items())])}"
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str | int | float | None):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


def _defaults(cls: type) -> dict[str, str]:
    parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    own = {each.name: describe(each.default) for each in parameters}
    return {name: describe(default) for name, default in vars(Classes()).items()} | own


def key(value: Any) -> Any:
    """Equal only for metrics whose attributes are all equal, so they can share programs."""
    if isinstance(value, EvalMetric):
        attributes = vars(value).keys() - LABELS - {"_arguments", "_ledger", "_feed", "_global"}
        return type(value), tuple((name, key(vars(value)[name])) for name in sorted(attributes))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(key, value))
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value

"""The state of a metric in MXNet's style, which is whatever attributes it has, as JSON."""

from typing import Any

import numpy as np

from metrix._core.base import EvalMetric
from metrix._core.convert import as_array
from metrix._core.wide_total import WideTotal

_NOT_STATE = {"_lock", "_arguments", "name", "output_names", "label_names"}
# `EvalMetric`'s own tuples of totals and their lengths. Files hold them under these names.
_TOTALS = {"_global": 2, "_closed": 2, "_shared": 4}
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def encode(metric: EvalMetric) -> dict[str, Any]:
    encoded = {}
    with metric._lock:
        for name, value in vars(metric).items():
            is_argument = any(value is argument for argument in metric._arguments.values())
            if name in _NOT_STATE or callable(value):
                continue
            try:
                encoded[name] = _encoded(value)
            except TypeError as error:
                if not is_argument:
                    raise TypeError(
                        f"{metric.name} cannot be saved: its attribute {name} holds {error}; keep "
                        "its state in numbers, strings, arrays, lists and dicts"
                    ) from None
    return encoded


def decode(entry: dict[str, Any]) -> dict[str, Any]:
    stored = entry["attributes"].items()
    attributes = {name: _decoded(value) for name, value in stored if name not in _NOT_STATE}
    totals = [attributes.get("sum_metric", 0), attributes.get("num_inst", 0)]
    for name, length in _TOTALS.items():
        if (more := attributes.get(name)) is not None:
            if len(more) != length:
                raise ValueError(f"{name} is {more!r}")
            totals += more
    if any(isinstance(total, str) for total in totals):
        raise ValueError("a total is text")
    return attributes


def assign(metric: EvalMetric, attributes: dict[str, Any]) -> None:
    with metric._lock:
        metric.reset()
        vars(metric).update(attributes)
        if isinstance(metric.sum_metric, float):
            metric.sum_metric = WideTotal(metric.sum_metric)


def _encoded(value: Any) -> Any:
    if hasattr(value, "shape"):
        array = np.asarray(as_array(value, "an array that"))
        if array.dtype.kind in "biuf":
            return {"array": array.ravel().tolist(), "type": array.dtype.name, "shape": array.shape}
    elif isinstance(value, str | int | float | None):
        return value
    elif type(value) is dict:
        return {"dict": [[_encoded(key), _encoded(each)] for key, each in value.items()]}
    elif type(value) in _CONTAINERS.values():
        return {type(value).__name__: list(map(_encoded, value))}
    raise TypeError(f"a {type(value).__name__}")


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "array" in value:
        if np.dtype(value["type"]).kind not in "biuf":
            raise ValueError(f"an array of {value['type']}")
        return np.array(value["array"], value["type"]).reshape(value["shape"])[()]
    ((kind, items),) = value.items()
    if kind == "dict":
        return {_decoded(key): _decoded(each) for key, each in items}
    return _CONTAINERS[kind](map(_decoded, items))

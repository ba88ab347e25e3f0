"""The state of a metric in MXNet's style, which is whatever attributes it has, as JSON."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from metrix._core import arguments, subclassing
from metrix._core.checkpoints.contents import Contents
from metrix._core.totals import WideTotal
from metrix._engine.convert import as_array
from metrix._engine.store import Transaction

_NOT_STATE = {"_metrix_lock", "_arguments", "_metrix_code", "_after_reset"}
_NOT_STATE |= {"name", "output_names", "label_names"}
# `EvalMetric`'s own tuples of totals and their lengths. Files hold them under these names.
_TOTALS = {"_global": 2, "_closed": 2, "_shared": 4}
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


class AttributeHolder:
    """The `Holder` of a user's subclass of `EvalMetric`."""

    def __init__(self, metric: Any) -> None:
        self._metric, self.kind = metric, arguments.describe(metric)
        self.shared = metric._metrix_lock

    def capture(self, prefix: str, keep_empty: bool) -> Contents:
        encoded = {}
        for name, value in subclassing.without_locks(vars(self._metric)).items():
            if name in _NOT_STATE or callable(value) or isinstance(value, subclassing.NewLock):
                continue
            try:
                encoded[name] = _encoded(value)
            except TypeError as error:
                if not any(value is argument for argument in self._metric._arguments.values()):
                    raise TypeError(
                        f"{self._metric.name} cannot be saved: its attribute {name} holds {error}; "
                        "keep its state in numbers, strings, arrays, lists and dicts"
                    ) from None
        return Contents({"kind": self.kind, "attributes": encoded}, {})

    def check(self, prefix: str, stored: Contents) -> Callable[[Transaction], None]:
        entries = stored.header["attributes"].items()
        attributes = {name: _decoded(value) for name, value in entries if name not in _NOT_STATE}
        totals = [attributes.get("sum_metric", 0), attributes.get("num_inst", 0)]
        for name, length in _TOTALS.items():
            if (more := attributes.get(name)) is not None:
                if len(more) != length:
                    raise ValueError(f"{name} is {more!r}")
                totals += more
        if any(isinstance(total, str) for total in totals):
            raise ValueError("a total is text")
        return functools.partial(_assign, self._metric, attributes)


@subclassing.all_or_nothing
def _assign(metric: Any, attributes: dict[str, object], _: Transaction) -> None:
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

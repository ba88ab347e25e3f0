"""Makes a metric from any description of one."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from metrix._core import registry
from metrix._core.base import EvalMetric

_NAMES = ("name", "output_names", "label_names")


def create(metric: Any = None, /, *args: Any, **kwargs: Any) -> EvalMetric:
    """Make a metric.

    Args:
        metric: a registered name in any letter case, a class, an instance (returned as it is), a
            list of any of these (a composite), what `get_config` returns, that as JSON, the JSON
            `[name, kwargs]`, or a function for `CustomMetric`.
        *args: for the constructor; with a list, for each member's.
        **kwargs: likewise.
    """
    if metric is None and "metric" in kwargs:  # As from `create(**config)`.
        given = kwargs.pop("metric")
        return _from_config({"metric": given, **kwargs}) if kwargs else create(given)
    if isinstance(metric, EvalMetric):
        if args or kwargs:
            raise TypeError(f"{metric!r} is already made, so it cannot take {args or kwargs}")
        return metric
    if isinstance(metric, type) and issubclass(metric, EvalMetric):
        return metric(*args, **kwargs)
    if isinstance(metric, list | tuple):
        return create("composite", [create(member, *args, **kwargs) for member in metric])
    if isinstance(metric, Mapping):
        return _from_config({**metric, **kwargs}, *args)
    if isinstance(metric, str) and metric.lstrip().startswith(("{", "[")):
        return create(_from_json(metric), *args, **kwargs)
    if isinstance(metric, str):
        cls, implied = registry.find(metric)
        return cls(*args, **implied, **kwargs)
    if callable(metric) and not isinstance(metric, type):
        return create("custommetric", metric, *args, **kwargs)
    raise TypeError(
        "a metric is given as a name, an EvalMetric or its class, a list, a config or a function; "
        f"got {metric!r}"
    )


def _from_json(text: str) -> Any:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{text!r} looks like a metric's JSON, but isn't valid: {error}") from None
    match parsed:
        case [str(name), dict(arguments)] if "metric" not in arguments:
            return {"metric": name, **arguments}
    return parsed


def _from_config(config: dict[str, Any], *args: Any) -> EvalMetric:
    if not isinstance(name := config.pop("metric", None), str):
        raise ValueError(f'a config names its class under "metric"; got the keys {list(config)}')
    cls, implied = registry.find(name)
    if "wrapped" in config:  # The key "metric" is taken, so an inner metric goes by this one.
        config["metric"] = config.pop("wrapped")
    # Every config has the three names, but a subclass's constructor need not take them.
    parameters = inspect.signature(cls.__init__).parameters
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    later = {n: config.pop(n) for n in _NAMES if n in config and not (is_open or n in parameters)}
    metric = cls(*args, **implied, **config)
    if not isinstance(later.get("name", ""), str | list | tuple):
        raise TypeError(f"name must be a string; got {later['name']!r}")
    vars(metric).update(later)
    return metric

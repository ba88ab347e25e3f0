"""Makes a metric from any description of one, and keeps the names that classes are found by."""

import difflib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from metrix._core.base import EvalMetric
from metrix._core.option_docs import documented

Class = TypeVar("Class", bound=type[EvalMetric])

MetricLike: TypeAlias = (
    str | EvalMetric | Mapping[str, Any] | Sequence[Any] | Callable[..., Any] | type[EvalMetric]
)


_classes: dict[str, type[EvalMetric]] = {}


def create(metric: MetricLike | None = None, /, *args: Any, **kwargs: Any) -> EvalMetric:
    """Make a metric from any description of one.

    >>> create("top_k_accuracy_5").name
    'top_k_accuracy_5'
    >>> create(["acc", "ce"], from_logits=True).get()[0]
    ['accuracy', 'cross-entropy']

    Args:
        metric: a registered name in any letter case, a class, an instance (returned as it is), a
            list of any of these (a composite), what `get_config` returns, that as JSON, the JSON
            `[name, kwargs]`, or a function for `CustomMetric`.
        *args: for the constructor; with a list, for each member's.
        **kwargs: likewise.

    Returns:
        The metric.

    Raises:
        ValueError: if no metric has that name. The message suggests the nearest.
        TypeError: if the description or an argument is of the wrong kind.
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
        cls, implied = find(metric)
        return cls(*args, **implied, **kwargs)
    if callable(metric) and not isinstance(metric, type):
        return create("custommetric", metric, *args, **kwargs)
    raise TypeError(
        "a metric is given as a name, an EvalMetric or its class, a list, a config or a function; "
        f"got {metric!r}"
    )


def register(cls: Class) -> Class:
    """A class decorator that lets `create` and `load` find a metric by its name.

    >>> @register
    ... class Doubled(EvalMetric):
    ...     pass
    >>> create("doubled", "twice")
    <Doubled 'twice'>

    Args:
        cls: the class. It is found by its own name and its `default_name`, in any letter case.

    Returns:
        The same class.

    Raises:
        TypeError: if it is no subclass of `EvalMetric`.
    """
    return alias(*filter(None, [getattr(cls, "__name__", ""), vars(cls).get("default_name")]))(cls)


def alias(*names: str) -> Callable[[Class], Class]:
    """Make a class decorator that lets `create` find a metric by other names.

    >>> @alias("x2")
    ... class Doubled(EvalMetric):
    ...     pass
    >>> create("X2", "twice")
    <Doubled 'twice'>

    Args:
        *names: the names, in any letter case. A name belongs to the last class that asks for it.

    Returns:
        The decorator.

    Raises:
        TypeError: if a name is no string, or the class is no subclass of `EvalMetric`.
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError('alias takes names, as in @metrix.alias("short")')

    def decorate(cls: Class) -> Class:
        if not (isinstance(cls, type) and issubclass(cls, EvalMetric)):
            raise TypeError(f"only a subclass of metrix.EvalMetric can be registered; got {cls!r}")
        _classes.update(dict.fromkeys(map(str.lower, names), cls))
        return cls

    return decorate


def built_in(*aliases: str) -> Callable[[Class], Class]:
    """Make a class decorator that registers and documents one of metrix's own metrics."""

    def decorate(cls: Class) -> Class:
        cls._is_built_in = True
        return register(alias(*aliases)(documented(cls)))

    return decorate


def classes() -> list[type[EvalMetric]]:
    return list(dict.fromkeys(_classes.values()))


def find(name: str) -> tuple[type[EvalMetric], dict[str, Any]]:
    """The class with this name, and the arguments that the name of a variant implies."""
    wanted = re.sub(r"^top[-_]?(?=\d+$)", "top_k_accuracy_", name.strip().lower())
    before, at, k = wanted.partition("@")  # Papers write "NDCG@10" and "recall@10".
    if at:
        wanted = f"{before}_at_{k}" if f"{before}_at" in _classes else f"{before}_{k}"
    if wanted in _classes:
        return _classes[wanted], {}
    stem = max((key for key in _classes if wanted.startswith(f"{key}_")), key=len, default="")
    options = getattr(_classes.get(stem), "_variant_options", ())
    words = wanted.removeprefix(f"{stem}_").replace("per_class", "").split("_")
    if len(words) <= len(options):
        return _classes[stem], dict(zip(options, map(_argument, words), strict=False))
    near = difflib.get_close_matches(wanted, _classes)
    hint = f"did you mean {' or '.join(map(repr, near))}?" if near else f"try {sorted(_classes)}"
    raise ValueError(f"no metric is registered as {name!r}; {hint}")


def _argument(word: str) -> float | str | None:
    try:
        return int(word) if word.isdecimal() else float(word)
    except ValueError:
        return word or None


def _from_json(text: str) -> Any:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{text!r} looks like a metric's JSON, but isn't valid: {error}") from None
    match parsed:
        case [str(name), dict(given)] if "metric" not in given:
            return {"metric": name, **given}
    return parsed


def _from_config(config: dict[str, Any], *args: object) -> EvalMetric:
    if not isinstance(name := config.pop("metric", None), str):
        raise ValueError(f'a config names its class under "metric"; got the keys {list(config)}')
    cls, implied = find(name)
    return cls._from_config(config | implied, *args)

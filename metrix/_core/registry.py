"""The names by which `create` finds metric classes."""

import difflib
from collections.abc import Callable
from typing import Any, TypeVar

from metrix._core.base import EvalMetric

Class = TypeVar("Class", bound=type[EvalMetric])

_classes: dict[str, type[EvalMetric]] = {}


def register(cls: Class) -> Class:
    """Class decorator: let `create` find the class by its name and its `default_name`."""
    return alias(*filter(None, [getattr(cls, "__name__", ""), vars(cls).get("default_name")]))(cls)


def alias(*names: str) -> Callable[[Class], Class]:
    """Class decorator: let `create` find the class by these names too. The last to ask has one."""
    if not all(isinstance(name, str) for name in names):
        raise TypeError('alias takes names, as in @metrix.alias("short")')

    def decorate(cls: Class) -> Class:
        if not (isinstance(cls, type) and issubclass(cls, EvalMetric)):
            raise TypeError(f"only a subclass of metrix.EvalMetric can be registered; got {cls!r}")
        _classes.update(dict.fromkeys(map(str.lower, names), cls))
        return cls

    return decorate


def classes() -> list[type[EvalMetric]]:
    return list(dict.fromkeys(_classes.values()))


def find(name: str) -> tuple[type[EvalMetric], dict[str, Any]]:
    """The class with this name, and the arguments that the name of a variant implies."""
    wanted = name.strip().lower()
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


def _argument(word: str) -> Any:
    try:
        return int(word) if word.isdecimal() else float(word)
    except ValueError:
        return word or None

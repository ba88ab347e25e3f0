"""Checks and records a metric's constructor arguments, and tells whether two metrics are alike."""

import functools
import inspect
import typing
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeGuard

import numpy as np

from metrix._core import code
from metrix.inputs import Classes

# These say how a metric is named and read, and have no bearing on its state.
NOT_SETTINGS = {"name", "default_name", "output_names", "label_names", "on_invalid", "_on_invalid"}
NOT_SETTINGS |= {"_collection_key", "_extra_keys"}

_signature = functools.cache(inspect.signature)


class Configured(Protocol):
    """A metric, as far as this module needs to know one."""

    def _state_arguments(self) -> dict[str, object]: ...
    def _settings(self) -> dict[str, object]: ...
    def _fixed_attributes(self) -> dict[str, object]: ...


def _is_metric(value: object) -> TypeGuard[Configured]:
    return hasattr(type(value), "_state_arguments")


def recorded(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap an `__init__`, so that the outermost one fills `_arguments` and calls `_built`."""

    @functools.wraps(init)
    def wrapper(self: Any, *args: object, **kwargs: object) -> None:
        bound = _bind(init, self, args, kwargs)
        if "_arguments" in vars(self):
            init(self, *args, **kwargs)
            return
        self._arguments = {}
        init(self, *args, **kwargs)
        for name, value in list(bound.arguments.items())[1:]:
            kind = bound.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                self._arguments.update(value)
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                self._arguments.setdefault(name, value)
        self._metrix_code = "".join(_code_in(list(self._state_arguments().values())))
        self._built()

    return wrapper


@functools.cache
def keywords(function: Callable[..., object]) -> tuple[str, ...] | None:
    """The keywords that a function takes, with a typed `**options` spelled out; None for any."""
    names: list[str] = []
    for each in _signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            names += typing.get_args(each.annotation)[0].__annotations__
        elif each.kind is each.VAR_KEYWORD:
            return None
        elif each.name != "self" and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            names.append(each.name)
    return tuple(names)


def _bind(
    init: Callable[..., None], metric: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> inspect.BoundArguments:
    """Python's own error would name a base class, which the caller has never heard of."""
    title, known = f"{type(metric).__name__}()", keywords(init)
    takes = "" if known is None else f"; it takes the keywords {', '.join(known)}"
    if unknown := [name for name in kwargs if known is not None and name not in known]:
        raise TypeError(f"{title} got an unexpected keyword argument {unknown[0]!r}{takes}")
    try:
        bound = _signature(init).bind(metric, *args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{title}: {error}{takes}") from None
    bound.apply_defaults()
    return bound


def describe(value: object) -> str:
    """A metric's class and the arguments that bear on its state, the same in every process.

    Checkpoints store it. Defaults are left out, so that a new argument doesn't change it.
    """
    if _is_metric(value):
        defaults, given = _defaults(type(value)), sorted(value._state_arguments().items())
        texts = {name: describe(each) for name, each in given if name not in NOT_SETTINGS}
        listed = ", ".join(f"{k}={v}" for k, v in texts.items() if v != defaults.get(k, "None"))
        return f"{'' if is_built_in(value) else 'custom '}{type(value).__name__}({listed})"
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


def identity(metric: Any) -> str:
    """All that must be equal for two metrics' rows to be merged, the same in every process."""
    keys = {"labels": metric.label_names, "preds": metric.output_names, **metric._extra_keys}
    read = [f"{field}={key}" for field, key in keys.items() if key or field in metric._extra_keys]
    on = f" on {', '.join(read)}" if read else ""
    return f"{describe(metric)} named {metric.name!r}{on}{''.join(_code_in(metric))}"


def _code_in(value: object) -> Iterator[str]:
    """What `describe` cannot tell apart: functions of one name, and attributes of a class.

    A metric's functions count as they were when it was made, since using them may change them.
    """
    if _is_metric(value):
        for name, each in value._fixed_attributes().items():
            yield f" with {name}={describe(each)}"
        yield vars(value).get("_metrix_code", "")
    elif isinstance(value, list | tuple):
        yield from (text for each in value for text in _code_in(each))
    elif callable(value):
        yield f" with the code {code.fingerprint(value)}"


def is_built_in(metric: object) -> bool:
    """A user's class may have the name of one of ours, and must not be taken for it in a file."""
    return "_is_built_in" in vars(type(metric))


@functools.cache
def _defaults(cls: type) -> dict[str, str]:
    parameters = _signature(cls.__init__).parameters.values()  # type: ignore[misc]
    own = {each.name: describe(each.default) for each in parameters}
    return {name: describe(default) for name, default in vars(Classes()).items()} | own


def key(value: object) -> Hashable:
    """Equal only for metrics whose settings are all equal, so that they can share programs."""
    if _is_metric(value):
        settings = code.class_attributes(type(value)) | value._settings()
        names = sorted(settings.keys() - NOT_SETTINGS - {"_arguments", "_global"})
        return type(value), *((name, key(settings[name])) for name in names)
    if isinstance(value, list | tuple):
        return type(value), tuple(map(key, value))
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value, callable(value) and code.fingerprint(value)

"""Wrappers that let any subclass of `EvalMetric` keep the protocol without knowing of it."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeAlias

Method: TypeAlias = Callable[..., Any]

_signature = functools.cache(inspect.signature)
# Python would name the base class that an argument reached, which the caller has never heard of.
_CALL_FAULT = re.compile(r"(?:Metric|ClassScore|Ranking)\.__init__\(\) ((got|takes) .*)")


def recording_arguments(init: Method) -> Method:
    """The outermost `__init__` records its arguments, defaults included, and calls `_built`."""

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        is_outermost = "_arguments" not in vars(self)
        if is_outermost:
            self._arguments = {}
        try:
            init(self, *args, **kwargs)
        except TypeError as error:
            if is_outermost and (fault := _CALL_FAULT.match(str(error))):
                hint = "; pass its options by keyword" if fault[2] == "takes" else ""
                raise TypeError(f"{type(self).__name__}() {fault[1]}{hint}") from None
            raise
        if is_outermost:
            bound = _signature(init).bind(self, *args, **kwargs)
            bound.apply_defaults()
            for name, value in list(bound.arguments.items())[1:]:
                kind = bound.signature.parameters[name].kind
                if kind is inspect.Parameter.VAR_KEYWORD:
                    self._arguments.update(value)
                elif kind is not inspect.Parameter.VAR_POSITIONAL:
                    self._arguments.setdefault(name, value)
            self._built()

    return wrapper


def locked(method: Method) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return wrapper


def clearing_closed_totals(reset: Method) -> Method:
    @functools.wraps(reset)
    def wrapper(self: Any) -> None:
        reset(self)
        self._closed = None
        vars(self).pop("_shared", None)

    return locked(wrapper)


def closing_totals(reset_local: Method) -> Method:
    @functools.wraps(reset_local)
    def wrapper(self: Any) -> None:
        totals, shared = self._totals_since_reset(), self._shared
        reset_local(self)
        self._closed, self._shared = totals, (0, 0, *shared[2:])

    return locked(wrapper)

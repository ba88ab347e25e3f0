"""Reads from users' functions and classes what their compiled programs depend on."""

import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import math
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from metrix._engine import tensors

# Functions call others, and in the end whole libraries, so only the nearest are followed.
_MAX_DEPTH = 2
# A larger array is not fetched from its device, and counts by its shape.
_MAX_FETCHED = 2**20


def fingerprint(function: object) -> str:
    """A digest of what a function computes, which is the same in every process.

    It covers the code and the values that it reads now, since all lambdas have one name.
    """
    return hashlib.sha256(repr(_parts(function, _MAX_DEPTH, (), ())).encode()).hexdigest()[:8]


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, str | bytes | int | float | np.generic | None)


def class_attributes(cls: type) -> dict[str, object]:
    """What the user's own classes among a class and its bases define."""
    own = [each for each in reversed(cls.__mro__[:-1]) if not each.__module__.startswith("metrix.")]
    found = {name: value for each in own for name, value in vars(each).items()}
    return {name: found[name] for name in found if not name.startswith(("__", "_abc_"))}


def names_in(
    scopes: Sequence[Mapping[str, object]],
    methods: Iterable[str],
    find: Callable[[types.CodeType], Iterable[str]] = lambda code: code.co_names,
) -> set[str]:
    """The names that `find` gives in some methods of these classes, and in all that those call."""
    waiting = [next((scope[name] for scope in scopes if name in scope), None) for name in methods]
    found: dict[object, list[str]] = {}
    while waiting:
        member: Any = waiting.pop()
        if isinstance(member, property | functools.cached_property):
            member = member.fget if isinstance(member, property) else member.func
        function = inspect.unwrap(member) if inspect.isroutine(member) else None
        if inspect.isfunction(function) and function not in found:
            found[function] = [name for code in _nested(function.__code__) for name in find(code)]
            waiting += [scope.get(name) for scope in scopes for name in found[function]]
            waiting += _captured(function)
    return {name for names in found.values() for name in names}


def attributes_of_self(code: types.CodeType) -> Iterator[str]:
    """The names that follow `self.`, `super().` or `type(self).`."""
    is_own = False
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") and is_own:
            yield each.argval
        if "LOAD" in each.opname:  # Python 3.13 may load two variables at once.
            owner = each.argval[-1] if each.opname.count("FAST") == 2 else each.argval
            is_own = owner in ("self", "super") and "CONST" not in each.opname


def _parts(value: Any, depth: int, read: tuple[str, ...], within: tuple[int, ...]) -> object:
    """A value as nested lists. Of an object's attributes, only those in `read` count."""

    def each_of(values: Iterable[object], depth: int = depth) -> list[object]:
        return [_parts(each, depth, read, (*within, id(value))) for each in values]

    if is_constant(value) or isinstance(value, range | enum.Enum):
        return value
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, np.ndarray | jax.Array) or tensors.is_tensor(value):
        return _digest(value)
    name = getattr(value, "__name__", type(value).__name__)
    if id(value) in within or isinstance(value, type | types.ModuleType):
        return name
    if isinstance(value, list | tuple):
        return each_of(value)
    if isinstance(value, set | frozenset | dict):
        return sorted(each_of(value.items() if isinstance(value, dict) else value), key=repr)
    value = inspect.unwrap(value) if callable(value) else value
    codes = list(_nested(value.__code__)) if inspect.isfunction(value) else []
    own = [(code.co_code, code.co_names, each_of(code.co_consts, 0)) for code in codes]
    read += tuple(name for code in codes for name in code.co_names)
    return name, own, each_of(_captured(value, read), depth - 1) if depth else None


def _digest(array: Any) -> object:
    if not isinstance(array, np.ndarray) and math.prod(array.shape) > _MAX_FETCHED:
        return array.shape
    with contextlib.suppress(TypeError, RuntimeError):  # It is traced, deleted or held elsewhere.
        host = tensors.on_host(array) if tensors.is_tensor(array) else jax.device_get(array)
        host = host.astype(str) if host.dtype == object else host
        return host.shape, str(host.dtype), hashlib.sha256(host.tobytes()).digest()
    return array.shape


def _captured(value: Any, read: tuple[str, ...] = ()) -> Iterator[object]:
    if isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.isfunction(value):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
                yield cell.cell_contents
        for code in _nested(value.__code__):
            loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
            yield from (value.__globals__.get(each.argval) for each in loads)
    elif inspect.ismethod(value):
        yield from (value.__func__, getattr(value.__self__, "__dict__", None))
    elif inspect.isroutine(value):
        yield getattr(value, "__self__", None)
    else:
        found = getattr(value, "__dict__", {})
        yield {name: found[name] for name in found if callable(value) or name in read}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)

"""Reads from users' functions and classes what their compiled programs depend on."""

import contextlib
import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator

import numpy as np

# Functions call others, and in the end whole libraries, so only the nearest are followed.
_MAX_DEPTH = 2


def fingerprint(function: object) -> str:
    """A digest of what a function computes, which is the same in every process.

    It covers the code and the constants that it reads, since all lambdas have one name.
    """
    return hashlib.sha256(repr(list(_parts(function, _MAX_DEPTH))).encode()).hexdigest()[:8]


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, str | bytes | int | float | np.generic | None)


def class_attributes(cls: type) -> dict[str, object]:
    """What the user's own classes among a class and its bases define."""
    own = [each for each in reversed(cls.__mro__[:-1]) if not each.__module__.startswith("metrix.")]
    found = {name: value for each in own for name, value in vars(each).items()}
    return {name: found[name] for name in found if not name.startswith(("__", "_abc_"))}


def names_read_by(cls: type, *methods: str) -> set[str]:
    """The names in these methods, and in the methods and properties of `cls` that they name."""
    found, waiting = set(methods), list(methods)
    while waiting:
        name = waiting.pop()
        for member in (vars(each).get(name) for each in cls.__mro__):
            function = getattr(member, "fget", None) or getattr(member, "func", member)
            if isinstance(function, types.FunctionType):
                codes = _nested(inspect.unwrap(function).__code__)
                new = {each for code in codes for each in code.co_names} - found
                found |= new
                waiting += new
    return found


def _parts(value: object, depth: int) -> Iterator[object]:
    """Lists and dicts are left out, since a function may keep counts or a cache in them."""
    if is_constant(value):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield hashlib.sha256(value.tobytes()).digest()
    elif callable(value):
        function = inspect.unwrap(value)
        yield getattr(function, "__name__", type(function).__name__)
        for code in _nested(function.__code__) if hasattr(function, "__code__") else ():
            yield code.co_code, code.co_names, list(filter(is_constant, code.co_consts))
        for each in _captured(function) if depth else ():
            yield from _parts(each, depth - 1)


def _captured(function: object) -> Iterator[object]:
    if isinstance(function, functools.partial):
        yield from (function.func, *function.args, *function.keywords.values())
    elif isinstance(function, types.MethodType):
        yield from (function.__func__, *getattr(function.__self__, "__dict__", {}).values())
    elif isinstance(function, types.FunctionType):
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
                yield cell.cell_contents
        for code in _nested(function.__code__):
            loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
            yield from (function.__globals__.get(each.argval) for each in loads)
    elif not isinstance(function, type):
        yield from getattr(function, "__dict__", {}).values()


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)

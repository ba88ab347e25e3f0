"""Finds the objects that a callable refers to, through closures, globals and attributes."""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax

Path: TypeAlias = tuple[str, ...]

_MAX_OBJECTS = 100_000
_MAX_MEMBERS = 5_000  # A longer list is taken for a data set.
_OPAQUE = (str, bytes, int, float, type, types.ModuleType, types.NoneType)
# The globals of these libraries' functions never hold a user's weights.
_LIBRARIES = {"jax", "numpy", "flax", "equinox", "keras", "torch"}


def reachable(function: object, wanted: tuple[type, ...]) -> Iterator[tuple[Path, Any]]:
    """Each object of a `wanted` type that `function` can reach, with its shortest path of names."""
    pending: collections.deque[tuple[Path, Any]] = collections.deque([(("model",), function)])
    visited: dict[int, Any] = {}  # It holds the objects, so that no id is used twice.
    while pending and len(visited) < _MAX_OBJECTS:
        path, node = pending.popleft()
        if issubclass(type(node), _OPAQUE) or id(node) in visited:
            continue
        visited[id(node)] = node
        if issubclass(type(node), wanted):  # `isinstance` takes Flax's variables for their arrays.
            yield path, node
            continue
        # Any object may turn up here, and one that can't be looked into is passed over.
        with contextlib.suppress(Exception):
            pending.extend(itertools.islice(_members(path, node), _MAX_MEMBERS))


def _members(path: Path, node: Any) -> Iterator[tuple[Path, Any]]:
    if (wrapped := inspect.getattr_static(node, "__wrapped__", None)) is not None:
        yield path, node.__wrapped__
        if isinstance(wrapped, property):  # The wrapper keeps the same arrays, without their names.
            return
    if isinstance(node, types.FunctionType):
        yield from (((name,), value) for name, value in _variables(node))
    elif isinstance(node, functools.partial):
        yield path, node.func
        yield from (((name,), value) for name, value in node.keywords.items())
        names = itertools.chain(_parameter_names(node.func), itertools.repeat("args"))
        yield from (((name,), value) for name, value in zip(names, node.args, strict=False))
    elif isinstance(node, types.MethodType):
        yield from ((path, node.__self__), (path, node.__func__))
    else:
        yield from (((*path, str(key).lstrip("_")), value) for key, value in _children(node))
        if callable(node):
            yield path, type(node).__call__


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict):
        yield from node.items()
        return
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    keyed = [(keys[0], child) for keys, child in children if keys]
    if keyed and not isinstance(keyed[0][0], jax.tree_util.FlattenedIndexKey):
        yield from ((jax.tree_util.keystr((key,), simple=True), child) for key, child in keyed)
        return
    yield from getattr(node, "__dict__", {}).items()
    yield from enumerate(child for _, child in keyed)


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function closes over, its defaults, and the globals that it names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents
    if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        yield name, parameter.default
    for name in _global_names(function.__code__):
        yield name, function.__globals__.get(name)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def _parameter_names(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []

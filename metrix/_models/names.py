"""Names layers after the paths of their weights in whatever the callable holds."""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from metrix._models.graph import Site

Path: TypeAlias = tuple[str, ...]

_MAX_OBJECTS = 100_000
_MAX_MEMBERS = 5_000  # A longer list is a data set.
_OPAQUE = (str, bytes, int, float, type, types.ModuleType, types.NoneType)
_LIBRARIES = {"jax", "numpy", "flax", "equinox", "keras"}
_WRAPPERS = {"value", "raw_value"}
_WEIGHTS = {"kernel", "weight", "w"}


def name_sites(function: Any, sites: Sequence[Site]) -> None:
    """Give each site a name of its own, such as `encoder.layers.0.query`."""
    held = list(_arrays(function)) if sites else []
    sources = {site.weight.source for site in sites}
    found = {source: _path_of(source.stored, held) for source in sources if source}
    names = _shortened({path for path in found.values() if path})
    unnamed: collections.Counter[str] = collections.Counter()
    taken: set[str] = set()
    for site in sites:
        if site.weight.source and (path := found[site.weight.source]):
            name = ".".join([names[path], *map(str, site.iteration)])
        else:
            name = f"{site.kind}_{unnamed[site.kind]}"
            unnamed[site.kind] += 1
        uses = itertools.chain([name], (f"{name}#{use}" for use in itertools.count(2)))
        site.name = next(each for each in uses if each not in taken)
        taken.add(site.name)


def _shortened(paths: set[Path]) -> dict[Path, str]:
    """Drop what says nothing, so that a name doesn't depend on how the model was wrapped."""
    one_root = len({path[0] for path in paths}) == 1

    def shorten(path: Path) -> str:
        while len(path) > 1 and path[-1] in _WRAPPERS:
            path = path[:-1]
        start = path.index("params") + 1 if "params" in path else int(one_root)
        if start < len(path) and not path[start].isdigit():
            path = path[start:]
        return ".".join(path[:-1] if len(path) > 1 and path[-1] in _WEIGHTS else path)

    short = {path: shorten(path) for path in paths}
    return short if len(set(short.values())) == len(paths) else {p: ".".join(p) for p in paths}


def _path_of(array: Any, held: list[tuple[Path, Any]]) -> Path | None:
    if not isinstance(array, np.ndarray) and isinstance(array, jax.Array):
        return next((path for path, each in held if each is array), None)
    # Before JAX sees a NumPy weight, it may have been sliced, transposed or cast.
    array = np.asarray(array)
    hosted = [(path, each) for path, each in held if isinstance(each, np.ndarray)]
    hosted = [(path, each) for path, each in hosted if each.dtype.kind not in "OSUMm"]
    for matches in (np.shares_memory, _is_copy):
        for path, each in hosted:
            if matches(each, array):
                return path
    return None


def _is_copy(original: Any, array: Any) -> bool:
    if original.size != array.size or np.iscomplexobj(original) != np.iscomplexobj(array):
        return False
    with np.errstate(all="ignore"):
        forms = (form.astype(array.dtype).reshape(array.shape) for form in (original, original.T))
        return any(np.array_equal(form, array) for form in forms)


def _arrays(function: Any) -> Iterator[tuple[Path, Any]]:
    """Each array that `function` can reach, with its shortest path."""
    pending: collections.deque[tuple[Path, Any]] = collections.deque([(("model",), function)])
    visited: dict[int, Any] = {}  # Holds the objects, so that no id is used twice.
    while pending and len(visited) < _MAX_OBJECTS:
        path, node = pending.popleft()
        if isinstance(node, _OPAQUE) or id(node) in visited:
            continue
        visited[id(node)] = node
        if issubclass(type(node), np.ndarray) or _is_jax_array(node):
            yield path, node
            continue
        # Any object may turn up here. One that can't be looked into only costs a layer its name.
        with contextlib.suppress(Exception):
            pending.extend(itertools.islice(_members(path, node), _MAX_MEMBERS))


def _is_jax_array(node: Any) -> bool:
    return isinstance(node, jax.Array) and type(node).__module__.startswith("jax")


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

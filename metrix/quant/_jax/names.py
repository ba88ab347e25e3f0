"""Names layers after the paths of their weights in whatever the callable holds."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._models.base import Forward
from metrix._models.references import Path, reachable
from metrix.quant._jax.graph import Site, Value

_WRAPPERS = {"value", "raw_value"}
_WEIGHTS = {"kernel", "weight", "w"}


def name_sites(function: Forward, sites: Sequence[Site]) -> None:
    """Give each site a name of its own, such as `encoder.layers.0.query`."""
    found = _paths(function, [site.weight.source for site in sites if site.weight.source])
    names = _shortened(set(found.values()))
    unnamed: collections.Counter[str] = collections.Counter()
    taken: set[str] = set()
    for site in sites:
        if site.weight.source and (path := found.get(site.weight.source)):
            name = ".".join([names[path], *map(str, site.iteration)])
        else:
            name = f"{site.kind}_{unnamed[site.kind]}"
            unnamed[site.kind] += 1
        site.name = _unused(name, taken)


def name_arrays(
    function: Forward, values: Sequence[Value], sites: Sequence[Site]
) -> dict[Value, str]:
    """Names for those of the stored arrays that have a path. They differ from the sites' names."""
    weights = [site.weight.source for site in sites if site.weight.source]
    found = _paths(function, [*values, *weights])
    names, taken = _shortened(set(found.values())), {site.name for site in sites}
    return {value: _unused(names[found[value]], taken) for value in values if value in found}


def _unused(name: str, taken: set[str]) -> str:
    """`name`, with a number if it is already taken. The result is added to `taken`."""
    uses = itertools.chain([name], (f"{name}#{use}" for use in itertools.count(2)))
    name = next(each for each in uses if each not in taken)
    taken.add(name)
    return name


def _paths(function: Forward, values: Sequence[Value]) -> dict[Value, Path]:
    held = list(reachable(function, (np.ndarray, jax.Array))) if values else []
    return {value: path for value in set(values) if (path := _path_of(value.stored, held))}


def _shortened(paths: set[Path]) -> dict[Path, str]:
    """Drop parts such as "params" and "kernel", so that wrapping a model keeps its names."""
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


def _is_copy(original: NDArray[Any], array: NDArray[Any]) -> bool:
    if original.size != array.size or np.iscomplexobj(original) != np.iscomplexobj(array):
        return False
    with np.errstate(all="ignore"):
        forms = (form.astype(array.dtype).reshape(array.shape) for form in (original, original.T))
        return any(np.array_equal(form, array) for form in forms)

"""Lets one body of code run on NumPy arrays, which compiles nothing, and on JAX's.

`xp.where(...)` is NumPy's function if no argument is a JAX array, and JAX's otherwise. To make an
array from nothing, call `namespace(like).arange(...)`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._util.typing import AnyArray, PyTree

T = TypeVar("T")


def is_on_host(*trees: PyTree) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees))


def namespace(*trees: PyTree) -> Any:
    return np if is_on_host(trees) else jnp


class _EitherNamespace:
    def __getattr__(self, name: str) -> Callable[..., AnyArray]:
        on_host, on_device = getattr(np, name), getattr(jnp, name)

        def either(*args: Any, **kwargs: Any) -> AnyArray:
            return (on_host if is_on_host(args) else on_device)(*args, **kwargs)

        setattr(self, name, either)
        return either


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _EitherNamespace()


def bitcast(x: AnyArray, dtype: Any) -> Array:
    """The same bits in another type. A narrower type adds a last axis, and a wider one drops it."""
    if not is_on_host(x):
        return lax.bitcast_convert_type(x, dtype)
    x, size = np.asarray(x, order="C"), np.dtype(dtype).itemsize
    cast: AnyArray = (x[..., None] if size < x.itemsize else x).view(dtype)
    return cast[..., 0] if size > x.itemsize else cast  # type: ignore[no-any-return]


def indices_along(x: AnyArray, axis: int) -> Array:
    """Each entry's index along an axis, as int32."""
    if not is_on_host(x):
        return lax.broadcasted_iota(np.int32, x.shape, axis)
    found: AnyArray = np.indices(x.shape, np.int32, sparse=True)[axis]
    return xp.broadcast_to(found, x.shape)


def picked(x: AnyArray, index: AnyArray, axis: int) -> Array:
    """`take_along_axis` for indices that are known to be in range."""
    if is_on_host(x, index):
        return xp.take_along_axis(x, index, axis)
    return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds")


def searchsorted(edges: AnyArray, x: AnyArray) -> Array:
    if is_on_host(x):
        return xp.searchsorted(edges, x).astype(np.int32)
    return jnp.searchsorted(edges, x, method="scan_unrolled")  # This one needs no loop.


def running_max(x: AnyArray, axis: int) -> Array:
    return xp.asarray(np.maximum.accumulate(x, axis)) if is_on_host(x) else lax.cummax(x, axis)


def highest(x: AnyArray, count: int) -> Array:
    """The highest floats along the last axis, in falling order."""
    return -xp.sort(-x)[..., :count] if is_on_host(x) else lax.top_k(x, count)[0]


def cond(flag: AnyArray, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if is_on_host(flag):
        return if_true() if flag else if_false()
    result: T = lax.cond(flag, if_true, if_false)
    return result


def scattered(
    table: AnyArray, index: AnyArray, values: AnyArray, how: Literal["set", "add", "min", "max"]
) -> Array:
    """A copy of a table with values put into its rows. An index past the end is dropped."""
    if not is_on_host(table, index, values):
        table = getattr(jnp.asarray(table).at[index], how)(values, mode="drop")
        return jnp.asarray(table)
    spare, index = np.concatenate([table, table[:1]]), np.minimum(index, len(table))
    if how == "set":
        spare[index] = values
    else:
        {"add": np.add, "min": np.minimum, "max": np.maximum}[how].at(spare, index, values)
    return xp.asarray(spare[:-1])

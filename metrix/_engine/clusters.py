"""Gives every example of a batch an int32 id, which is the same for examples that belong together.

The ids that the caller names become numbers from 0 up, the same on every device and in every
process. Without those, the examples are numbered, and each has its number inverted.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

from metrix._engine.convert import from_torch
from metrix._util.trees import are_batches
from metrix._util.typing import AnyArray, ArrayLike, HostArray, Shape

_MODULUS = 2**31 - 1


def cluster_ids(given: ArrayLike) -> ArrayLike:
    """Integers or strings as such numbers.

    Raises:
        ValueError: if an id is missing, or is neither an integer nor a string.
    """
    if given is None or are_batches(given):
        return given and list(map(cluster_ids, given))
    if isinstance(given, jax.Array) and jnp.issubdtype(given.dtype, jnp.integer):
        return (given.astype(f"{given.dtype.kind}{max(given.itemsize, 4)}") % _MODULUS).astype("i4")
    if isinstance(given, jax.core.Tracer):
        raise ValueError(f"cluster ids must be integers inside jit; got {given.dtype}")
    ids = np.asarray(
        from_torch(given, "cluster"), object if isinstance(given, list | tuple) else None
    )
    if ids.dtype.kind in "iu":
        return np.asarray(ids.astype(f"{ids.dtype.kind}8") % _MODULUS).astype(np.int32)
    return np.array(list(map(_number, ids.ravel().tolist())), np.int32).reshape(ids.shape)


def _number(name: object) -> int:
    name = name.item() if hasattr(name, "item") else name
    if isinstance(name, str | bytes):
        return (
            zlib.crc32(name.encode(errors="surrogatepass") if isinstance(name, str) else name)
            % _MODULUS
        )
    if isinstance(name, int) or (isinstance(name, float) and name.is_integer()):
        return int(name) % _MODULUS
    raise ValueError(
        f"cluster ids must be integers or strings, one for each example; got {name!r:.60}. Give an "
        "example that belongs with no other an id of its own"
    )


def numbered(first: int, rows: Shape) -> HostArray:
    """The ids of the examples along the first axis of these rows, which follow `first` others."""
    return ~((first + np.arange(rows[0] if rows else 1)) % _MODULUS).astype(np.int32)


def continued(ids: AnyArray, sums: AnyArray) -> AnyArray:
    """Examples numbered from 0, with numbers that a state with these `sums` has not given out."""
    words = jax.lax.bitcast_convert_type(sums, jnp.uint32).sum(dtype=jnp.uint32)
    first = (words * np.uint32(0x9E3779B1) >> 2).astype(jnp.int32)
    return jnp.where(ids < 0, ids - first, ids)

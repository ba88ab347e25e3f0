"""Reduces rows that may lie on several devices, with few messages between them.

XLA partitions a reduction of several operands by gathering each one apart. So each device reduces
its own rows first. The results then cross as sums in float64, which XLA joins into one all-reduce.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels.limbs import in_float64
from metrix._util.typing import PyTree


def devices(tree: PyTree) -> int:
    """Over how many devices the compiler may have spread these arrays."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, Array))
    return max((math.prod(m.shape[axis] for axis in m.auto_axes) for m in meshes), default=1)


def count(rows: PyTree) -> int:
    """A number of equal runs of rows such that none spans devices, however the rows are sharded."""
    return math.gcd(devices(rows), len(jax.tree.leaves(rows)[0]) or 1)


@in_float64
def summed(function: Callable[[list[Array]], list[Array]], rows: list[Array]) -> list[Array]:
    """The sums that `function` takes over rows of one shape."""
    if count(rows) == 1:
        return function(rows)
    parts = _of_each(function, rows)
    totals = jnp.stack(parts, axis=1, dtype=np.float64).sum(axis=0)
    # A float32 may hold one shard's count, but not that of all.
    return [
        total.astype(x.dtype) if x.dtype == np.int32 else total
        for total, x in zip(totals, rows, strict=True)
    ]


@in_float64
def selected(function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """What `function` selects from rows. It must find the same again among each shard's choice."""
    if count(rows) == 1:
        return function(rows)
    return function(jax.tree.map(_on_every_device, _of_each(function, rows)))


def _of_each(function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    size = count(rows)
    split = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), rows)
    return jax.vmap(function)(split)


def _on_every_device(x: Array) -> Array:
    """Each shard's entry, as a sum to which the others add zeros."""
    is_own = jnp.eye(len(x), dtype=bool).reshape(len(x), len(x), *[1] * (x.ndim - 1))
    exact = x if x.dtype.itemsize == 8 else x.astype(np.float64)
    return jnp.where(is_own, exact[:, None], 0).sum(axis=0).astype(x.dtype)

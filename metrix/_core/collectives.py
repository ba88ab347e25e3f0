"""Merges states across the devices of a mapped axis."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from metrix._core.state import State


def all_reduce(state: State, axis_name: Hashable) -> State:
    """The merger of every device's state, on every device.

    A sum over devices would round. So states are merged in pairs, towards the first device, and
    the only sum is of its result and zeros.
    """
    size, index = lax.axis_size(axis_name), lax.axis_index(axis_name)
    step = 1
    while step < size:
        pairs = [(to + step, to) for to in range(0, size - step, 2 * step)]
        merged = state.merge(lax.ppermute(state, axis_name, pairs))
        receives = (index % (2 * step) == 0) & (index + step < size)
        state = jax.tree.map(
            lambda a, b, receives=receives: jnp.where(receives, a, b), merged, state
        )
        step *= 2
    total: State = lax.psum(jax.tree.map(lambda x: jnp.where(index == 0, x, 0), state), axis_name)
    return total

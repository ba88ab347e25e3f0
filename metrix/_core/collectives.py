"""Merges states across the devices of a mapped axis."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from metrix._core.state import State
from metrix._kernels import limbs
from metrix.accumulators import Count


def all_reduce(state: State, axis_name: Hashable) -> State:
    """The merger of every device's state, on every device.

    A sum over devices would round. So states are merged in pairs, towards the first device, and
    the only sum is of its result and zeros.
    """
    size, index = lax.axis_size(axis_name), lax.axis_index(axis_name)
    step = 1
    while step < size:
        partners = {to: to + step for to in range(0, size - step, 2 * step)}
        partners |= {b: a for a, b in partners.items()}  # `vmap` takes only whole permutations.
        pairs = [(each, partners.get(each, each)) for each in range(size)]
        merged = state.merge(lax.ppermute(state, axis_name, pairs))
        receives = (index % (2 * step) == 0) & (index + step < size)
        state = jax.tree.map(
            lambda a, b, receives=receives: jnp.where(receives, a, b), merged, state
        )
        step *= 2
    total: State = lax.psum(jax.tree.map(lambda x: jnp.where(index == 0, x, 0), state), axis_name)
    return _marked_as_shared(total) if size > jax.local_device_count() else total


def _marked_as_shared(state: State) -> State:
    """`pmap` returns local arrays, so nothing else would tell that all processes are in it."""
    counts = state.tally.limbs
    rows = functools.reduce(limbs.add, counts[:-1])
    return dataclasses.replace(state, tally=Count(counts.at[-1].set(rows)))

"""The compiled programs behind `update`, `reset_local` and `merge_state`.

Each takes one `Leaves` for each metric, consumes them, and returns those that replace them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metrix._core import chunks
from metrix._core.placement import Placement
from metrix._core.recipe import Leaves, Recipe, absorb
from metrix.inputs._layout import Arrays

_cached = functools.lru_cache(maxsize=256)


@_cached
def update(recipes: tuple[Recipe, ...], placement: Placement, flat: bool) -> Any:
    def step(windows: list[Leaves], batch: Arrays) -> list[Leaves]:
        states = absorb(recipes, list(map(Recipe.unpack, recipes, windows)), batch, flat=flat)
        return list(map(Recipe.pack, recipes, states))

    def metrix_update(windows: list[Leaves], batch: Arrays) -> list[Leaves]:
        if not (placement.is_cpu and placement.sharding.num_devices == 1):
            return step(windows, batch)
        gates = [recipe.gate.flat() if flat else recipe.gate for recipe in recipes]
        return chunks.fold(step, windows, batch, [gate.layout(batch) for gate in gates])

    return placement.compile(metrix_update)


@_cached
def close(recipes: tuple[Recipe, ...], placement: Placement) -> Any:
    """From each window and the closed windows before it, to an empty window and their merger."""

    def one(recipe: Recipe, pair: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        window, closed = map(recipe.unpack, pair)
        closed = closed.merge(window)
        # As broadcasts, a large empty state is not held among the program's constants.
        fresh = jax.tree.map(_broadcast, recipe.next_window(closed))
        return recipe.pack(fresh), recipe.pack(closed)

    def metrix_close(pairs: Sequence[tuple[Leaves, Leaves]]) -> list[tuple[Leaves, Leaves]]:
        return list(map(one, recipes, pairs))

    return placement.compile(metrix_close)


@_cached
def merge(recipe: Recipe, placement: Placement) -> Any:
    def metrix_merge(windows: Sequence[Leaves], state: Any) -> list[Leaves]:
        return [recipe.pack(recipe.unpack(*windows).merge(state))]

    return placement.compile(metrix_merge)


def _broadcast(leaf: Any) -> Any:
    is_uniform = isinstance(leaf, np.ndarray) and leaf.size and not any(leaf.strides)
    return jnp.full(leaf.shape, leaf.flat[0]) if is_uniform else jnp.asarray(leaf)

"""The compiled programs behind `update`, `reset_local` and `merge_state`.

Each takes one `Leaves` for each metric, consumes them, and returns those that replace them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from metrix._core.placement import Placement
from metrix._core.recipe import Leaves, Recipe, absorb
from metrix.inputs._layout import Arrays

_cached = functools.lru_cache(maxsize=256)


@_cached
def update(recipes: tuple[Recipe, ...], placement: Placement, flat: bool) -> Any:
    def metrix_update(windows: Sequence[Leaves], batch: Arrays) -> list[Leaves]:
        states = absorb(recipes, list(map(Recipe.unpack, recipes, windows)), batch, flat=flat)
        return list(map(Recipe.pack, recipes, states))

    return placement.compile(metrix_update)


@_cached
def close(recipes: tuple[Recipe, ...], placement: Placement) -> Any:
    """From each window and the closed windows before it, to an empty window and their merger."""

    def one(recipe: Recipe, pair: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        window, closed = map(recipe.unpack, pair)
        empty = tuple(map(jnp.asarray, recipe.pack(recipe.empty)))
        return empty, recipe.pack(closed.merge(window))

    def metrix_close(pairs: Sequence[tuple[Leaves, Leaves]]) -> list[tuple[Leaves, Leaves]]:
        return list(map(one, recipes, pairs))

    return placement.compile(metrix_close)


@_cached
def merge(recipe: Recipe, placement: Placement) -> Any:
    def metrix_merge(windows: Sequence[Leaves], state: Any) -> list[Leaves]:
        return [recipe.pack(recipe.unpack(*windows).merge(state))]

    return placement.compile(metrix_merge)

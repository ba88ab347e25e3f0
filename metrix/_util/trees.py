"""Pytrees of users' arrays. Their dicts keep their order, since a model can tell if JAX sorts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_pytree_node_class
class _InOrder(dict[Any, Any]):
    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], values: Any) -> dict[Any, Any]:
        return dict(zip(keys, values, strict=True))


def ordered(tree: Any) -> Any:
    """The tree for JAX to flatten. What JAX rebuilds from it has plain dicts, in the same order."""

    def mark(node: Any) -> Any:
        return _InOrder({k: ordered(v) for k, v in node.items()}) if type(node) is dict else node

    return jax.tree.map(mark, tree, is_leaf=lambda node: type(node) is dict)


def map_in_order(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *map(ordered, trees))


def copied(inputs: Any) -> Any:
    """A copy of the inputs, which one model may overwrite or donate before another runs."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | jax.Array):
            return leaf.copy()
        return leaf.clone() if hasattr(leaf, "clone") else leaf

    return map_in_order(copy, inputs)


def is_array(leaf: Any) -> bool:
    """Whether it is an array of any library, or describes one. A data set may have a shape too."""
    return hasattr(leaf, "shape") and (hasattr(leaf, "dtype") or hasattr(leaf, "__array__"))


def are_batches(given: object) -> bool:
    """Whether it is a list of arrays that have rows, and not one batch's list of entries."""
    return isinstance(given, list | tuple) and bool(given and getattr(given[0], "shape", ()))

"""The shapes and types of a model's inputs: what a trace depends on."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from metrix._trees import ordered


class Signature(NamedTuple):
    """A pytree with its arrays as shapes and types. Other leaves, such as flags, are kept whole."""

    tree: Any
    leaves: tuple[Any, ...]

    @classmethod
    def split(cls, inputs: Any) -> tuple[Self, list[Any]]:
        """The signature of `inputs`, and their arrays."""
        leaves, tree = jax.tree.flatten(ordered(inputs))
        leaves = [_from_torch(leaf) for leaf in leaves]
        described = tuple(_describe(leaf) if _is_array(leaf) else leaf for leaf in leaves)
        return cls(tree, described), [leaf for leaf in leaves if _is_array(leaf)]

    @property
    def arrays(self) -> list[jax.ShapeDtypeStruct]:
        return [leaf for leaf in self.leaves if _is_array(leaf)]

    def join(self, arrays: Any) -> Any:
        """The inputs that hold these arrays."""
        supply = iter(arrays)
        return self.tree.unflatten(next(supply) if _is_array(x) else x for x in self.leaves)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _describe(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


def _from_torch(leaf: Any) -> Any:
    return np.asarray(leaf.detach().cpu()) if hasattr(leaf, "detach") else leaf

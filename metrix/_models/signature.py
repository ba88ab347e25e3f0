"""The shapes and types of a model's inputs: what a trace depends on."""

from typing import Any, NamedTuple, Self

import jax

from metrix._core.convert import from_torch
from metrix._util.trees import is_array, ordered


class Signature(NamedTuple):
    """A pytree with its arrays as shapes and types. Other leaves, such as flags, are kept whole."""

    tree: Any
    leaves: tuple[Any, ...]

    @classmethod
    def split(cls, inputs: Any) -> tuple[Self, list[Any]]:
        """The signature of `inputs`, and their arrays."""
        leaves, tree = jax.tree.flatten(ordered(inputs))
        leaves = [from_torch(leaf) for leaf in leaves]
        described = tuple(_describe(leaf) if is_array(leaf) else leaf for leaf in leaves)
        return cls(tree, described), [leaf for leaf in leaves if is_array(leaf)]

    @property
    def arrays(self) -> list[jax.ShapeDtypeStruct]:
        return [leaf for leaf in self.leaves if is_array(leaf)]

    def join(self, arrays: Any) -> Any:
        """The inputs that hold these arrays."""
        supply = iter(arrays)
        return self.tree.unflatten(next(supply) if is_array(x) else x for x in self.leaves)


def shapes_of(inputs: Any) -> Any:
    """The inputs with a shape and type in each array's place, which is enough to trace a model."""
    signature, _ = Signature.split(inputs)
    return signature.join(signature.arrays)


def _describe(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)

"""A Python callable as a model. If JAX can trace it, the trace tells its size."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import Array

from metrix._engine.convert import from_torch
from metrix._models.base import Forward, Model, ModelInputs, Outputs, packed_bytes
from metrix._models.frameworks import Modules
from metrix._models.jaxprs import held_arrays
from metrix._util.trees import is_array, ordered


class FunctionModel(Model):
    """Calls its function as it is, with the modules that it refers to in evaluation mode."""

    takes_devices = True

    def __init__(self, function: Forward) -> None:
        self.function, self.modules = function, Modules(function)
        self._traces: dict[Signature, tuple[Any, Any]] = {}
        self._may_trace = True

    def __call__(self, inputs: ModelInputs) -> Outputs:
        with self.modules.evaluating():
            return self.function(inputs)

    def weight_bytes(self, inputs: ModelInputs = None) -> int | None:
        if not self.is_traceable(inputs):
            return self.modules.torch_bytes()
        jaxpr, _ = self.trace(Signature.split(inputs)[0])
        return sum(packed_bytes(each.size, each.dtype) for each in held_arrays(jaxpr))

    def is_traceable(self, inputs: ModelInputs) -> bool:
        """Whether this is a JAX model. A plain function declares nothing, so its trace tells."""
        if self._may_trace:
            try:
                self.trace(Signature.split(inputs)[0])
            except Exception:  # NumPy and PyTorch can fail in any way when handed a tracer.
                self._may_trace = False
        return self._may_trace

    def trace(self, signature: "Signature") -> tuple[Any, Any]:
        """The function's jaxpr for such inputs, and the structure of its outputs."""
        output_tree = None

        def call(*arrays: Array) -> list[Array]:
            nonlocal output_tree
            leaves, output_tree = jax.tree.flatten(ordered(self(signature.join(arrays))))
            return leaves

        if signature not in self._traces:
            jaxpr = jax.make_jaxpr(call)(*filter(is_array, signature.leaves))
            self._traces[signature] = jaxpr, output_tree
        return self._traces[signature]


class Signature(NamedTuple):
    """All that a trace depends on: the inputs' structure, shapes and types, and any flags."""

    tree: Any
    leaves: tuple[Any, ...]

    @classmethod
    def split(cls, inputs: ModelInputs) -> tuple[Self, list[Array]]:
        """The signature of `inputs`, and their arrays."""
        leaves, tree = jax.tree.flatten(ordered(inputs))
        leaves = [from_torch(leaf) for leaf in leaves]
        described = tuple(_describe(leaf) if is_array(leaf) else leaf for leaf in leaves)
        return cls(tree, described), [leaf for leaf in leaves if is_array(leaf)]

    def join(self, arrays: Sequence[Array]) -> ModelInputs:
        """The inputs that hold these arrays."""
        supply = iter(arrays)
        return self.tree.unflatten(next(supply) if is_array(x) else x for x in self.leaves)


def shapes_of(inputs: ModelInputs) -> ModelInputs:
    """The inputs with a shape and type in each array's place, which is enough to trace a model."""
    signature, _ = Signature.split(inputs)
    return signature.tree.unflatten(signature.leaves)


def _describe(array: Array) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    # On a mesh with explicit axes, the sharding is part of an array's type.
    sharding = jax.typeof(array).sharding if isinstance(array, jax.Array) else None
    is_explicit = sharding is not None and sharding.mesh.explicit_axes
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding if is_explicit else None)

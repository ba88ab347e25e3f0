"""A callable traced for one shape of inputs, which runs with each layer in float or in int8."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from metrix._engine.convert import from_torch
from metrix._kernels.integer import Codes, Grid
from metrix._models.activations import Activations, Mask
from metrix._models.base import Forward, Inputs, Layer, Outputs
from metrix._models.jax.graph import Frame, Seen, Site, Value, constant, stored_behind
from metrix._models.jax.names import name_sites
from metrix._models.jax.tracing import to_graph
from metrix._util.trees import is_array, ordered


class Signature(NamedTuple):
    """All that a trace depends on: the inputs' structure, shapes and types, and any flags."""

    tree: Any
    leaves: tuple[Any, ...]

    @classmethod
    def split(cls, inputs: Inputs) -> tuple[Self, list[Array]]:
        """The signature of `inputs`, and their arrays."""
        leaves, tree = jax.tree.flatten(ordered(inputs))
        leaves = [from_torch(leaf) for leaf in leaves]
        described = tuple(_describe(leaf) if is_array(leaf) else leaf for leaf in leaves)
        return cls(tree, described), [leaf for leaf in leaves if is_array(leaf)]

    def join(self, arrays: Sequence[Array]) -> Inputs:
        """The inputs that hold these arrays."""
        supply = iter(arrays)
        return self.tree.unflatten(next(supply) if is_array(x) else x for x in self.leaves)


def shapes_of(inputs: Inputs) -> Inputs:
    """The inputs with a shape and type in each array's place, which is enough to trace a model."""
    signature, _ = Signature.split(inputs)
    return signature.tree.unflatten(signature.leaves)


def _describe(array: Array) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


class Float(NamedTuple):
    """What a float layer runs on. Without a `weight`, it takes its own from the stored arrays."""

    weight: Array | None


class Int8(NamedTuple):
    """What an int8 layer runs on. It works out missing codes, or a missing grid, on each call."""

    weight: Codes | None
    grid: Grid | None


class Either(NamedTuple):
    """A layer whose precision is chosen at run time, so that all choices share one compilation."""

    use_int8: Array
    in_int8: Int8
    in_float: Float


Operand: TypeAlias = Float | Int8 | Either


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A stored matrix that is held only as a layer's codes, as a tied embedding table is."""

    codes: Codes
    transposed: bool = dataclasses.field(metadata={"static": True})

    def dequantized(self) -> Array:
        """XLA fuses this into a look-up, so only the rows that are read are computed."""
        matrix: Array = self.codes.values[0] * self.codes.scale
        return matrix.T if self.transposed else matrix


class Arguments(NamedTuple):
    """All that a program reads but its inputs. Weights that are arguments cost no compile time.

    `stored` lines up with `Program.stored`, and has None for an array that only layers read.
    """

    stored: list[Array | Table | None]
    operands: dict[str, Operand]


class Program:
    """One trace of a function. `run` and `observe` are compiled, and return flat outputs."""

    def __init__(self, function: Forward, signature: Signature) -> None:
        self._output_tree: Any = None

        def call(*arrays: Array) -> list[Array]:
            leaves, self._output_tree = jax.tree.flatten(ordered(function(signature.join(arrays))))
            return leaves

        self._body = to_graph(jax.make_jaxpr(call)(*filter(is_array, signature.leaves)))
        needed: dict[Value, None] = {}
        self._body.prune(needed)
        self.sites = self._body.sites()
        name_sites(function, self.sites)
        # Steps other than layers read these, as a look-up reads an embedding table.
        self.read_by_steps = {value for value in needed if value.source is value}
        weights = (value for site in self.sites for value in stored_behind(site.weight))
        self.stored = [value for value in needed | dict.fromkeys(weights) if value.source is value]
        self.run = jax.jit(lambda arguments, arrays: self._run(arguments, arrays, None)[0])
        self.observe = jax.jit(self._observe)

    @functools.cached_property
    def layers(self) -> dict[str, Layer]:
        with jax.ensure_compile_time_eval():
            return {
                site.name: Layer.of(site.name, site.kind, constant(site.weight), site.obstacle)
                for site in self.sites
            }

    @property
    def remarks(self) -> tuple[str, ...]:
        counts = collections.Counter(step.remark for step in self._body.walk() if step.remark)
        return tuple(f"Also in float: {remark} ({count})." for remark, count in counts.items())

    def kept_in_float(self, int8_layers: Collection[str], tables: Collection[Value]) -> set[Value]:
        """The stored arrays that must be held as they are, with these layers and tables in int8.

        They are those that other steps read, and the weights that a float layer shares with another
        layer. A layer whose weight is tied to one of them holds no copy of it.
        """
        uses = collections.Counter(site.weight.source for site in self.sites)
        kept = self.read_by_steps - set(tables)
        for site in self.sites:
            source = site.weight.source
            is_shared = source and uses[source] > 1 and source.size <= site.weight.size
            if source in kept or (is_shared and site.name not in int8_layers):
                kept.update(stored_behind(site.weight))
        return kept

    def unflatten(self, outputs: list[Array]) -> Outputs:
        """The outputs in the function's own structure, with its dicts in their own order."""
        return self._output_tree.unflatten(outputs)

    def _observe(
        self, arguments: Arguments, arrays: list[Array], mask: Mask
    ) -> tuple[list[Array], Seen]:
        def watch(site: Site, x: Array) -> Activations:
            return Activations.of(site.layout.channels_last(x), -1, mask)

        return self._run(arguments, arrays, watch)

    def _run(
        self,
        arguments: Arguments,
        arrays: list[Array],
        watch: Callable[[Site, Array], Activations] | None,
    ) -> tuple[list[Array], Seen]:
        pairs = zip(self.stored, arguments.stored, strict=True)
        stored = {
            value: held.dequantized().astype(value.dtype) if isinstance(held, Table) else held
            for value, held in pairs
            if held is not None
        }

        def run_layer(site: Site, x: Array) -> Array:
            return _run_layer(site, x, arguments.operands[site.name], stored)

        return Frame(stored, run_layer, watch).call(self._body, arrays)


def _run_layer(site: Site, x: Array, operand: Operand, stored: dict[Value, Array]) -> Array:
    if isinstance(operand, Either):
        branches = (functools.partial(_run_layer, site, x, each, stored) for each in operand[1:])
        chosen: Array = lax.cond(operand.use_int8, *branches)
        return chosen
    if isinstance(operand, Float):
        weight = operand.weight
        return site.in_float(x, constant(site.weight, stored) if weight is None else weight)
    if not (x.size and site.result.size):
        return jnp.zeros(site.result.shape, site.result.dtype)
    codes = operand.weight or Codes.of(site.layout.matrices(constant(site.weight, stored)))
    return site.layout(x, codes, operand.grid).astype(site.result.dtype)

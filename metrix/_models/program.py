"""A callable traced at one signature, which runs with each layer in float or in int8."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from metrix._kernels.integer import Codes, Grid
from metrix._models.activations import Activations
from metrix._models.base import Layer
from metrix._models.graph import Frame, Seen, Site, Value, ancestors, constant
from metrix._models.names import name_sites
from metrix._models.signature import Signature
from metrix._models.tracing import to_graph
from metrix._util.trees import ordered


class Int8(NamedTuple):
    weight: Codes
    grid: Grid | None


class Either(NamedTuple):
    """A layer whose precision is chosen at run time, so that all choices share one compilation."""

    use_int8: Any
    int8: Int8
    weight: Array


Operand: TypeAlias = Array | Int8 | Either


class Arguments(NamedTuple):
    """All that a program reads but its inputs. As arguments, weights cost no compile time."""

    stored: list[Array]
    operands: dict[str, Operand]


class Program:
    def __init__(self, function: Callable[[Any], Any], signature: Signature) -> None:
        self._output_tree: Any = None

        def call(*arrays: Array) -> Any:
            outputs = ordered(function(signature.join(arrays)))
            self._output_tree = jax.tree.structure(outputs)
            return jax.tree.leaves(outputs)

        try:
            jaxpr = jax.make_jaxpr(call)(*signature.arrays)
        except TypeError as error:
            if not (isinstance(error, jax.errors.JAXTypeError) or "Tracer" in str(error)):
                raise
            raise TypeError(
                "the model's layers are found by tracing it, and JAX cannot trace it: it must work "
                "under jax.jit. Use jax.numpy in place of NumPy and lax.cond in place of `if`, or "
                f"pass an ONNX file. JAX said: {str(error).splitlines()[0]}"
            ) from error
        self._body = to_graph(jaxpr)
        needed: dict[Value, None] = {}
        self._body.prune(needed)
        # What the steps read, which leaves out the weights that only layers use.
        self.stored = [value for value in needed if value.source is value]
        self.sites = self._body.sites()
        name_sites(function, self.sites)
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
    def stored_bytes(self) -> int:
        weights = (value for site in self.sites for value in ancestors(site.weight))
        stored = {value for value in weights if value.source is value}.union(self.stored)
        return sum(value.size * int(value.dtype.itemsize) for value in stored)

    @property
    def remarks(self) -> tuple[str, ...]:
        counts = collections.Counter(step.remark for step in self._body.walk() if step.remark)
        return tuple(f"Also in float: {remark} ({count})." for remark, count in counts.items())

    def in_order(self, outputs: Any) -> Any:
        """JAX sorts a dict, and it is the function's first output that gets scored."""
        return self._output_tree.unflatten(outputs)

    def _observe(self, arguments: Arguments, arrays: list[Array], mask: Any) -> tuple[Any, Seen]:
        def watch(site: Site, x: Array) -> Activations:
            return Activations.of(site.layout.channels_last(x), -1, mask)

        return self._run(arguments, arrays, watch)

    def _run(self, arguments: Arguments, arrays: list[Array], watch: Any) -> tuple[Any, Seen]:
        frame = Frame(
            dict(zip(self.stored, arguments.stored, strict=True)),
            lambda site, x: _run_layer(site, x, arguments.operands[site.name]),
            watch,
        )
        return frame.call(self._body, arrays)


def _run_layer(site: Site, x: Array, operand: Operand) -> Array:
    if isinstance(operand, Either):
        in_int8 = functools.partial(_run_layer, site, x, operand.int8)
        chosen: Array = lax.cond(
            operand.use_int8, in_int8, lambda: site.in_float(x, operand.weight)
        )
        return chosen
    if not isinstance(operand, Int8):
        return site.in_float(x, operand)
    if not (x.size and site.result.size):
        return jnp.zeros(site.result.shape, site.result.dtype)
    return site.layout(x, operand.weight, operand.grid).astype(site.result.dtype)

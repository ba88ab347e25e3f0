"""A callable traced for one shape of inputs, which runs with each layer in float or quantized."""

import collections
import functools
from collections.abc import Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._models.base import Forward, Outputs
from metrix._util.typing import HostArray
from metrix.quant._jax.graph import Frame, Seen, Site, Value, Watcher, constant, stored_behind
from metrix.quant._jax.names import name_arrays, name_sites
from metrix.quant._jax.operands import Arguments, Table
from metrix.quant._jax.tracing import to_graph
from metrix.quant._kernels.integer import Dot
from metrix.quant._layers import Layer


class Executable:
    """One trace of a function. `run` and `observe` are compiled, and return flat outputs."""

    def __init__(self, function: Forward, jaxpr: Any, output_tree: Any) -> None:
        self._function, self._output_tree = function, output_tree
        self._body = to_graph(jaxpr)
        needed: dict[Value, None] = {}
        self._body.prune(needed)
        self.sites = self._body.sites()
        name_sites(function, self.sites)
        # The stored arrays that steps other than layers read, such as biases and tables.
        self.read_by_steps = {value for value in needed if value.source is value}
        weights = (value for site in self.sites for value in stored_behind(site.weight))
        self.stored = [value for value in needed | dict.fromkeys(weights) if value.source is value]
        self._looked_up = dict.fromkeys(step.table for step in self._body.walk() if step.table)
        self.has_effects = any(step.has_effects for step in self._body.walk())
        self.run = jax.jit(lambda arguments, arrays: self._run(arguments, arrays, None)[0])
        self.observe = jax.jit(self._run)

    @functools.cached_property
    def layers(self) -> dict[str, Layer]:
        """The products with a weight, in order of execution."""
        with jax.ensure_compile_time_eval():
            return {site.name: self._layer(site) for site in self.sites}

    @functools.cached_property
    def readers(self) -> dict[str, bool]:
        """The layers whose weight is a matrix that other steps read, and if it is transposed."""
        found = {}
        for site in self.sites:
            matrix = site.weight.source
            if matrix and matrix in self.read_by_steps and isinstance(site.layout, Dot):
                with jax.ensure_compile_time_eval():
                    weight = np.asarray(site.layout.matrices(np.asarray(constant(site.weight))))
                if (transposed := _orientation(weight, np.asarray(matrix.stored))) is not None:
                    found[site.name] = transposed
        return found

    @functools.cached_property
    def tables(self) -> dict[str, Value]:
        """The embedding tables by name, but for those that are a layer's weight."""
        tied = {site.weight.source for site in self.sites if site.name in self.readers}
        tables = [table for table in self._looked_up if table not in tied]
        names = name_arrays(self._function, tables, self.sites)
        return {names.get(table, f"embedding_{at}"): table for at, table in enumerate(tables)}

    @functools.cached_property
    def embeddings(self) -> dict[str, Layer]:
        """Those tables as layers."""
        return {
            name: Layer.of(name, "embedding", it.stored, terms=it.shape[1])
            for name, it in self.tables.items()
        }

    @functools.cached_property
    def owners(self) -> dict[str, str]:
        """For each layer, the first that has the same matrices. They share one quantized weight."""
        first: dict[Hashable, str] = {}
        return {
            site.name: first.setdefault((site.weight, site.layout.weight_layout), site.name)
            for site in self.sites
        }

    def parameters(self) -> tuple[Layer, ...]:
        """The arrays of floats that the function holds by name, but that are no layer's weight."""
        weights = {site.weight.source for site in self.sites}
        floats = (it for it in self.stored if jnp.issubdtype(it.dtype, jnp.floating))
        others = [it for it in floats if it not in weights and not isinstance(it.stored, jax.Ref)]
        names = name_arrays(self._function, others, self.sites)
        return tuple(Layer.of(name, "parameter", value.stored) for value, name in names.items())

    def _layer(self, site: Site) -> Layer:
        weight, obstacle = constant(site.weight), site.obstacle or site.overflow
        tied = site.weight.source in self._looked_up and site.name in self.readers
        return Layer.of(
            site.name, site.kind, weight, obstacle, is_tied=tied, terms=site.layout.terms
        )

    @property
    def remarks(self) -> tuple[str, ...]:
        counts = collections.Counter(step.remark for step in self._body.walk() if step.remark)
        return tuple(f"Also in float: {remark} ({count})." for remark, count in counts.items())

    def kept_in_float(self, quantized: Collection[str], tables: Collection[Value]) -> set[Value]:
        """The stored arrays that must be held as they are, with these layers and tables quantized.

        They are those that other steps read, and the weights that a float layer shares with another
        layer. A layer whose weight is tied to one of them holds no copy of it.
        """
        uses = collections.Counter(site.weight.source for site in self.sites)
        kept = self.read_by_steps - set(tables)
        for site in self.sites:
            source = site.weight.source
            is_shared = source and uses[source] > 1 and source.size <= site.weight.size
            if source in kept or (is_shared and site.name not in quantized):
                kept.update(stored_behind(site.weight))
        return kept

    def unflatten(self, outputs: list[Array]) -> Outputs:
        """The outputs in the function's own structure, with its dicts in their own order."""
        return self._output_tree.unflatten(outputs)

    def _run(
        self, arguments: Arguments, arrays: list[Array], watcher: Watcher | None
    ) -> tuple[list[Array], Seen]:
        pairs = zip(self.stored, arguments.stored, strict=True)
        stored = {
            value: held.like(value) if isinstance(held, Table) else held
            for value, held in pairs
            if held is not None
        }

        def run_layer(site: Site, x: Array) -> Array:
            return arguments.operands[site.name].apply(site, x, stored)

        return Frame(stored, run_layer, watcher).call(self._body, arrays)


def _orientation(matrices: HostArray, matrix: HostArray) -> bool | None:
    """Whether `matrices` is `matrix` transposed, or None if it is not `matrix` either way."""
    for transposed, form in ((False, matrix), (True, matrix.T)):
        fits = matrices.shape == (1, *form.shape) and jnp.issubdtype(matrix.dtype, jnp.floating)
        # The layer may have cast its weight, as to bfloat16.
        if fits and np.array_equal(matrices[0], form.astype(matrices.dtype, copy=False)):
            return transposed
    return None

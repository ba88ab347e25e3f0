"""Quantizes a function's weights, and decides which arrays a program is handed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar, cast

import jax
import numpy as np
from jax import Array

from metrix._models.jaxprs import array_key
from metrix._util.typing import AnyArray, HostArray
from metrix.quant._jax.graph import Site, Value, constant
from metrix.quant._jax.operands import Arguments, Float, Operand, Quantized, Table, Unpacked
from metrix.quant._jax.program import Executable
from metrix.quant._kernels.bias_correction import bias_corrected
from metrix.quant._kernels.formats import Format
from metrix.quant._kernels.gptq import gptq
from metrix.quant._kernels.integer import InputQuantizer
from metrix.quant._kernels.packed import PackedWeight
from metrix.quant._layers import Layer, Range, Ranges
from metrix.quant._quantizable import Calibration
from metrix.quant._scheme import Scheme

Held = TypeVar("Held", Array, PackedWeight)


class WeightStore:
    """A function's weights on the device, in float or under `scheme`. Each is put there once.

    `find_grams` gives what GPTQ needs for each weight, and is called at most once.
    """

    def __init__(
        self,
        scheme: Scheme,
        calibration: Calibration | None = None,
        find_grams: Callable[[], dict[str, HostArray]] = dict,
    ) -> None:
        self.scheme, self._calibration = scheme, calibration or Calibration()
        self._grams = functools.cache(find_grams)
        self._made: dict[tuple[str, Hashable, bool], tuple[Layer, Array | PackedWeight]] = {}
        self._copies: dict[Hashable, tuple[object, Array]] = {}
        self._factors: dict[str, Array] = {}

    def layers(self, program: Executable) -> dict[str, Layer]:
        """The layers under this scheme: any embedding tables, and then the products."""
        tables = (name for name in program.tables if self.scheme.for_layer(name).embeddings)
        layers = {name: program.embeddings[name] for name in tables} | program.layers
        for site in program.sites:
            inputs = self.scheme.for_layer(site.name).activations
            sums_floats = inputs is None or not inputs.is_integer  # Those don't overflow.
            if sums_floats and site.overflow and layers[site.name].obstacle == site.overflow:
                layers[site.name] = dataclasses.replace(layers[site.name], obstacle=None)
        return layers

    def arguments(self, program: Executable, ranges: Ranges) -> Arguments:
        """All that `program` runs on, with the layers in `ranges` quantized."""
        layers = self.layers(program)
        chosen = [name for name, it in layers.items() if name in ranges and not it.obstacle]
        tied = self._tied_tables(program, chosen)
        kept = program.kept_in_float(chosen, tied)
        tables = {value: table for value, table in tied.items() if value not in kept}
        for name in chosen:
            if layers[name].kind == "embedding":
                tables[program.tables[name]] = self._embedding(layers[name], program.tables[name])

        def operand(site: Site) -> Operand:
            is_stored = site.weight.source in kept
            if layers[site.name].obstacle or site.name not in chosen:
                return self._float(program, site, is_stored)
            return self._quantized(program, site, ranges[site.name], is_stored)

        stored = [
            tables.get(value) or (self._on_device(value.stored) if value in kept else None)
            for value in program.stored
        ]
        return Arguments(stored, {site.name: operand(site) for site in program.sites})

    def packed_among(self, arrays: Iterable[Array]) -> dict[str, HostArray]:
        """The parts of the quantized weights that are among `arrays`, for `Calibration.packed`."""
        wanted = set(map(id, arrays))
        return {
            f"{name}/{part}": array
            for (name, _, _), (_, weight) in self._made.items()
            if isinstance(weight, PackedWeight) and id(weight.codes) in wanted
            for part, array in weight.to_arrays().items()
        }

    def _tied_tables(self, program: Executable, chosen: Collection[str]) -> dict[Value, Table]:
        """The matrices that other steps can read from layers' codes, so that no float is held."""
        in_float = {site.weight.source for site in program.sites if site.name not in chosen}
        return {
            matrix: Table(self._packed(program, site), self._smoothing(site), transposed)
            for site in program.sites
            if (matrix := site.weight.source) and matrix not in in_float
            if (transposed := program.readers.get(site.name)) is not None
        }

    def _embedding(self, layer: Layer, table: Value) -> Table:
        def pack() -> PackedWeight:
            return self._pack(layer.name, layer, np.asarray(table.stored).T[None])

        return Table(self._once((layer.name, None, True), layer, pack), None, transposed=True)

    def _float(self, program: Executable, site: Site, is_stored: bool) -> Float:
        if is_stored:
            return Float(None)
        key = program.owners[site.name], None, False
        layer = program.layers[site.name]
        return Float(self._once(key, layer, lambda: self._on_device(constant(site.weight))))

    def _quantized(
        self, program: Executable, site: Site, bounds: Range | None, is_stored: bool
    ) -> Quantized:
        quantizer, own = None, self.scheme.for_layer(site.name)
        if own.activations:
            quantizer = InputQuantizer(own.activations, own.symmetric)
            if bounds is not None:
                grid = jax.device_put(quantizer.grid_over(*np.array(bounds)))
                quantizer = dataclasses.replace(quantizer, grid=grid)
        if is_stored:
            weight = Unpacked(*self._coding(program.layers[site.name], site.layout.terms))
            return Quantized(weight, quantizer, self._smoothing(site))
        return Quantized(self._packed(program, site), quantizer, self._smoothing(site))

    def _packed(self, program: Executable, site: Site) -> PackedWeight:
        owner, layer = program.owners[site.name], program.layers[site.name]
        own = self.scheme.for_layer(owner)

        def pack() -> PackedWeight:
            factors = jax.device_get(self._smoothing(site))
            matrices = site.matrices(np.asarray(constant(site.weight)), factors)
            # The Gram matrices are large and are used once, so each is dropped here.
            gram = self._grams().pop(owner, None) if own.rounding == "gptq" else None
            if gram is not None and factors is not None:
                by_term = factors[site.layout.term_channels()]
                gram = gram / by_term[:, None] / by_term[:, :, None]
            directions = self._calibration.directions_by_term(
                site.name, site.layout.term_channels()
            )
            return self._pack(owner, layer, np.asarray(matrices), gram, directions, own.activations)

        return self._once((owner, site.layout.weight_layout, True), layer, pack)

    def _pack(
        self,
        name: str,
        layer: Layer,
        matrices: HostArray,
        gram: HostArray | None = None,
        directions: HostArray | None = None,
        inputs: Format | None = None,
    ) -> PackedWeight:
        """The matrices as they were saved under `name`, or else newly quantized."""
        format, block_size = self._coding(layer, matrices.shape[1])
        saved = {
            part: array
            for part in PackedWeight.PARTS
            if (array := self._calibration.packed.get(f"{name}/{part}")) is not None
        }
        if saved:
            weight = PackedWeight.from_arrays(saved, format, matrices.shape, block_size)
        elif gram is not None:
            weight = gptq(matrices, gram, format, block_size, version=self.scheme.gptq_version)
        elif directions is not None:
            weight = bias_corrected(matrices, directions, format, block_size)
        else:
            weight = PackedWeight.nearest(matrices, format, block_size)
        placed: PackedWeight = jax.device_put(weight.ready_for(inputs))
        return placed

    def _coding(self, layer: Layer, terms: int) -> tuple[Format, int]:
        """The format and the block size of a layer's weight."""
        return layer.format(self.scheme), layer.block_size(self.scheme, terms)

    def _smoothing(self, site: Site) -> Array | None:
        if (factors := self._calibration.factors(site.name, site.channels)) is None:
            return None
        if site.name not in self._factors:
            self._factors[site.name] = jax.device_put(factors)
        return self._factors[site.name]

    def _once(
        self, key: tuple[str, Hashable, bool], layer: Layer, make: Callable[[], Held]
    ) -> Held:
        if key not in self._made:
            self._made[key] = layer, make()
        made_from, weight = self._made[key]
        if not made_from.matches(layer):
            raise ValueError(
                f"the weight of {layer.name!r} has changed since the model first ran; "
                "calibrate and quantize the model again"
            )
        return cast(Held, weight)

    def _on_device(self, array: AnyArray) -> Array:
        if isinstance(array, jax.Array | jax.Ref):
            return cast(Array, array)
        host = np.asarray(array)
        if (key := array_key(host)) not in self._copies:
            # Keeping the host array keeps its address from being used again.
            self._copies[key] = host, jax.device_put(host.copy())
        return self._copies[key][1]

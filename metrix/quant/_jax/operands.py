"""What a program runs on: each layer's weight, in float or quantized, and the stored arrays."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array

from metrix.quant._jax.graph import Site, Value, constant
from metrix.quant._kernels.formats import Format
from metrix.quant._kernels.integer import InputQuantizer
from metrix.quant._kernels.packed import PackedWeight

Stored: TypeAlias = Mapping[Value, Array]


class Float(NamedTuple):
    """A float layer. Without a `weight`, it takes its own from the stored arrays."""

    weight: Array | None

    def apply(self, site: Site, x: Array, stored: Stored) -> Array:
        weight = constant(site.weight, stored) if self.weight is None else self.weight
        return site.in_float(x, weight)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unpacked:
    """Stands for a weight that is held among the stored arrays, and is quantized on each call."""

    format: Format
    block_size: int


class Quantized(NamedTuple):
    """A quantized layer. Without a `quantizer`, its input stays in float.

    With `smoothing`, the input's channels are divided by those factors, and the weight has been
    multiplied by them.
    """

    weight: PackedWeight | Unpacked
    quantizer: InputQuantizer | None
    smoothing: Array | None

    def apply(self, site: Site, x: Array, stored: Stored) -> Array:
        if not (x.size and site.result.size):
            return jnp.zeros(site.result.shape, site.result.dtype)
        held = constant(site.weight, stored) if isinstance(self.weight, Unpacked) else None
        if self.quantizer is not None:
            return site.result.made_by(functools.partial(_product, site), self, held, x)
        weight = site.weight.made_by(functools.partial(_float_weight, site), self, held)
        return site.in_float(_scaled(site, self, x).astype(x.dtype), weight)


def _packed(site: Site, layer: Quantized, held: Array | None) -> PackedWeight:
    """The layer's codes, which are made from the float weight if that is what is `held`."""
    if not isinstance(weight := layer.weight, Unpacked):
        return weight
    matrices = site.matrices(cast(Array, held), layer.smoothing)
    packed = PackedWeight.nearest(matrices, weight.format, weight.block_size)
    return packed.ready_for(layer.quantizer.format if layer.quantizer else None)


def _scaled(site: Site, layer: Quantized, x: Array) -> Array:
    return x if layer.smoothing is None else site.layout.scaled(x, 1 / layer.smoothing)


def _float_weight(site: Site, layer: Quantized, held: Array | None) -> Array:
    return site.layout.weight(_packed(site, layer, held).dequantized()).astype(site.weight.dtype)


def _product(site: Site, layer: Quantized, held: Array | None, x: Array) -> Array:
    quantizer = cast(InputQuantizer, layer.quantizer)
    weight = _packed(site, layer, held).operand(quantizer.format)
    return site.layout(_scaled(site, layer, x), weight, quantizer).astype(site.result.dtype)


Operand: TypeAlias = Float | Quantized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A stored matrix that is held only as codes. If a layer smoothed them, that is undone."""

    weight: PackedWeight
    smoothing: Array | None
    transposed: bool = dataclasses.field(metadata={"static": True})

    def like(self, value: Value) -> Array:
        """The matrix, in the type and the sharding of the `value` that it stands for."""
        return value.made_by(lambda table: table.dequantized().astype(value.dtype), self)

    def dequantized(self) -> Array:
        """XLA fuses this into a look-up, so only the rows that are read are computed."""
        matrix = self.weight.dequantized()[0]
        if self.smoothing is not None:
            matrix /= self.smoothing[:, None]
        return matrix.T if self.transposed else matrix


class Arguments(NamedTuple):
    """All that a program reads but its inputs. Weights that are arguments cost no compile time.

    `stored` lines up with `Executable.stored`, and has None for an array that only layers read.
    """

    stored: list[Array | Table | None]
    operands: dict[str, Operand]

"""Matrix products of codes, such as int8 x int8 -> int32, with a scale for each output channel."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from metrix._kernels import reduce
from metrix._util.arrays import namespace
from metrix.quant._kernels import affine
from metrix.quant._kernels.formats import Format
from metrix.quant._kernels.integer_dot import multiply

Matrices: TypeAlias = NDArray[Any] | Array

# An input is at most 255 steps from its zero point and a weight 127: this many products fit int32.
MAX_TERMS = (2**31 - 1) // (255 * 127)
SMALLEST_SCALE = np.finfo(np.float32).smallest_normal


class Grid(NamedTuple):
    """The scale and the zero point of an input's codes."""

    scale: Any
    zero_point: Any


class Codes(NamedTuple):
    """Matrices of shape `(groups, terms, channels)`, with each channel's scale and sum."""

    values: Any
    scale: Any
    sums: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InputQuantizer:
    """Turns a layer's input into codes. Without a `grid`, each row finds its own."""

    format: Format = dataclasses.field(metadata={"static": True})
    symmetric: bool = dataclasses.field(default=False, metadata={"static": True})
    grid: Grid | None = None

    def grid_over(self, low: Any, high: Any) -> Grid:
        """The grid over `[low, high]`, widened to hold zero. Host bounds give a host grid."""
        xp, (first, last) = namespace(low, high), self.format.limits
        low, high = xp.minimum(low, 0), xp.maximum(high, 0)
        if self.symmetric or not self.format.is_integer:
            scale = xp.maximum(xp.maximum(-low, high) / last, SMALLEST_SCALE)
            return Grid(scale.astype(np.float32), xp.zeros((), np.int32))
        step = (high / 2 - low / 2) / ((last - first) / 2)
        scale = xp.maximum(step, SMALLEST_SCALE).astype(np.float32)
        return Grid(scale, xp.clip(xp.rint(-low / scale) + first, first, last).astype(np.int32))

    def __call__(self, x: Array) -> tuple[Array, Grid]:
        """The codes of a matrix, and each row's grid as columns.

        No integer stands for NaN or infinity, so a row that holds one gets a scale of NaN, and with
        it results of NaN.
        """
        x = x.astype(jnp.float32)
        ends = reduce.fused([reduce.minimum(x), reduce.maximum(x)], 1)
        low, high = (end[:, None] for end in ends)
        scale, zero_point = self.grid or self.grid_over(low, high)
        codes = affine.quantize(x, scale, zero_point, self.format)
        is_finite = jnp.isfinite(low) & jnp.isfinite(high)
        return codes, Grid(jnp.where(is_finite, scale, np.nan), zero_point)


def rescale(totals: Array, grid: Grid, scale: Array, sums: Array) -> Array:
    """Turn sums of products of codes into real numbers. All the arguments broadcast."""
    centred = totals - grid.zero_point.astype(sums.dtype) * sums
    real: Array = centred.astype(jnp.float32) * scale * grid.scale
    return real


@dataclasses.dataclass(frozen=True)
class Dot:
    """The layout of a `dot_general` of an input and a weight."""

    weight_first: bool
    input_batch: tuple[int, ...]
    input_summed: tuple[int, ...]
    weight_batch: tuple[int, ...]
    weight_summed: tuple[int, ...]
    weight_shape: tuple[int, ...]

    @property
    def terms(self) -> int:
        """How many products each output adds up."""
        return math.prod(self.weight_shape[axis] for axis in self.weight_summed)

    @property
    def weight_layout(self) -> Hashable:
        """All that `matrices` depends on."""
        return self.weight_shape, self.weight_batch, self.weight_summed

    def matrices(self, weight: Matrices) -> Matrices:
        """The weight as `(groups, terms, channels)`."""
        leading = self.weight_batch + self.weight_summed
        groups = math.prod(self.weight_shape[axis] for axis in self.weight_batch)
        by_term = weight.transpose(leading + _others(weight.ndim, leading))
        return by_term.reshape(groups, self.terms, -1)

    def weight(self, matrices: Array) -> Array:
        """The weight whose `matrices` these are."""
        leading = self.weight_batch + self.weight_summed
        order = leading + _others(len(self.weight_shape), leading)
        by_term = matrices.reshape([self.weight_shape[axis] for axis in order])
        return jnp.moveaxis(by_term, range(len(order)), order)

    def term_channels(self) -> NDArray[np.intp]:
        """The channel of the input that each term multiplies, as `(groups or 1, terms)`."""
        return np.arange(self.terms)[None]

    def scaled(self, x: Array, factors: Array) -> Array:
        """The input with each channel multiplied by its factor."""
        sizes = [x.shape[axis] for axis in self.input_summed]
        factors = factors.reshape(sizes + [1] * (x.ndim - len(sizes)))
        return x * jnp.moveaxis(factors, range(len(sizes)), self.input_summed)

    def rows(self, channels_last: Array) -> Array:
        """The input as what the matrices multiply: `(groups or 1, rows, terms)`."""
        return channels_last.reshape(1, -1, self.terms)

    def channels_last(self, x: Array) -> Array:
        """The input with the axes that are summed over as one, at the end."""
        kept = _others(x.ndim, self.input_summed)
        moved = x.transpose(kept + self.input_summed)
        return moved.reshape(*moved.shape[: len(kept)], self.terms)

    def __call__(self, x: Array, weight: Codes, quantizer: InputQuantizer) -> Array:
        free = _others(x.ndim, self.input_batch + self.input_summed)
        weight_free = _others(len(self.weight_shape), self.weight_batch + self.weight_summed)
        batch_shape = [x.shape[axis] for axis in self.input_batch]
        row_shape = [x.shape[axis] for axis in free]
        channel_shape = [self.weight_shape[axis] for axis in weight_free]
        groups, rows = math.prod(batch_shape), math.prod(row_shape)

        x = x.transpose(self.input_batch + free + self.input_summed)
        codes, grid = quantizer(x.reshape(groups * rows, self.terms))
        grid = Grid(*(part.reshape(groups, rows, 1) if part.ndim else part for part in grid))
        totals = multiply(codes.reshape(groups, rows, self.terms), weight.values, weight.sums)
        y = rescale(totals, grid, weight.scale[:, None], weight.sums[:, None])
        if self.weight_first:
            return y.swapaxes(1, 2).reshape(batch_shape + channel_shape + row_shape)
        return y.reshape(batch_shape + row_shape + channel_shape)


def _others(ndim: int, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in range(ndim) if axis not in axes)

"""Matrix products as int8 x int8 -> int32, with affine inputs and symmetric per-channel weights."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from metrix._kernels import affine, limbs, reduce
from metrix._kernels.formats import INT8
from metrix._kernels.integer_dot import multiply

Matrices: TypeAlias = NDArray[Any] | Array

# An input is at most 255 steps from its zero point and a weight 127: this many products fit int32.
MAX_TERMS = (2**31 - 1) // (255 * 127)
_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal


class Grid(NamedTuple):
    """The scale and the zero point of an input's int8 codes."""

    scale: Any
    zero_point: Any

    @classmethod
    def spanning(cls, low: Any, high: Any) -> Self:
        """The grid over `[low, high]`, widened to hold zero. Host bounds give a host grid."""
        xp = limbs.namespace(low, high)
        low, high = xp.minimum(low, 0), xp.maximum(high, 0)
        scale = xp.maximum((high / 2 - low / 2) / 127.5, _SMALLEST_SCALE).astype(np.float32)
        return cls(scale, xp.clip(xp.rint(-low / scale) - 128, -128, 127).astype(np.int32))


class Codes(NamedTuple):
    """Int8 matrices of shape `(groups, terms, channels)`, with each channel's scale and sum."""

    values: Any
    scale: Any
    sums: Any

    @classmethod
    def of(cls, matrices: Matrices) -> Self:
        """Quantize symmetrically. Host matrices give host codes, and traced ones the same codes."""
        xp = limbs.namespace(matrices)
        matrices = xp.asarray(matrices, np.float32)
        divide: Any = np.divide if xp is np else affine.divide
        scale = xp.maximum(divide(abs(matrices).max(axis=1), np.float32(127)), _SMALLEST_SCALE)
        values = xp.rint(divide(matrices, scale[:, None])).astype(np.int8)
        return cls(values, scale, values.sum(axis=1, dtype=np.int32))


def quantize_rows(x: Array, grid: Grid | None) -> tuple[Array, Grid]:
    """The codes of a matrix, and each row's grid as columns. Without `grid`, rows find their own.

    No code stands for NaN or infinity, so a row that holds one gets a scale of NaN, and with it
    results of NaN.
    """
    x = x.astype(jnp.float32)
    low, high = (end[:, None] for end in reduce.fused([reduce.minimum(x), reduce.maximum(x)], 1))
    scale, zero_point = Grid.spanning(low, high) if grid is None else grid
    codes = affine.quantize(x, scale, zero_point, INT8)
    return codes, Grid(jnp.where(jnp.isfinite(low) & jnp.isfinite(high), scale, np.nan), zero_point)


def rescale(totals: Array, grid: Grid, scale: Array, sums: Array) -> Array:
    """Turn sums of products of codes into real numbers. All the arguments broadcast."""
    real: Array = (totals - grid.zero_point * sums).astype(jnp.float32) * scale * grid.scale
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

    def channels_last(self, x: Array) -> Array:
        """The input with the axes that are summed over as one, at the end."""
        kept = _others(x.ndim, self.input_summed)
        moved = x.transpose(kept + self.input_summed)
        return moved.reshape(*moved.shape[: len(kept)], self.terms)

    def __call__(self, x: Array, weight: Codes, grid: Grid | None) -> Array:
        free = _others(x.ndim, self.input_batch + self.input_summed)
        weight_free = _others(len(self.weight_shape), self.weight_batch + self.weight_summed)
        batch_shape = [x.shape[axis] for axis in self.input_batch]
        row_shape = [x.shape[axis] for axis in free]
        channel_shape = [self.weight_shape[axis] for axis in weight_free]
        groups, rows = math.prod(batch_shape), math.prod(row_shape)

        x = x.transpose(self.input_batch + free + self.input_summed)
        codes, grid = quantize_rows(x.reshape(groups * rows, self.terms), grid)
        grid = Grid(*(part.reshape(groups, rows, 1) if part.ndim else part for part in grid))
        totals = multiply(codes.reshape(groups, rows, self.terms), weight.values, weight.sums)
        y = rescale(totals, grid, weight.scale[:, None], weight.sums[:, None])
        if self.weight_first:
            return y.swapaxes(1, 2).reshape(batch_shape + channel_shape + row_shape)
        return y.reshape(batch_shape + row_shape + channel_shape)


def _others(ndim: int, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in range(ndim) if axis not in axes)

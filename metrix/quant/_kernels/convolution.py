"""Convolutions of codes, such as int8 x int8 -> int32.

They are matrix products of patches: XLA's own integer convolution is slower than its float one on
CPUs, and its integer matrix product is the one form that every backend has.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from metrix.quant._kernels import integer
from metrix.quant._kernels.integer import Codes, Grid, InputQuantizer, Matrices
from metrix.quant._kernels.integer_dot import multiply

# Each position (tap) in a window costs an operation to compile. A longer axis is gathered instead
# of sliced, and a larger depthwise window runs as a matrix product.
_MAX_SLICES = 9
_MAX_DEPTHWISE_TAPS = 81


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The layout of a `conv_general_dilated` of an input and a weight."""

    axes: lax.ConvDimensionNumbers
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    weight_dilation: tuple[int, ...]
    groups: int
    weight_shape: tuple[int, ...]

    @property
    def terms(self) -> int:
        """How many products each output adds up."""
        return math.prod(self.weight_shape[axis] for axis in self.axes.rhs_spec[1:])

    @property
    def weight_layout(self) -> Hashable:
        """All that `matrices` depends on."""
        return self.weight_shape, self.axes.rhs_spec, self.groups

    def matrices(self, weight: Matrices) -> Matrices:
        """The weight as `(groups, terms, channels)`."""
        outputs, inputs, *window = self.axes.rhs_spec
        by_term = weight.transpose(*window, inputs, outputs).reshape(self.terms, self.groups, -1)
        return by_term.swapaxes(0, 1)

    def weight(self, matrices: Array) -> Array:
        """The weight whose `matrices` these are."""
        outputs, inputs, *window = self.axes.rhs_spec
        order = *window, inputs, outputs
        by_term = matrices.swapaxes(0, 1).reshape([self.weight_shape[axis] for axis in order])
        return jnp.moveaxis(by_term, range(len(order)), order)

    def term_channels(self) -> NDArray[np.intp]:
        """The channel of the input that each term multiplies, as `(groups, terms)`."""
        channels = np.arange(self.groups * self.weight_shape[self.axes.rhs_spec[1]])
        return np.tile(channels.reshape(self.groups, -1), math.prod(self._window))

    def scaled(self, x: Array, factors: Array) -> Array:
        """The input with each channel multiplied by its factor."""
        return x * lax.broadcast_in_dim(factors, x.shape, [self.axes.lhs_spec[1]])

    def rows(self, channels_last: Array) -> Array:
        """The input as the patches that the matrices multiply: `(groups, rows, terms)`."""
        padded = self._padded(channels_last, jnp.zeros((), channels_last.dtype))
        return _as_rows(self._patches(padded))

    def channels_last(self, x: Array) -> Array:
        """The input as `(examples, *space, channels)`."""
        examples, channels, *space = self.axes.lhs_spec
        return x.transpose(examples, *space, channels)

    def __call__(self, x: Array, weight: Codes, quantizer: InputQuantizer) -> Array:
        y = self._convolve(self.channels_last(x), weight, quantizer)
        examples, channels, *space = self.axes.out_spec
        return jnp.moveaxis(y, range(y.ndim), (examples, *space, channels))

    @property
    def _window(self) -> tuple[int, ...]:
        return tuple(self.weight_shape[axis] for axis in self.axes.rhs_spec[2:])

    def _convolve(self, x: Array, weight: Codes, quantizer: InputQuantizer) -> Array:
        codes, grid = quantizer(x.reshape(len(x), math.prod(x.shape[1:])))
        per_example = (len(x),) + (1,) * (x.ndim - 1)
        grid = Grid(*(part.reshape(per_example) if part.ndim else part for part in grid))
        codes = self._padded(codes.reshape(x.shape), grid.zero_point.astype(codes.dtype))
        if self.groups > 1 and codes.shape[-1] == 1 and self.terms <= _MAX_DEPTHWISE_TAPS:
            totals = self._depthwise(codes, weight.values)
        else:
            patches = self._patches(codes)
            totals = multiply(_as_rows(patches), weight.values, weight.sums).swapaxes(0, 1)
            totals = totals.reshape(*patches.shape[:-1], totals.shape[-1])
        totals = totals.reshape(*totals.shape[:-2], weight.scale.size)
        per_channel = (1,) * (x.ndim - 1) + (-1,)
        scale, sums = weight.scale.reshape(per_channel), weight.sums.reshape(per_channel)
        return integer.rescale(totals, grid, scale, sums)

    def _padded(self, codes: Array, zero_point: Array) -> Array:
        """Pad and dilate with the zero point, which is the code that stands for 0.0.

        The result has the groups on an axis of their own, before the channels.
        """
        space = [
            (*ends, gap - 1) for ends, gap in zip(self.padding, self.input_dilation, strict=True)
        ]
        widths = [(0, 0, 0), *space, (0, 0, 0)]
        if zero_point.ndim == 0:
            codes = lax.pad(codes, zero_point, widths)
        else:
            codes = lax.pad(codes ^ zero_point, np.int8(0), widths) ^ zero_point
        return codes.reshape(*codes.shape[:-1], self.groups, codes.shape[-1] // self.groups)

    def _starts(self, codes: Array, along: int) -> range:
        """Where the windows start along one axis of space."""
        reach = (self._window[along] - 1) * self.weight_dilation[along]
        return range(0, codes.shape[1 + along] - reach, self.strides[along])

    def _tap(self, codes: Array, along: int, tap: int) -> Array:
        """What every window holds at one position along one axis."""
        starts, shift = self._starts(codes, along), tap * self.weight_dilation[along]
        return lax.slice_in_dim(codes, shift, starts.stop + shift, starts.step, 1 + along)

    def _patches(self, codes: Array) -> Array:
        # Patches are built one axis at a time, so a 7x7 window takes 14 slices and not 49.
        for along, taps in reversed(list(enumerate(self._window))):
            if taps <= _MAX_SLICES:
                codes = jnp.concatenate([self._tap(codes, along, tap) for tap in range(taps)], -1)
            else:
                shifts = np.arange(taps) * self.weight_dilation[along]
                index = np.add.outer(self._starts(codes, along), shifts)
                codes = jnp.moveaxis(jnp.take(codes, index, 1 + along, mode="clip"), 2 + along, -2)
                codes = lax.collapse(codes, codes.ndim - 2)
        return codes

    def _depthwise(self, codes: Array, matrices: Array) -> Array:
        """Add up shifted and weighted copies of the input, for groups of one channel each."""
        products, total = [], jnp.int32 if matrices.dtype == np.int8 else jnp.float32
        for term, position in enumerate(itertools.product(*map(range, self._window))):
            shifted = codes
            for along, tap in enumerate(position):
                shifted = self._tap(shifted, along, tap)
            factors = lax.expand_dims(matrices[:, term], range(codes.ndim - 2))
            products.append(shifted.astype(total) * factors.astype(total))
        return functools.reduce(operator.add, products)


def _as_rows(patches: Array) -> Array:
    return lax.collapse(patches, 0, patches.ndim - 2).swapaxes(0, 1)

"""Two batches of pictures. A picture is a row."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from metrix._kernels import order, reduce
from metrix._util import checks
from metrix._util.messages import Message, Option
from metrix._util.typing import Shape
from metrix.accumulators._weights import along_rows
from metrix.inputs._base import Inputs, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout
from metrix.inputs._numbers import PairRows, Pairs

_MAX_CHANNELS_OF_A_PHOTO, _MAX_CHANNELS = 4, 16
# Resizing and sharpening take a picture a little beyond its range.
_OVERSHOOT = 1.5


@dataclasses.dataclass(frozen=True)
class Pictures(Inputs):
    """Pictures of one shape, which a metric is given as `PictureRows`.

    Args:
        channel_axis: -1 or 3 for (N, H, W, C), 1 or -3 for (N, C, H, W), and None for (N, H, W).
        data_range: the greatest possible pixel value less the least.
        min_size: the least height and width.
    """

    channel_axis: int | None
    data_range: float
    min_size: int = 1
    _takes_ignore_label = False

    def __post_init__(self) -> None:
        checks.choice("channel_axis", self.channel_axis, (-1, 3, 1, -3, None))

    @property
    def pixel_axes(self) -> tuple[int, int]:
        """The axes of the height and of the width."""
        return (2, 3) if self.channel_axis in (1, -3) else (1, 2)

    def _layout(self, arrays: Arrays) -> Layout:
        labels, preds = arrays.labels.shape, arrays.preds.shape
        if labels != preds:
            raise ValueError(f"the pictures {labels} and their predictions {preds} differ in shape")
        if len(preds) != (3 if self.channel_axis is None else 4):
            raise ValueError(
                f"pictures of shape {preds} don't fit channel_axis={self.channel_axis}; pass -1 "
                "for (N, H, W, C), 1 for (N, C, H, W) or None for (N, H, W), and one picture as "
                "picture[None]"
            )
        height, width = (preds[axis] for axis in self.pixel_axes)
        if min(height, width) < self.min_size:
            fault = (
                f"pictures of shape {preds} have {height} x {width} pixels, fewer than the "
                f"window's {self.min_size} x {self.min_size}; "
            )
            if self.channel_axis in (-1, 3) and height <= _MAX_CHANNELS_OF_A_PHOTO:
                raise ValueError(
                    Message(fault, "for (N, C, H, W), pass ", Option("channel_axis", 1))
                )
            raise ValueError(f"{fault}enlarge them, or use PSNR")
        within = tuple(range(1, len(preds)))
        return Layout(preds[:1], within, within)

    def _rows(self, batch: TracedBatch, layout: Layout) -> "PictureRows":
        return PictureRows(batch, layout, self)

    @property
    def _padded_axes(self) -> Shape:
        return self.pixel_axes

    def _explain(self, cause: Cause) -> str:
        if cause not in (Cause.BAD_LABEL, Cause.BAD_PREDICTION):
            return cause.explanation
        return (
            f"{'an original' if cause is Cause.BAD_LABEL else 'a predicted'} picture whose values "
            f"spread far wider than data_range={self.data_range:g}; pass both on one scale, with a "
            "data_range of 255 for bytes, 1 for values from 0 to 1, and 2 for those from -1 to 1"
        )


class PictureRows(PairRows):
    """What `summarize` receives for `Pictures`. They may be padded below and to the right."""

    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Pictures) -> None:
        super().__init__(batch, layout, Pairs())
        self._inputs = inputs

    def mean(self, values: Array, margin: int = 0) -> Array:
        """Each picture's mean of values that are laid out as it is, but smaller by a margin.

        One long float32 sum would drift, so it is taken in two steps.
        """
        count: Array | float = float(math.prod(values.shape[1:]))
        if (sizes := self._batch.arrays.width) is not None:
            values = jnp.where(self._is_inside(values, margin), values, 0)
            channels = count / math.prod(values.shape[axis] for axis in self._inputs.pixel_axes)
            count = (sizes - margin).astype(jnp.float32).prod(axis=1) * channels
        line = values.shape[-1] if values.shape[-1] > _MAX_CHANNELS else math.prod(values.shape[2:])
        sums = reduce.alone(reduce.total(values.reshape(len(values), -1, line)), 2)
        return jnp.divide(sums.sum(axis=1), count)

    def _is_inside(self, values: Array, margin: int = 0) -> Array:
        sizes = self._batch.arrays.width
        if sizes is None:
            return jnp.ones((), bool)
        down, across = (
            lax.broadcasted_iota(jnp.int32, values.shape, axis) + margin < along_rows(size, values)
            for axis, size in zip(self._inputs.pixel_axes, sizes.T, strict=True)
        )
        return jnp.logical_and(down, across)

    def _faults(self) -> dict[Cause, Array]:
        faults = super()._faults() | {Cause.BAD_LABEL: self._is_too_wide(self.labels)}
        # A network's own outputs may overshoot by any amount, and that is its error.
        if not jnp.issubdtype(self._given[1].dtype, jnp.floating):
            faults[Cause.BAD_PREDICTION] = self._is_too_wide(self.preds)
        return faults

    def _is_too_wide(self, pictures: Array) -> Array:
        keys, is_inside = order.key(pictures), self._is_inside(pictures)
        both = (jnp.where(is_inside, x, -(2**31)).reshape(len(x), -1) for x in (~keys, keys))
        inverted_low, high = reduce.fused(list(map(reduce.maximum, both)), 1)
        spread = order.from_key(high) - order.from_key(~inverted_low)
        return spread > _OVERSHOOT * self._inputs.data_range

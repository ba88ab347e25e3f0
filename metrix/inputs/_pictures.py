"""Two batches of pictures. A picture is a row."""

import dataclasses
import math

import numpy as np
from jax import Array

from metrix._kernels import order, reduce, wide
from metrix._util import checks
from metrix._util.arrays import indices_along, xp
from metrix._util.typing import Shape
from metrix.accumulators._weights import along_rows
from metrix.inputs._base import Inputs, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout
from metrix.inputs._numbers import PairRows, Pairs

_MAX_CHANNELS_OF_A_PHOTO, _MAX_CHANNELS = 4, 16
# Resizing and sharpening take a picture a little beyond its range.
_OVERSHOOT = 1.5
# A network's own outputs may overshoot by far more, and that is its error, but not by this much.
_OTHER_SCALE = 32
# From this range on, floats no larger than 1 are all but black.
_RANGE_OF_BYTES = 100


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
    cause_if_in_all = Cause.TOO_DIM

    def __post_init__(self) -> None:
        checks.choice("channel_axis", self.channel_axis, (-1, 3, 1, -3, None))

    @property
    def pixel_axes(self) -> tuple[int, int]:
        """The axes of the height and of the width."""
        return (2, 3) if self.channel_axis in (1, -3) else (1, 2)

    @property
    def cost_on_numpy(self) -> int:
        # A sliding window takes about 250 ns and 180 bytes for each pixel.
        return 64 if self.min_size > 1 else super().cost_on_numpy

    def layout(self, arrays: Arrays) -> Layout:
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
                raise ValueError(f"{fault}for (N, C, H, W), pass channel_axis=1")
            raise ValueError(f"{fault}enlarge them, or use PSNR")
        within = tuple(range(1, len(preds)))
        return Layout(preds[:1], within, within)

    def rows(self, batch: TracedBatch, layout: Layout) -> "PictureRows":
        return PictureRows(batch, layout, self)

    @property
    def padded_axes(self) -> Shape:
        return self.pixel_axes

    def explain(self, cause: Cause) -> str:
        own = {
            Cause.BAD_LABEL: "an original picture whose values spread far wider than",
            Cause.BAD_PREDICTION: "a predicted picture and an original that spread far wider than",
            Cause.TOO_DIM: "floats no larger than about 1, and no row had more, despite",
        }
        if cause not in own:
            return cause.explanation
        return (
            f"{own[cause]} data_range={self.data_range:g}; pass both on one scale, with a "
            "data_range of 255 for bytes, 1 for values from 0 to 1, and 2 for those from -1 to 1"
        )

    def name_of(self, cause: Cause) -> str:
        return "too_dim" if cause is Cause.TOO_DIM else super().name_of(cause)


class PictureRows(PairRows):
    """What `summarize` receives for `Pictures`. They may be padded below and to the right."""

    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Pictures) -> None:
        super().__init__(batch, layout, Pairs())
        self._inputs = inputs

    def mean(self, values: Array, margin: int = 0, halvings: int = 0) -> Array:
        """Each picture's mean of values that are laid out as it is, but halved and less a margin.

        One long float32 sum would drift, so it is taken in two steps.
        """
        count: Array | float = float(math.prod(values.shape[1:]))
        if (sizes := self._batch.arrays.width) is not None:
            values = xp.where(self._is_inside(values, margin, halvings), values, 0)
            channels = count / math.prod(values.shape[axis] for axis in self._inputs.pixel_axes)
            count = ((sizes >> halvings) - margin).astype(np.float32).prod(axis=1) * channels
        line = values.shape[-1] if values.shape[-1] > _MAX_CHANNELS else math.prod(values.shape[2:])
        sums = reduce.alone(reduce.total(values.reshape(len(values), -1, line)), 2)
        return xp.divide(sums.sum(axis=1), count)

    def _is_inside(self, values: Array, margin: int = 0, halvings: int = 0) -> Array:
        sizes = self._batch.arrays.width
        if sizes is None:
            return xp.ones_like(values, bool, shape=())
        down, across = (
            indices_along(values, axis) + margin < along_rows(size >> halvings, values)
            for axis, size in zip(self._inputs.pixel_axes, sizes.T, strict=True)
        )
        return xp.logical_and(down, across)

    def faults(self) -> dict[Cause, Array]:
        (low, high), (least, most) = map(self._bounds, (self.labels, self.preds))
        are_floats = [wide.is_float(x) for x in (self.exact_labels, self.exact_preds)]
        data_range, spread = (
            self._inputs.data_range,
            xp.maximum(high, most) - xp.minimum(low, least),
        )
        limit = (_OTHER_SCALE if are_floats[1] else _OVERSHOOT) * data_range
        faults = super().faults() | {Cause.BAD_LABEL: high - low > _OVERSHOOT * data_range}
        is_too_wide = (spread > limit) & xp.isfinite(spread)
        faults[Cause.BAD_PREDICTION] = is_too_wide | faults.get(Cause.BAD_PREDICTION, False)
        if are_floats[0] and data_range >= _RANGE_OF_BYTES:
            peak = xp.maximum(high, -low)
            peak = xp.where(peak > 0, peak, spread)  # A black original is on any scale.
            faults[Cause.TOO_DIM] = (peak > 0) & (peak <= _OVERSHOOT)
        return faults

    def _bounds(self, pictures: Array) -> tuple[Array, Array]:
        """Each picture's least and greatest value."""
        keys, is_inside = order.key(pictures), self._is_inside(pictures)
        both = (xp.where(is_inside, x, -(2**31)).reshape(len(x), -1) for x in (~keys, keys))
        inverted_low, high = reduce.fused(list(map(reduce.maximum, both)), 1)
        return order.from_key(~inverted_low), order.from_key(high)

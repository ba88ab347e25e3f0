"""Two batches of pictures. A picture is a row."""

import dataclasses

from metrix._util import checks
from metrix._util.messages import Message, Option
from metrix.inputs._base import Inputs, TracedBatch
from metrix.inputs._layout import Arrays, Layout
from metrix.inputs._numbers import PairRows, Pairs

_MAX_CHANNELS_OF_A_PHOTO = 4


@dataclasses.dataclass(frozen=True)
class Pictures(Inputs):
    """Pictures of one shape, which a metric is given as `PairRows` in that shape.

    Args:
        channel_axis: -1 or 3 for (N, H, W, C), 1 or -3 for (N, C, H, W), and None for (N, H, W).
        min_size: the least height and width.
    """

    channel_axis: int | None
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

    def _rows(self, batch: TracedBatch, layout: Layout) -> PairRows:
        return PairRows(batch, layout, Pairs())

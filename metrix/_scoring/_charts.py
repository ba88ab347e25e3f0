"""The page's small charts, as inline SVG. They hold numbers only, never a user's text."""

import math

import numpy as np

from metrix._scoring._layers import Inputs
from metrix._scoring._verdict import Difference


def interval(difference: Difference, max_drop: float | None) -> str:
    """The difference and its interval against zero, with the drops that are not allowed shaded."""
    low, high = difference.interval
    if not math.isfinite(high - low):
        return ""
    reach = 1.2 * max(abs(low), abs(high), max_drop or 0) or 1

    def x(value: float) -> float:
        return 110 + 110 * value / reach

    shade = ""
    if max_drop is not None:
        left = 0 if difference.higher_is_better else x(max_drop)
        shade = f'<rect class="over" x="{left:.1f}" width="{x(-max_drop):.1f}" height="24"/>'
    return _svg(
        220,
        24,
        "The difference and its 95% interval, against zero",
        f'{shade}<path class="axis" d="M110 0V24"/>'
        f'<path class="span" d="M{x(low):.1f} 7v10m0 -5H{x(high):.1f}m0 -5v10"/>'
        f'<circle class="ink" cx="{x(difference.delta):.1f}" cy="12" r="4"/>',
    )


def histogram(inputs: Inputs) -> str:
    """Counts on a logarithmic scale, over a band that marks the chosen range."""
    low, high = inputs.edges[[0, -1]]
    heights = np.log1p(inputs.counts)
    heights *= 64 / (heights.max() or 1)
    width = 280 / len(heights)

    def x(value: float) -> float:
        return float(280 * (value - low) / (high - low))

    bars = "".join(f"V{70 - height:.0f}h{width:.2f}" for height in heights)
    shapes = f'<path class="ink" d="M0 70{bars}V70z"/>'
    if inputs.range is not None:
        left, right = map(x, inputs.range)
        shapes = (
            f'<rect class="band" x="{left:.1f}" width="{right - left:.1f}" height="70"/>{shapes}'
            f'<path class="edge" d="M{left:.1f} 0V70M{right:.1f} 0V70"/>'
        )
    ends = f'<text y="84">{low:.3g}</text><text x="280" y="84" text-anchor="end">{high:.3g}</text>'
    return _svg(280, 88, "Histogram of the layer's inputs", shapes + ends)


def _svg(width: int, height: int, label: str, shapes: str) -> str:
    size = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
    return f'<svg {size} role="img" aria-label="{label}">{shapes}</svg>'

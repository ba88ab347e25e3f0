"""Where things lie on the page's charts. `templates/charts.html` draws them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        """Up to six round numbers."""
        least = (self.high - self.low) / 6
        unit = 10 ** math.floor(math.log10(least))
        step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= least)
        first, last = math.ceil(self.low / step), math.floor(self.high / step)
        return [step * index for index in range(first, last + 1)]


class Point(NamedTuple):
    """A model's quality with its interval. `kind` is its CSS class."""

    label: str
    kind: str
    value: float
    low: float
    high: float


class Scatter:
    """Points against costs, which `show` spells. `limit` is the worst value allowed, or NaN."""

    left, right, top, bottom = 52, 410, 8, 238

    def __init__(
        self,
        title: str,
        placed: Sequence[tuple[Point, float]],
        show: Callable[[float], str],
        limit: float,
        higher_is_better: bool | None,
    ) -> None:
        self.title, self.show, self.limit = title, show, limit
        values = [end for it, _ in placed for end in (it.value, it.low, it.high)]
        values = list(filter(math.isfinite, [*values, limit]))
        margin = 0.08 * (max(values) - min(values)) or 0.01 * abs(values[0]) or 0.01
        ends = (self.bottom, self.top) if higher_is_better else (self.top, self.bottom)
        self.x = Axis(0, 1.08 * max(cost for _, cost in placed), self.left, self.right)
        self.y = Axis(min(values) - margin, max(values) + margin, *ends)
        self.spots = [(it, (self.x(cost), self.y(it.value))) for it, cost in placed]

    def is_crowded(self, x: float, y: float) -> bool:
        """Whether a label to the right of this spot would cover another point."""
        return any((a, b) > (x, y) and a - x < 18 and abs(b - y) < 10 for _, (a, b) in self.spots)

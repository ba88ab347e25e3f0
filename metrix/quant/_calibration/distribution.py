"""The summary of one layer's input, as NumPy arrays that keep only the bins in use."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metrix._kernels.bins import float_bin_edges
from metrix._util.typing import Floats
from metrix.quant._calibration.activations import (
    BINS,
    MANTISSA_BITS,
    NON_FINITE,
    ZEROS,
    Activations,
)

Integers: TypeAlias = NDArray[np.int64]

_DIRECTIONS = 8
# Other inputs will differ, so this share of the directions' energy counts as left out too.
_DAMPING = 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class Distribution:
    """Each channel's extremes, `sums` as in `Activations`, and the counts of the bins in use.

    A channel that has had no finite value has a low of infinity and a high of minus infinity.
    """

    lows: Floats
    highs: Floats
    sums: Floats
    bins: Integers
    counts: Integers
    zeros: int
    non_finite: int

    @classmethod
    def of(cls, seen: Activations) -> Self:
        cells = seen.counts
        bins = np.flatnonzero(cells[:BINS])
        # Adding zero turns -0.0 into 0.0: which of them is the extreme depends on their order.
        lows, highs = (
            np.asarray(x, np.float64) + 0 for x in (seen.channels.low, seen.channels.high)
        )
        sums = np.nan_to_num(np.asarray(seen.sums, np.float64), posinf=0, neginf=0)
        return cls(lows, highs, sums, bins, cells[bins], int(cells[ZEROS]), int(cells[NON_FINITE]))

    def with_estimated_sums(self) -> Self:
        """For a file without them. Every mean is put equally far up its own channel's range."""
        lows, highs = np.nan_to_num(self.channel_ranges())
        rows, total = self.finite / max(len(lows), 1), np.mean(self.spans(), axis=0) @ self.counts
        share = (total - rows * lows.sum()) / ((highs - lows).sum() or 1)
        return dataclasses.replace(self, sums=(rows * lows + share * (highs - lows))[None])

    def merge(self, other: Self) -> Self:
        bins = np.union1d(self.bins, other.bins)
        counts = np.zeros_like(bins)
        for part in (self, other):
            counts[np.searchsorted(bins, part.bins)] += part.counts
        rows = min(len(self.sums), len(other.sums))
        return type(self)(
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
            self.sums[:rows] + other.sums[:rows],
            bins,
            counts,
            self.zeros + other.zeros,
            self.non_finite + other.non_finite,
        )

    @property
    def finite(self) -> int:
        return int(self.counts.sum()) + self.zeros

    @property
    def extremes(self) -> tuple[float, float]:
        return float(self.lows.min()), float(self.highs.max())

    def directions(self, factors: Sequence[float] | None) -> Floats:
        """The main directions of the input, once it is divided by `factors`, as rows.

        They are the principal components of a narrow input, with its mean left in, and the mean
        of any other. Their unit is the typical size of what they leave out.
        """
        moments = self.sums * len(self.lows) / max(self.finite, 1)
        found = moments[:1].clip(*np.nan_to_num(self.channel_ranges()))
        if len(moments) > 1:
            sizes, vectors = np.linalg.eigh(moments[1:])
            found = (vectors * np.sqrt(sizes.clip(0))).T[-_DIRECTIONS:]
        whole = np.mean(self.spans(), axis=0) ** 2 @ self.counts / max(self.finite, 1)
        share = min(np.sum(found**2) / len(self.lows) / (whole or 1), 1)
        found = found / np.asarray(factors or 1)
        unit = np.sum(found**2) / len(self.lows) * (1 - share + _DAMPING * share) or 1
        return np.asarray(found * np.sqrt(share / unit))

    def spans(self) -> tuple[Floats, Floats]:
        """Where each bin starts and ends, within the extremes."""
        edges = _edges()
        return edges[self.bins].clip(*self.extremes), edges[self.bins + 1].clip(*self.extremes)

    def count_below(self, points: Floats) -> Floats:
        """How many nonzero values lie under each point, if each bin's are spread evenly."""
        if not len(self.bins):
            return np.zeros_like(points)
        after, knots = np.cumsum(self.counts), np.stack(self.spans(), axis=1).ravel()
        below = np.stack([after - self.counts, after], axis=1).ravel()
        return np.asarray(np.interp(points, knots, below))

    def channel_ranges(self) -> tuple[Floats, Floats]:
        """Each channel's extremes, or NaN if it has had no finite value."""
        has_values = self.lows <= self.highs
        return np.where(has_values, self.lows, np.nan), np.where(has_values, self.highs, np.nan)


@functools.cache
def _edges() -> Floats:
    return float_bin_edges(MANTISSA_BITS)

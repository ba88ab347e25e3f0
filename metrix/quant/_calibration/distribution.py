"""The summary of one layer's input, as NumPy arrays that keep only the bins in use."""

import dataclasses
import functools
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metrix._kernels.bins import float_bin_edges
from metrix.quant._calibration.activations import (
    BINS,
    MANTISSA_BITS,
    NON_FINITE,
    ZEROS,
    Activations,
)
from metrix.quant._stored import Json, check, decode_range, field, whole

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]


@dataclasses.dataclass(frozen=True, eq=False)
class Distribution:
    """Each channel's extremes, and the counts of the bins that are not empty.

    A channel that has had no finite value has a low of infinity and a high of minus infinity.
    """

    lows: Floats
    highs: Floats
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
        return cls(lows, highs, bins, cells[bins], int(cells[ZEROS]), int(cells[NON_FINITE]))

    def merge(self, other: Self) -> Self:
        bins = np.union1d(self.bins, other.bins)
        counts = np.zeros_like(bins)
        for part in (self, other):
            counts[np.searchsorted(bins, part.bins)] += part.counts
        return type(self)(
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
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

    def spans(self) -> tuple[Floats, Floats]:
        """Where each bin starts and ends, within the extremes."""
        edges = _edges()
        return edges[self.bins].clip(*self.extremes), edges[self.bins + 1].clip(*self.extremes)

    def count_below(self, points: Floats) -> Floats:
        """How many nonzero values lie under each point, if each bin's are spread evenly."""
        after = np.cumsum(self.counts)
        knots = np.stack(self.spans(), axis=1).ravel()
        return np.asarray(
            np.interp(points, knots, np.stack([after - self.counts, after], 1).ravel())
        )

    def encode(self) -> dict[str, Json]:
        seen = self.lows <= self.highs
        pairs = zip(self.lows.tolist(), self.highs.tolist(), seen, strict=True)
        return {
            "channels": [[low, high] if has_values else None for low, high, has_values in pairs],
            "zeros": self.zeros,
            "non_finite": self.non_finite,
            "bins": self.bins.tolist(),
            "counts": self.counts.tolist(),
        }

    @classmethod
    def decode(cls, record: Json) -> Self:
        channels = [_decode_channel(each) for each in field(record, "channels", list)]
        bins = [whole(each, "bins") for each in field(record, "bins", list)]
        counts = [whole(each, "counts", least=1) for each in field(record, "counts", list)]
        zeros, non_finite = (whole(record.get(name), name) for name in ("zeros", "non_finite"))
        check(len(bins) == len(counts), "'bins' and 'counts' differ in length")
        check(bins == sorted(set(bins)) and max(bins, default=0) < BINS, "'bins' is out of order")
        finite = whole(sum(counts) + zeros, "counts")
        has_values = any(low <= high for low, high in channels)
        check(has_values == bool(finite), "'channels' and 'counts' disagree")
        lows, highs = np.array(channels, np.float64).reshape(-1, 2).T
        return cls(
            lows, highs, np.array(bins, np.int64), np.array(counts, np.int64), zeros, non_finite
        )


def _decode_channel(pair: Json) -> tuple[float, float]:
    return (np.inf, -np.inf) if pair is None else decode_range(pair, "channels")


@functools.cache
def _edges() -> Floats:
    return float_bin_edges(MANTISSA_BITS)

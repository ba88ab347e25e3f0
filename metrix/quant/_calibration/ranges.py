"""Ways to choose the range that a layer's 256 input codes cover."""

import math
import numbers

import numpy as np

from metrix._util import checks
from metrix._util.typing import Floats
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._layers import Range

METHODS = ("minmax", "percentile", "entropy", "mse")
PERCENTILE = 99.999

_STEPS = 255
_ENTROPY_BINS = 4096
_CANDIDATES = 128
# The KL divergence alone would clip most of a spiky histogram, so at most this share is clipped.
_MAX_CLIPPED = 1e-3


def range_or_none(seen: Distribution, method: str, percentile: float = PERCENTILE) -> Range | None:
    return choose_range(seen, method, percentile) if seen.finite else None


def choose_range(seen: Distribution, method: str, percentile: float = PERCENTILE) -> Range:
    """The range of a distribution that has finite values. It lies within their extremes."""
    checks.choice("method", method, METHODS)
    if not (isinstance(percentile, numbers.Real) and 50 < percentile <= 100):
        raise ValueError(f"percentile must be over 50 and at most 100; got {percentile!r}")
    if percentile != PERCENTILE and method != "percentile":
        raise ValueError(f"percentile= would do nothing with method={method!r}; leave it out")
    least, greatest = seen.extremes
    if method == "minmax" or least == greatest or not len(seen.bins):
        return least, greatest
    if method == "percentile":
        low, high = (_quantile(seen, share / 100) for share in (100 - percentile, percentile))
    else:
        low, high = _entropy(seen) if method == "entropy" else _least_squares(seen)
    if low == high == 0:  # The input is so sparse that every value with any effect was clipped.
        return least, greatest
    return float(np.clip(low, least, greatest)), float(np.clip(high, least, greatest))


def _quantile(seen: Distribution, share: float) -> float:
    """As `numpy.quantile`, zeros included, to the width of a bin."""
    starts, ends = seen.spans()
    middle = np.searchsorted(starts, 0)
    starts, ends = np.insert(starts, middle, 0), np.insert(ends, middle, 0)
    counts = np.insert(seen.counts, middle, seen.zeros)
    after, last = np.cumsum(counts), seen.finite - 1

    def ranked(rank: int) -> float:
        if rank == 0 or rank >= last:
            return seen.extremes[rank > 0]
        at = np.searchsorted(after, rank, side="right")
        return float(ends[at] - (ends[at] - starts[at]) * (after[at] - rank - 0.5) / counts[at])

    rank, fraction = divmod(share * last, 1)
    return (1 - fraction) * ranked(int(rank)) + fraction * ranked(int(rank) + 1)


def _least_squares(seen: Distribution) -> Range:
    """The range, of a grid of candidates, with the least error from clipping and rounding."""
    values, counts = np.mean(seen.spans(), axis=0), seen.counts.astype(np.float64)
    shares = np.linspace(1, 0, _CANDIDATES, endpoint=False)
    lows, highs = min(seen.extremes[0], 0) * shares, max(seen.extremes[1], 0) * shares
    clipped_below = np.maximum(lows[:, None] - values, 0) ** 2 @ counts
    clipped_above = np.maximum(values - highs[:, None], 0) ** 2 @ counts

    # A value within half a step of zero is rounded to zero, so its squared error is its square.
    # Any other value has a mean squared error of step**2 / 12.
    step = (highs - lows[:, None]) / _STEPS
    by_size = np.argsort(abs(values))
    small = np.searchsorted(abs(values[by_size]), step / 2)
    number, energy = (np.cumsum([0, *each[by_size]]) for each in (counts, counts * values**2))
    rounding = energy[small] + (number[-1] - number[small]) * step**2 / 12

    error = clipped_below[:, None] + clipped_above + rounding
    row, column = np.unravel_index(error.argmin(), error.shape)
    return float(lows[row]), float(highs[column])


def _entropy(seen: Distribution) -> Range:
    """The range at which quantizing changes the histogram of the nonzero magnitudes least."""
    below, above = max(-seen.extremes[0], 0), max(seen.extremes[1], 0)
    sizes = np.maximum(*np.abs(seen.spans()))
    by_size = np.argsort(sizes)
    total = seen.counts.sum()
    bulk = sizes[by_size][
        np.searchsorted(seen.counts[by_size].cumsum(), total * (1 - _MAX_CLIPPED))
    ]
    if not bulk:
        return seen.extremes
    # A far outlier must not leave the bulk of the values in a handful of bins.
    top = min(max(below, above), 16 * bulk)
    edges = np.linspace(0, top, _ENTROPY_BINS + 1)[1:-1]
    counts = np.diff(seen.count_below(edges) - seen.count_below(-edges), prepend=0, append=total)
    levels = round(_STEPS * bulk / (min(below, bulk) + min(above, bulk)))
    limit = top * bins_to_keep(np.maximum(counts, 0), levels) / _ENTROPY_BINS
    return -limit, limit


def bins_to_keep(counts: Floats, levels: int) -> int:
    """How many leading bins to keep, for the least KL divergence once they merge into `levels`."""
    least = np.searchsorted(np.cumsum(counts), counts.sum() * (1 - _MAX_CLIPPED)) + 1
    candidates = np.linspace(len(counts), max(least, levels), _CANDIDATES).round().astype(int)
    return int(min(candidates, key=lambda kept: _divergence(counts, kept, levels)))


def _divergence(counts: Floats, kept: int, levels: int) -> float:
    clipped = counts[:kept].astype(np.float64)
    clipped[-1] += counts[kept:].sum()
    level, used = np.arange(kept) * levels // kept, clipped > 0
    # Each level's values are spread over the bins that it covers and that are not empty.
    spread = np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, used), 1)
    before, after = clipped[used], np.maximum(spread[level][used], math.ulp(1) * clipped.sum())
    before, after = before / before.sum(), after / after.sum()
    return float(before @ np.log(before / after))

"""The mean, its interval and the quantiles of a stream of numbers, in constant memory."""

import numpy as np
from numpy.typing import NDArray

from metrix._scoring.folds import FOLDS, deal
from metrix._scoring.intervals import Jackknife, Misses, OneSided
from metrix._scoring.verdict import Difference, difference_of
from metrix._util.typing import Floats, HostArray

_BINS_PER_OCTAVE, _LEAST_EXPONENT, _OCTAVES = 128, -60, 80


class FoldedMean:
    """The mean of a figure that is `ideal` for equal models, with a total for each fold.

    Args:
        ideal: 1 for a figure that can only fall, and 0 for one that can only rise.
        is_share: whether each value is 0 or 1.
    """

    def __init__(self, ideal: float, *, is_share: bool = False) -> None:
        self._ideal, self._is_share, self._is_weighted = ideal, is_share, False
        self._sums, self._weights = np.zeros((2, FOLDS))
        self._counts, self._examples = np.zeros((2, FOLDS), np.int64)

    def add(
        self, values: HostArray, examples: NDArray[np.intp], weights: Floats | None = None
    ) -> None:
        """Add values. Those with the same number in `examples` stay in one fold."""
        distinct, owners = np.unique(examples, return_inverse=True)
        folds = deal(int(self._examples.sum()), len(distinct), FOLDS)
        self._is_weighted |= weights is not None and bool((weights != 1).any())
        self._examples += np.bincount(folds, minlength=FOLDS)
        self._counts += np.bincount(folds[owners], minlength=FOLDS)
        self._weights += np.bincount(folds[owners], weights, minlength=FOLDS)
        self._sums += np.bincount(folds[owners], _weighted(values, weights), minlength=FOLDS)

    @property
    def count(self) -> int:
        return int(self._counts.sum())

    def difference(self) -> Difference:
        """The mean as the candidate's value, beside the baseline's against itself."""
        total, weight = self._sums.sum(), self._weights.sum()
        mean, used = float(total / weight), self._examples > 0
        evidence: Misses | Jackknife
        if self._is_share and self.count == self._examples.sum() and not self._is_weighted:
            evidence = Misses(self.count - int(total), self.count)
        else:
            with np.errstate(invalid="ignore"):
                without = (total - self._sums[used]) / (weight - self._weights[used])
            left_out = np.stack([np.full_like(without, self._ideal), without], axis=1)
            values = np.array([self._ideal, mean])
            evidence = Jackknife.of(values, left_out, self._examples[used], is_share=self._is_share)
        falls = self._ideal > 0
        return difference_of(self._ideal, mean, OneSided(evidence, falls), higher_is_better=falls)


class Quantiles:
    """Quantiles of numbers from 0 up, to within 0.6%, from a histogram with logarithmic bins."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS_PER_OCTAVE * _OCTAVES + 1)
        self._sums = np.zeros(len(self._counts))

    def add(self, values: Floats, weights: Floats | None = None) -> None:
        with np.errstate(divide="ignore"):
            octaves = np.nan_to_num(np.log2(values), nan=np.inf).clip(_LEAST_EXPONENT)
        bins = ((octaves - _LEAST_EXPONENT).clip(max=_OCTAVES) * _BINS_PER_OCTAVE).astype(np.intp)
        self._counts += np.bincount(bins, weights, minlength=len(self._counts))
        self._sums += np.bincount(bins, _weighted(values, weights), minlength=len(self._counts))

    def at(self, share: float) -> float:
        """The mean of the first bin up to which `share` of the values lie. NaN comes last."""
        below = self._counts.cumsum()
        index = np.searchsorted(below, share * below[-1])
        return float(self._sums[index] / self._counts[index])


def _weighted(values: HostArray, weights: Floats | None) -> HostArray:
    return values if weights is None else values * weights

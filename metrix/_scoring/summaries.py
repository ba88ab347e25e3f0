"""The mean, its interval and the quantiles of a stream of numbers, in constant memory."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from metrix._scoring.jackknife import FOLDS
from metrix._statistics.estimates import Estimate, Scale
from metrix._statistics.intervals import Evidence, Jackknife
from metrix._statistics.proportions import Misses
from metrix._statistics.verdict import Difference, difference_of
from metrix._util.typing import Floats, HostArray
from metrix.accumulators._folds import fold_of

_BINS_PER_OCTAVE, _LEAST_EXPONENT, _OCTAVES = 128, -60, 80


AGREEMENT = Scale(0, 1)
COSINE = Scale(-1, 1, broken=0, is_continuous=True)  # Unrelated vectors are nearly orthogonal.
DIVERGENCE = Scale(0, is_continuous=True)
LOSS = Scale(is_continuous=True)


class KeptPositions(NamedTuple):
    """Flat indices into a batch's outputs, with the example, the weight and the cluster of each."""

    indices: NDArray[np.intp]
    examples: NDArray[np.intp]
    weights: Floats | None
    clusters: NDArray[np.int32] | None

    def among(self, chosen: NDArray[np.bool_]) -> "KeptPositions":
        return KeptPositions._make(None if x is None else x[chosen] for x in self)


class FoldedMean:
    """The mean of a figure with one of the scales above, with a total for each fold."""

    def __init__(self, scale: Scale) -> None:
        self._scale, self._are_independent, self._has_clusters = scale, True, False
        self._sums, self._weights = np.zeros((2, FOLDS))
        self.count = self._examples = 0

    def add(self, values: HostArray, positions: KeptPositions) -> None:
        _, examples, weights, clusters = positions
        distinct, owners = np.unique(examples, return_inverse=True)
        folds = fold_of(self._examples + owners if clusters is None else clusters, FOLDS)
        is_plain = clusters is None and (weights is None or bool((weights == 1).all()))
        self._are_independent &= is_plain and len(distinct) == len(values)
        self._has_clusters |= clusters is not None
        self._examples += len(distinct)
        self.count += len(values)
        self._weights += np.bincount(folds, weights, minlength=FOLDS)
        self._sums += np.bincount(folds, _weighted(values, weights), minlength=FOLDS)

    def absorb(self, other: Self) -> None:
        # Each process numbers its examples from 0, and those of one number must not share a fold.
        turn = 0 if self._has_clusters or other._has_clusters else self._examples
        self._sums += np.roll(other._sums, turn)
        self._weights += np.roll(other._weights, turn)
        self.count, self._examples = self.count + other.count, self._examples + other._examples
        self._are_independent &= other._are_independent
        self._has_clusters |= other._has_clusters

    @property
    def mean(self) -> float:
        return float(self._sums.sum() / self._weights.sum())

    def interval(self) -> tuple[float, float]:
        low, high = self._jackknife().interval()
        return float(low), float(high)

    @np.errstate(all="ignore")
    def _jackknife(self, less: float = 0) -> Jackknife:
        moves = (self._sums - self.mean * self._weights) / (self._weights.sum() - self._weights)
        return Jackknife.of(Estimate.of(self.mean, moves, self._weights, self._scale), less=less)

    def difference(self) -> Difference:
        """The mean as the candidate's value, beside the baseline's against itself."""
        mean, falls = self.mean, self._scale != DIVERGENCE
        evidence: Evidence
        if self._scale == AGREEMENT and self._are_independent:
            evidence = Misses(self.count - int(self._sums.sum()), self.count)
        else:
            evidence = self._jackknife(less=falls)
        return difference_of(float(falls), mean, evidence, higher_is_better=falls)


class Quantiles:
    """Quantiles of numbers from 0 up, to within 0.6%, from a histogram with logarithmic bins."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS_PER_OCTAVE * _OCTAVES + 1)
        self._sums = np.zeros(len(self._counts))
        self.greatest = 0.0

    def add(self, values: Floats, weights: Floats | None = None) -> None:
        values = np.maximum(values, 0)  # An estimate may fall below by chance.
        self.greatest = float(values.max(initial=self.greatest))
        with np.errstate(divide="ignore"):
            octaves = np.nan_to_num(np.log2(values), nan=np.inf).clip(_LEAST_EXPONENT)
        bins = ((octaves - _LEAST_EXPONENT).clip(max=_OCTAVES) * _BINS_PER_OCTAVE).astype(np.intp)
        self._counts += np.bincount(bins, weights, minlength=len(self._counts))
        self._sums += np.bincount(bins, _weighted(values, weights), minlength=len(self._counts))

    def absorb(self, other: Self) -> None:
        self._counts += other._counts
        self._sums += other._sums
        self.greatest = float(np.maximum(self.greatest, other.greatest))

    def at(self, share: float) -> float:
        """The mean of the first bin up to which `share` of the values lie. NaN comes last."""
        below = self._counts.cumsum()
        index = np.searchsorted(below, share * below[-1])
        return float(self._sums[index] / self._counts[index])


def _weighted(values: HostArray, weights: Floats | None) -> HostArray:
    return values if weights is None else values * weights

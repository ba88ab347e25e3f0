"""The KL divergence between two models, each of which may give logits or probabilities."""

import itertools
from typing import NamedTuple, Self

import numpy as np

from metrix._scoring.distances import ScoreKind, divergences, log_probabilities
from metrix._scoring.summaries import DIVERGENCE, FoldedMean, KeptPositions, Quantiles
from metrix._util.typing import Floats, HostArray


class Interpretation(NamedTuple):
    """The divergences under one way of reading the two models' scores."""

    mean: FoldedMean
    quantiles: Quantiles


class Divergence:
    """The KL divergence of two models' scores, each of which may be logits or probabilities.

    It is measured in all four ways until the scores rule some out, so batching never matters.

    Args:
        from_logits: what the caller said of the baseline's scores, which they must bear out.
        declared: what the metrics say of them, which is used where the scores could be either.
    """

    def __init__(self, from_logits: bool | None, declared: bool | None) -> None:
        self._declared = declared if from_logits is None else from_logits
        self._baseline, self._candidate = ScoreKind(from_logits), ScoreKind()
        # Either model may give probabilities or logits, so all four pairings are measured. A key
        # has True for each model that is read as probabilities, and earlier keys are preferred.
        keys = itertools.product((True, False), repeat=2)
        self._readings = {key: Interpretation(FoldedMean(DIVERGENCE), Quantiles()) for key in keys}
        self._waiting: list[dict[tuple[bool, ...], Floats]] = []

    def watch(self, baseline: HostArray, candidate: HostArray) -> bool:
        """See some rows of a batch's scores. Returns whether both are now known to be logits."""
        self._baseline.add(baseline)
        self._candidate.add(candidate)
        self._readings = {key: it for key, it in self._readings.items() if self._allows(*key)}
        return list(self._readings) == [(False, False)]

    def as_logits(self, baseline: HostArray, candidate: HostArray) -> tuple[Floats, Floats]:
        """The rows under the reading that is preferred so far."""
        return _logits(baseline, self._key[0]), _logits(candidate, self._key[1])

    def measure(self, baseline: HostArray, candidate: HostArray) -> Floats:
        """Take the rows that were last watched. `commit` follows the last of a batch."""
        a = {way: _logits(baseline, way) for way in {key[0] for key in self._readings}}
        b = {way: _logits(candidate, way) for way in {key[1] for key in self._readings}}
        self._waiting.append({key: divergences(a[key[0]], b[key[1]]) for key in self._readings})
        return self._waiting[-1][self._key]

    def take(self, values: Floats) -> Floats:
        """`measure`, for divergences that have been found in another way."""
        self._waiting.append(dict.fromkeys(self._readings, values))
        return values

    def absorb(self, other: Self) -> None:
        self._baseline.absorb(other._baseline)
        self._candidate.absorb(other._candidate)
        self._readings = {key: it for key, it in self._readings.items() if key in other._readings}
        for key, (mean, quantiles) in self._readings.items():
            mean.absorb(other._readings[key].mean)
            quantiles.absorb(other._readings[key].quantiles)

    def commit(self, positions: KeptPositions) -> None:
        """Add the rows that were measured, as `FoldedMean.add` does."""
        for key, reading in self._readings.items() if self._waiting else ():
            values = np.concatenate([part[key] for part in self._waiting])
            reading.mean.add(values, positions)
            reading.quantiles.add(values, positions.weights)
        self._waiting.clear()

    @property
    def has_logits(self) -> bool:
        """Whether both models' scores are read as logits."""
        return not self.is_unclear and not any(self._key)

    @property
    def is_unclear(self) -> bool:
        """Whether the baseline's scores can't be read either way, as a sigmoid's can't."""
        if self._declared or self._baseline.is_distribution:
            return False
        return self._declared is False or self._baseline.is_bounded

    @property
    def reading(self) -> Interpretation | None:
        """The divergences, if any were measured and it is clear how to read the scores."""
        self._baseline.finish()
        reading = self._readings[self._key]
        return reading if reading.mean.count and not self.is_unclear else None

    @property
    def _key(self) -> tuple[bool, ...]:
        has_softmax = self._baseline.is_softmax or self._candidate.is_softmax
        return (False, False) if self._declared and not has_softmax else next(iter(self._readings))

    def _allows(self, baseline: bool, candidate: bool) -> bool:
        # A quantized softmax need not sum to 1, so beside probabilities its range is enough.
        fits = self._candidate.is_bounded if baseline else self._candidate.is_distribution
        return (self._baseline.is_distribution or not baseline) and (fits or not candidate)


def _logits(scores: HostArray, is_probability: bool) -> Floats:
    return log_probabilities(scores) if is_probability else np.asarray(scores, np.float64)

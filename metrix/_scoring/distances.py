"""Distances between two models' outputs, on the host and in float64."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np

from metrix._util.typing import Floats, HostArray

_CHUNK = 2**16  # This many values are widened at a time, so that float64 copies stay small.
_ROUNDING = 0.02  # A softmax in bfloat16 sums to within this of 1.
_RULED_OUT = 1e3  # A logit this far below its row's largest has a probability of exactly 0.


class Noise:
    """The power of a reference's outputs, and that of another model's errors against them."""

    def __init__(self) -> None:
        self.count = 0
        self._signal = self._noise = 0.0

    @np.errstate(all="ignore")
    def add(self, reference: HostArray, other: HostArray) -> None:
        reference, other = reference.ravel(), other.ravel()
        self.count += len(reference)
        for start in range(0, len(reference), _CHUNK):
            a, b = (np.asarray(x[start : start + _CHUNK], np.float64) for x in (reference, other))
            if (infinite := np.isinf(a)).any():  # Equal infinities rule out the same class.
                counted = ~(infinite & (a == b))
                a, b = a[counted], b[counted]
            error = a - b
            self._signal += float(_dots(a, a))
            self._noise += float(_dots(error, error))

    def add_powers(self, signal: float, noise: float, count: int) -> None:
        self._signal, self._noise = self._signal + signal, self._noise + noise
        self.count += count

    def absorb(self, other: Self) -> None:
        self.add_powers(other._signal, other._noise, other.count)

    @property
    def snr_db(self) -> float:
        """The ratio in decibels. It is infinite for equal outputs, and NaN if either has a NaN."""
        if self._noise == 0:
            return math.inf
        with np.errstate(all="ignore"):
            return float(10 * np.log10(self._signal / self._noise))


class ScoreKind:
    """What a stream of rows of class scores can be. Rows with a NaN say nothing.

    Attributes:
        from_logits: what the caller said they are. `add` or `finish` raises if that is untrue.
        is_bounded: whether all scores so far lie from 0 to 1.
        is_distribution: whether each row also sums to 1.
        has_negatives: whether any score is below 0.
    """

    def __init__(self, from_logits: bool | None = None) -> None:
        self.from_logits = from_logits
        self.is_bounded = self.is_distribution = True
        self.has_negatives = self._has_fractions = False

    @np.errstate(all="ignore")
    def add(self, rows: HostArray) -> None:
        if self.has_negatives or not rows.size:
            return
        rows = rows.astype(np.float32, copy=False)
        self.has_negatives = bool((rows < 0).any())
        if self.has_negatives and self.from_logits is False:
            raise ValueError(
                "from_logits=False says that the outputs are probabilities, but some are "
                "negative; leave it out"
            )
        self.is_bounded &= not (self.has_negatives or (rows > 1 + _ROUNDING).any())
        self.is_distribution &= self.is_bounded and not (abs(rows.sum(-1) - 1) > _ROUNDING).any()
        if self.is_distribution and not self._has_fractions:
            self._has_fractions = bool(((rows > 0) & (rows < 1)).any())

    def absorb(self, other: Self) -> None:
        self.is_bounded &= other.is_bounded
        self.is_distribution &= other.is_distribution
        self.has_negatives |= other.has_negatives
        self._has_fractions |= other._has_fractions

    def finish(self) -> None:
        if self.from_logits and self.is_softmax:
            raise ValueError(
                "from_logits=True says that the outputs are logits, but each row of them is a "
                "distribution, as a softmax gives; leave it out"
            )

    @property
    def is_softmax(self) -> bool:
        """Whether they can't be logits. One-hot rows are distributions, but serve as either."""
        return self.is_distribution and self._has_fractions


@np.errstate(all="ignore")
def log_probabilities(probabilities: HostArray) -> Floats:
    """Their logarithms. A 0 may have been rounded down, so it counts as its type's least value."""
    is_float = jnp.issubdtype(probabilities.dtype, jnp.floating)
    least = float(jnp.finfo(probabilities.dtype).smallest_subnormal) if is_float else 0
    return np.asarray(np.log(np.maximum(probabilities.astype(np.float64), least)))


@np.errstate(all="ignore")
def divergences(a: Floats, b: Floats) -> Floats:
    """KL(a || b) in nats for each row of logits."""
    a, b = a - a.max(axis=1, keepdims=True), b - b.max(axis=1, keepdims=True)
    odds, gaps = np.exp(a), a - b
    total, other_total = odds.sum(axis=1), np.exp(b).sum(axis=1)
    gaps[a == -np.inf] = 0
    return np.asarray(np.maximum(_dots(odds, gaps) / total + np.log(other_total / total), 0))


@np.errstate(all="ignore")
def normalizers(logits: HostArray) -> Floats:
    """What turns each row into log-probabilities when it is taken off."""
    top = logits.max(axis=1, keepdims=True)
    return np.asarray(top[:, 0] + np.log(np.exp(logits - top).sum(axis=1).astype(np.float64)))


@np.errstate(all="ignore")
def centred(logits: Floats) -> Floats:
    """Each row less its mean. A class that is ruled out, as a mask does with -1e9, counts as 0."""
    ruled_out = logits < logits.max(axis=1, keepdims=True) - _RULED_OUT
    if not ruled_out.any():
        return np.asarray(logits - logits.mean(axis=1, keepdims=True))
    return np.where(ruled_out, 0, logits - logits.mean(axis=1, keepdims=True, where=~ruled_out))


@np.errstate(all="ignore")
def cosines(a: Floats, b: Floats) -> Floats:
    """The cosine of each pair of rows. A zero vector is like another one, and unlike all else."""
    lengths = np.sqrt(_dots(a, a)) * np.sqrt(_dots(b, b))
    found = np.where(lengths == 0, 0, _dots(a, b) / lengths).clip(-1, 1)
    return np.where((a == b).all(axis=1), 1, found)


def _dots(a: Floats, b: Floats) -> Floats:
    # Unlike `@`, this starts no threads, which would spin while the next model is timed.
    return np.asarray(np.einsum("...i,...i->...", a, b))

"""Paired 95% intervals and p-values for the difference between two models."""

import dataclasses
import math
from types import ModuleType
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metrix._util.typing import Floats, Value

LEVEL = 0.95
_UPPER = (1 + LEVEL) / 2
_Z = 1.959963984540054
# With this few degrees of freedom, three or so examples account for the whole difference.
_SPARSE = 6


@dataclasses.dataclass(frozen=True)
class Flips:
    """Of `rows` independent rows, how many only the baseline and only the candidate got right."""

    lost: int
    won: int
    rows: int

    def interval(self, growth: float = 1) -> tuple[float, float]:
        """Tango's (1998) score interval, on `growth` times as many rows like these."""
        lost, won, rows = self.lost / self.rows, self.won / self.rows, self.rows * growth
        return -_tango_upper(won, lost, rows), _tango_upper(lost, won, rows)

    def p_value(self) -> float:
        """McNemar's exact test, two-sided."""
        fewer, more = sorted((self.lost, self.won))
        return 1.0 if fewer == more else min(1.0, 2 * special().betainc(more, fewer + 1, 0.5))


def special() -> ModuleType:
    import scipy.special  # Importing it at the top would slow down `import metrix`.

    module: ModuleType = scipy.special
    return module


def _tango_upper(lost: float, won: float, rows: float) -> float:
    """By bisection, the largest difference that the score test accepts, given these shares."""

    def rejected(delta: float) -> bool:
        b, c = delta * (2 + lost - won) - lost - won, -lost * delta * (1 - delta)
        likeliest_lost = (math.sqrt(max(b * b - 8 * c, 0)) - b) / 4
        variance = (2 * likeliest_lost + delta * (1 - delta)) / rows
        return (delta - (won - lost)) ** 2 > _Z**2 * variance

    low, high = won - lost, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if rejected(middle) else (middle, high)
    return high


@dataclasses.dataclass(frozen=True)
class Jackknife:
    """A difference with its standard error, found by leaving out each fold of examples in turn.

    `step` is about what one changed example would do to the metric; it is set only where too few
    examples changed for the standard error to be trusted.
    """

    delta: Floats
    error: Floats
    degrees_of_freedom: Floats
    step: Floats

    @classmethod
    def of(
        cls,
        values: Floats,
        left_out: Floats,
        sizes: NDArray[np.int64],
        *,
        is_share: bool,
    ) -> Self:
        """Estimate the standard error of the difference between two models' values.

        Args:
            values: the baseline's value and the candidate's.
            left_out: for each fold, those two values without it.
            sizes: the number of examples in each fold.
            is_share: whether the metric is a score of which 1 is the best, such as F1.
        """
        folds, examples = len(sizes), sizes.sum()
        with np.errstate(all="ignore"):
            shrink = np.sqrt(1 - sizes / examples).reshape(-1, *[1] * values.ndim)
            # They are centred on their own mean, so that a rounding error in `values` adds nothing.
            moves = (left_out - left_out.mean(axis=0)) * shrink
            squares = (moves[:, 1] - moves[:, 0]) ** 2
            variance = squares.sum(axis=0) if folds > 1 else np.full(values.shape[1:], np.nan)
            # By Satterthwaite's rule, variance from only a few folds has few degrees of freedom.
            kurtosis = folds * ((squares / variance) ** 2).sum(axis=0)
            freedom = 2 * folds / np.maximum(kurtosis - (folds - 3) / max(folds - 1, 1), 1e-9)
            freedom = np.clip(np.nan_to_num(freedom, nan=folds), 1, max(folds - 1, 1))

            # A proportion p of n examples has variance p (1 - p) / n, and moves in steps of 1 / n.
            spread = np.abs(values) * np.where(is_share & (values < 1), 1 - values, 1)
            step = np.where(spread > 0, (moves**2).sum(axis=0) / spread, 0).max(axis=0)
            if is_share:
                step = np.maximum(step, 1 / examples)
            sparse = (variance == 0) | (is_share & (freedom < _SPARSE))
            return cls(values[1] - values[0], np.sqrt(variance), freedom, np.where(sparse, step, 0))

    def interval(self, growth: float = 1) -> tuple[Value, Value]:
        """Student's interval, on `growth` times as many examples like these."""
        with np.errstate(invalid="ignore"):
            reach = self._half_width(growth)
            return self.delta - reach, self.delta + reach

    def p_value(self) -> Floats:
        """The two-sided p-value, which is below 0.05 exactly when the interval leaves out zero."""
        with np.errstate(all="ignore"):
            error = self._half_width(1) / special().stdtrit(self.degrees_of_freedom, _UPPER)
            statistic = np.where(self.delta == 0, 0, np.abs(self.delta) / error)
        tail: Floats = special().stdtr(self.degrees_of_freedom, -statistic)
        return 2 * tail

    def _half_width(self, growth: float) -> Floats:
        quantile = special().stdtrit(self.degrees_of_freedom * growth, _UPPER)
        # A change that is expected up to z * z times in a sample may well not show in it.
        unseen = _Z**2 * self.step / growth
        half_width: Floats = np.maximum(quantile * self.error / math.sqrt(growth), unseen)
        return half_width


@dataclasses.dataclass(frozen=True)
class Misses:
    """Of `rows` independent rows, how many the candidate answered otherwise than the baseline."""

    count: int
    rows: int

    def interval(self, growth: float = 1) -> tuple[float, float]:
        """Wilson's interval for the change in agreement, on `growth` times as many such rows."""
        share, pull = self.count / self.rows, _Z**2 / (self.rows * growth)
        centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
        return -min((centre + reach) / (1 + pull), 1), -(centre - reach) / (1 + pull)

    def p_value(self) -> float:
        return 0.0 if self.count else 1.0


@dataclasses.dataclass(frozen=True)
class OneSided:
    """A difference that can only be a fall, or only a rise, so that its interval ends at zero."""

    evidence: Misses | Jackknife
    falls: bool

    def interval(self, growth: float = 1) -> tuple[Value, Value]:
        low, high = self.evidence.interval(growth)
        return (low, np.minimum(high, 0)) if self.falls else (np.maximum(low, 0), high)

    def p_value(self) -> Value:
        return self.evidence.p_value()


Evidence: TypeAlias = Flips | Jackknife | OneSided

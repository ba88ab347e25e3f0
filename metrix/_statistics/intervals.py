"""The interval of a value, or of the difference between two models' values.

The jackknife gives each fold's influence on the value. A sample may have missed rare harm, so one
more example, which was not drawn, joins them: at the metric's worst value, or further out than the
worst that was seen. The ends are quantiles of the Bayesian bootstrap (Rubin, 1981) of them all,
taken from a gamma distribution with the same mean, variance and skewness. For a share of
independent rows, that is close to Clopper and Pearson's interval.
"""

import dataclasses
import math
from typing import Self, TypeAlias

import numpy as np

from metrix._statistics.estimates import Estimate, example_share
from metrix._statistics.proportions import LEVEL, Flips, Misses, special
from metrix._util import checks
from metrix._util.typing import Floats, Value

# Where a metric has no worst value, the unseen example lies this many times as far out as any seen,
# plus the second number over that of the examples, since a few say little about the tail. With
# these, log-normal harm passes wrongly in under 5% of runs, and normal harm keeps its power.
_BEYOND_SEEN, _FEW_EXAMPLES = 1.25, 25


@dataclasses.dataclass(frozen=True)
class Jackknife:
    """A value or a difference, and how the examples bear on it.

    Attributes:
        value: what the interval lies around.
        influences: how much each fold that has examples adds to it, along the first axis.
        leverage: the greatest share of it that one example decides.
        steps: how far the unseen example would lower it, and how far it would raise it.
        bounds: the least and the greatest that it can be.
    """

    value: Floats
    influences: Floats
    leverage: Floats
    steps: tuple[Floats, Floats]
    bounds: tuple[float, float]

    @classmethod
    def of(cls, estimate: Estimate, *, less: float = 0) -> Self:
        """The interval of one model's value, less a constant."""
        influences, scale = _influences(estimate.moves, estimate.weights), estimate.scale
        seen = [_beyond_seen(sign * influences, estimate) for sign in (-1, 1)]
        if not scale.is_continuous:
            seen = [np.where(influences.any(axis=0), x, _own_size(estimate)) for x in seen]
        steps = np.maximum(seen[0], estimate.fall), np.maximum(seen[1], estimate.rise)
        bounds = scale.low - less, scale.high - less
        return cls(estimate.value - less, influences, estimate.leverage, steps, bounds)

    @classmethod
    @np.errstate(invalid="ignore")
    def between(cls, baseline: Estimate, candidate: Estimate) -> Self:
        """The interval of the candidate's value less the baseline's, on the same examples."""
        both, scale = (baseline, candidate), baseline.scale
        weights = np.maximum(baseline.weights, candidate.weights)
        influences = _influences(candidate.moves - baseline.moves, weights)
        # One model may get the unseen example wholly right, and the other wholly wrong.
        step = np.maximum(*(each.fall + each.rise for each in both))
        seen = _beyond_seen(abs(influences), dataclasses.replace(baseline, weights=weights))
        if not scale.is_continuous:
            seen = np.where(influences.any(axis=0), seen, _own_size(baseline))
        step, span = np.maximum(step, seen), scale.high - scale.low
        leverage = np.maximum(baseline.leverage, candidate.leverage)
        return cls(
            candidate.value - baseline.value, influences, leverage, (step, step), (-span, span)
        )

    @np.errstate(all="ignore")
    def interval(self, growth: float = 1, level: float = LEVEL) -> tuple[Value, Value]:
        """Its ends, on `growth` times as many examples like these. One fold gives NaN."""
        mean, deviation, shape = self._gammas(growth, level)
        quantile = (special().gammaincinv(shape, (1 + level) / 2) - shape) / np.sqrt(shape)
        reach = mean + np.where(deviation == 0, 0, quantile * deviation)
        fall, rise = np.where(np.isinf(mean), np.inf, reach)
        least, most = np.minimum(self.bounds[0], self.value), np.maximum(self.bounds[1], self.value)
        return np.maximum(self.value - fall, least), np.minimum(self.value + rise, most)

    @np.errstate(all="ignore")
    def p_value(self) -> Floats:
        """Twice the share of the interval's own distribution that lies beyond 0, so the two agree.

        It is no less than the chance that all folds agree in sign.
        """
        mean, deviation, shape = (np.where(self.value > 0, x[0], x[1]) for x in self._gammas())
        zero = shape + np.sqrt(shape) * (abs(self.value) - mean) / deviation
        found = (2 * special().gammaincc(shape, np.maximum(zero, 0))).clip(max=1)
        found = np.where(deviation == 0, 0, found)
        found = np.where((self.value == 0) | np.isinf(mean), 1, found)
        return np.asarray(np.maximum(found, 2.0 ** (1 - len(self.influences))))

    def _gammas(self, growth: float = 1, level: float = LEVEL) -> tuple[Floats, Floats, Floats]:
        """The mean, deviation and shape of how far the value may fall, and of how far rise."""
        upper, share = (1 + level) / 2, self.leverage / growth
        examples = np.maximum(1 / self.leverage, 2) if len(self.influences) > 1 else 1
        freedom = (np.minimum(len(self.influences), examples) - 1) * growth
        # The spread is itself estimated, which Student's quantile allows for.
        seen = self.influences * special().stdtrit(freedom, upper) / special().ndtri(upper)
        cubes = (seen**3).sum(axis=0)
        unseen = np.array(np.broadcast_arrays(*self.steps, cubes)[:2]) / growth / (1 + share)
        variance = (seen**2).sum(axis=0) / growth / (1 + share) ** 2 + unseen**2 / (1 + 2 * share)
        third = 2 * (np.array([-cubes, cubes]) / growth**2 + unseen**3)
        skewness = np.clip(third / ((1 + 2 * share) * (1 + 3 * share)) / variance**1.5, 1e-3, 2)
        return unseen, np.sqrt(variance), 4 / skewness**2


@np.errstate(all="ignore")
def _influences(moves: Floats, weights: Floats) -> Floats:
    """A fold without which there is no value has all the leverage, which the steps allow for."""
    moves = np.where(np.isfinite(moves), moves, 0)
    shrink = np.sqrt(1 - weights / weights.sum()).reshape(-1, *[1] * (moves.ndim - 1))
    return np.asarray(((moves - moves.mean(axis=0)) * shrink)[weights > 0])


def _beyond_seen(influences: Floats, estimate: Estimate) -> Floats:
    """How far the unseen example moves the value, going by the most that one example has."""
    scale, weights = estimate.scale, estimate.weights[estimate.weights > 0]
    share = max(float(example_share(estimate.weights)), 1e-12)
    examples = weights / weights.sum() / share
    each = influences / np.sqrt(np.maximum(examples, 1)).reshape(-1, *[1] * (influences.ndim - 1))
    is_bounded = math.isfinite(scale.high - scale.low) and scale.broken is None
    factor = 1 if is_bounded else _BEYOND_SEEN + _FEW_EXAMPLES * share
    return np.asarray(each.max(axis=0, initial=0) * factor)


def _own_size(estimate: Estimate) -> Floats:
    """Where no example differed, only the value's own size and spread say how much one might.

    If both are zero, as for a perfect baseline, it is taken to differ by one unit.
    """
    if np.any(estimate.fall + estimate.rise):
        return np.zeros(estimate.value.shape)
    spread = _beyond_seen(abs(_influences(estimate.moves, estimate.weights)), estimate)
    size = np.maximum(estimate.leverage * abs(estimate.value), spread)
    return np.where(size > 0, size, estimate.leverage)


@dataclasses.dataclass(frozen=True)
class WorstGroup:
    """The worst of some groups' values, which on other examples may be that of another group.

    Attributes:
        own: the interval of the group that is worst in this sample.
        groups: those of all groups, along the first axis.
        offsets: what makes each group's interval comparable with the worst one's.
        higher_is_better: whether the worst is the lowest.
    """

    own: Jackknife
    groups: Jackknife
    offsets: Floats
    higher_is_better: bool

    @property
    def bounds(self) -> tuple[float, float]:
        return self.own.bounds

    def interval(self, growth: float = 1, level: float = LEVEL) -> tuple[Value, Value]:
        # Any one group that looks too bad by chance would pull the better end down with it.
        strict = 1 - (1 - level) / len(self.offsets)
        usual, wide = (self.groups.interval(growth, each) for each in (level, strict))
        ends = (usual[0], wide[1]) if self.higher_is_better else (wide[0], usual[1])
        worst = np.fmin if self.higher_is_better else np.fmax
        low, high = (worst.reduce(each + self.offsets, axis=0) for each in ends)
        own_low, own_high = self.own.interval(growth, level)
        # Whichever group is the worst, it goes no further than some group does.
        least = np.fmax(np.min(wide[0], axis=0), self.bounds[0])
        most = np.fmin(np.max(wide[1], axis=0), self.bounds[1])
        return np.maximum(np.minimum(low, own_low), least), np.minimum(
            np.maximum(high, own_high), most
        )

    def p_value(self) -> Floats:
        """If all groups move one way, so does the worst, whichever that is."""
        are_alike = np.ptp(np.sign(self.groups.value), axis=0) == 0
        of_all = len(self.offsets) * self.groups.p_value().max(axis=0)
        return np.asarray(np.fmin(self.own.p_value(), np.where(are_alike, of_all, np.nan)))


def difference(baseline: Estimate, candidate: Estimate) -> Jackknife | WorstGroup:
    """The evidence on the candidate's value less the baseline's."""
    own = Jackknife.between(baseline, candidate)
    if baseline.worst_of is None or candidate.worst_of is None:
        return own
    (before, higher_is_better), (after, _) = baseline.worst_of, candidate.worst_of
    return WorstGroup(
        own, Jackknife.between(before, after), before.value - baseline.value, higher_is_better
    )


def ends(estimate: Estimate, level: float) -> tuple[Value, Value]:
    """The interval of one model's value, as floats if that is one."""
    if not 0 < checks.number("level", level) < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}")
    evidence: Evidence = (own := Jackknife.of(estimate))
    if estimate.worst_of is not None:
        groups, higher_is_better = estimate.worst_of
        evidence = WorstGroup(
            own, Jackknife.of(groups), np.zeros(groups.value.shape), higher_is_better
        )
    low, high = evidence.interval(level=level)
    return (low, high) if np.ndim(low) else (float(low), float(high))


Evidence: TypeAlias = Flips | Misses | Jackknife | WorstGroup

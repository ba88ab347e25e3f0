"""A value, with all that its interval needs to know of the examples behind it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from metrix._statistics.support import Support
from metrix._util.typing import Floats, Value
from metrix.accumulators._folds import DEALT_IN_ORDER


class Scale(NamedTuple):
    """What a metric declares of its value.

    Attributes:
        low: the least that it can be.
        high: the greatest.
        broken: what an example that has gone wholly wrong reads, if that is not an end.
        is_continuous: whether it moves with any change in the outputs, so that none goes unseen.
        is_extreme: whether one example decides it, so that no sample can bound it.
    """

    low: float = -math.inf
    high: float = math.inf
    broken: float | None = None
    is_continuous: bool = False
    is_extreme: bool = False


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One model's value. Arrays have the value's shape, after any axis of folds.

    Attributes:
        value: the value over all examples.
        moves: for each fold, how much higher the value is with it than without.
        weights: the weight of each fold's rows.
        leverage: the greatest share of the value that one example decides.
        fall: how far one more example could lower the value, if the metric's scale tells; else 0.
        rise: how far it could raise it.
        scale: the metric's scale.
        worst_of: for the worst group's value, that of all groups, and whether higher is better.
    """

    value: Floats
    moves: Floats
    weights: Floats
    leverage: Floats
    fall: Floats
    rise: Floats
    scale: Scale
    worst_of: "tuple[Estimate, bool] | None" = None

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls,
        value: Value,
        moves: Floats,
        weights: Floats,
        scale: Scale,
        leverage: Value | None = None,
    ) -> Self:
        """Work out what an example that was not drawn could do. By default all rows count alike."""
        value = np.asarray(value, np.float64)
        leverage = np.asarray(example_share(weights) if leverage is None else leverage)
        leverage = leverage.reshape(leverage.shape + (1,) * (value.ndim - leverage.ndim))
        if np.any((value < scale.low - 1e-6) | (value > scale.high + 1e-6)):
            scale = Scale()
        low, high, broken, *_ = scale
        if broken is not None:  # It takes the place of the end that is worse.
            low, high = (low, broken) if broken > low and math.isinf(high) else (broken, high)
        reaches = (value - low, high - value) if math.isfinite(high - low) else (0 * value,) * 2
        fall, rise = (leverage * np.maximum(reach, 0) for reach in reaches)
        if scale.is_extreme:
            fall = rise = np.full(value.shape, np.inf)
        return cls(value, moves, weights, np.broadcast_to(leverage, value.shape), fall, rise, scale)

    def with_moves_times(self, factor: float) -> Self:
        groups = self.worst_of and (self.worst_of[0].with_moves_times(factor), self.worst_of[1])
        return dataclasses.replace(self, moves=self.moves * factor, worst_of=groups)


@np.errstate(all="ignore")
def example_share(rows: Floats) -> Floats:
    """One over the effective number of examples, from the weight in each fold along axis 0.

    Examples are dealt at random, so the fewer there are, the more the folds' weights differ.
    Without any rows, the next example decides everything.
    """
    folds, squares = len(rows), (rows**2).sum(axis=0) / rows.sum(axis=0) ** 2
    may_share_folds = np.count_nonzero(rows, axis=0) > min(DEALT_IN_ORDER, folds // 2)
    share = np.where(may_share_folds, (squares - 1 / folds) * folds / (folds - 1), squares)
    return np.asarray(np.nan_to_num(share, nan=1, posinf=1).clip(0, 1))


def moves_of(value: Value, rests: Sequence[Value | None], weights: Floats) -> tuple[Floats, Floats]:
    """The `moves` and `weights` of a value, given what it is without each fold that has weight.

    If it then goes missing or changes its shape, all counts as one fold, which has no interval.
    """
    moves, found = np.zeros((len(weights), *np.shape(value))), [x for x in rests if x is not None]
    if len(found) < len(rests) or any(np.shape(x) != np.shape(value) for x in found):
        return moves, np.eye(1, len(weights))[0]
    for fold, rest in zip(np.flatnonzero(weights), found, strict=True):
        moves[fold] = np.subtract(value, rest)
    return moves, weights


def leverage_of(whole: Support, rests: Sequence[Support]) -> Floats:
    """The `leverage` of a value with this support, and these when each fold is left out."""
    rows = np.array([whole.rows - rest.rows for rest in rests], np.float64)
    rows[abs(rows) <= 1e-6 * abs(whole.rows)] = 0  # What subtracting leaves of nothing.
    # The folds' weights give only a rough count, which must not pass the number of whole rows.
    are_counts = whole.rows == np.rint(whole.rows)
    shares = np.maximum(example_share(rows), are_counts / np.maximum(whole.rows, 1))
    is_decisive = (whole.rows > 0) | ~np.any(whole.rows > 0, axis=-1, keepdims=True)
    return np.asarray(np.max(whole.shares * shares * is_decisive, axis=-1))


def with_groups(found: dict[str, Estimate], higher_is_better: bool | None) -> dict[str, Estimate]:
    """One metric's estimates, in which that of a worst group knows those of all groups."""

    def linked(name: str, estimate: Estimate) -> Estimate:
        groups = found.get(name.removesuffix("_worst_group") + "_by_group")
        if groups is None or higher_is_better is None:
            return estimate
        return dataclasses.replace(estimate, worst_of=(groups, higher_is_better))

    return {name: linked(name, each) for name, each in found.items()}


def derived_estimates(
    derive: Callable[[Mapping[str, Value]], list[tuple[str, Value]]],
    sources: Mapping[str, Estimate],
) -> dict[str, Estimate]:
    """Those of values that are worked out from others, whose examples lie in the same folds."""
    values = {name: each.value for name, each in sources.items()}
    weights = np.max([each.weights for each in sources.values()], axis=0)
    rests = [
        dict(derive({name: each.value - each.moves[fold] for name, each in sources.items()}))
        for fold in range(len(weights))
    ]
    stepped = [
        dict(derive(values | {name: each.value + step}))
        for name, each in sources.items()
        for step in (-each.fall, each.rise)
    ]
    leverage = max(each.leverage.max() for each in sources.values())
    scale = Scale(is_continuous=all(each.scale.is_continuous for each in sources.values()))

    @np.errstate(all="ignore")
    def estimate(name: str, value: Floats) -> Estimate:
        moves, steps = (np.array([x[name] - value for x in each]) for each in (rests, stepped))
        fall, rise = (np.fmax.reduce(sign * steps, axis=0, initial=0) for sign in (-1, 1))
        return Estimate(value, -moves, weights, np.full(value.shape, leverage), fall, rise, scale)

    return {name: estimate(name, np.asarray(value, np.float64)) for name, value in derive(values)}

"""One metric under two models, and whether its drop is within a budget."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from metrix._statistics import intervals
from metrix._statistics.estimates import Estimate
from metrix._statistics.intervals import Evidence
from metrix._statistics.proportions import LEVEL
from metrix._util.typing import Value

# A drop in the metric's units, or a share of the baseline's value such as "1%".
Budget: TypeAlias = float | str

_MOST_GROWTH = 1e6
NO_DIVERGENCE = (
    "There is no KL divergence, since the baseline's outputs look like neither logits nor "
    "probabilities that sum to 1. If they are logits, give from_logits=True."
)


@dataclasses.dataclass(frozen=True)
class Difference:
    """One metric under two models, as found in `Report.metrics`.

    A metric with several values has arrays in place of floats.

    Attributes:
        baseline: the baseline's value.
        candidate: the candidate's value.
        delta: `candidate - baseline`.
        interval: the ends of the paired 95% interval of `delta`.
        p_value: the two-sided p-value of the hypothesis that `delta` is 0.
        lost: for an accuracy, the number of rows that only the baseline got right.
        won: for an accuracy, the number of rows that only the candidate got right.
        higher_is_better: None if the metric has no better direction.

    >>> import metrix
    >>> batches = [(np.eye(4), np.arange(4))] * 25
    >>> report = metrix.compare(lambda x: x, lambda x: x * [1, 1, 1, 0], batches)
    >>> accuracy = report.metrics["accuracy"]
    >>> accuracy.delta, accuracy.lost, accuracy.won
    (-0.25, 25, 0)
    """

    baseline: Any
    candidate: Any
    delta: Any
    interval: tuple[Any, Any]
    p_value: Any
    lost: int | None
    won: int | None
    higher_is_better: bool | None
    _evidence: Evidence = dataclasses.field(repr=False)
    # The baseline's and the candidate's, if the value is one number and its evidence a jackknife.
    _estimates: tuple[Estimate, ...] = dataclasses.field(default=(), repr=False)
    # If the value is a vector, what its entries stand for, such as groups.
    _entry_names: Sequence[str] = dataclasses.field(default=(), repr=False)


def difference_of(
    baseline: Value,
    candidate: Value,
    evidence: Evidence,
    higher_is_better: bool | None,
    lost: int | None = None,
    won: int | None = None,
) -> Difference:
    with np.errstate(invalid="ignore"):
        delta = np.subtract(candidate, baseline, dtype=np.float64)
    found = delta, *evidence.interval(), evidence.p_value()
    delta, low, high, p_value = (each if np.ndim(each) else float(each) for each in found)
    return Difference(
        baseline, candidate, delta, (low, high), p_value, lost, won, higher_is_better, evidence
    )


def candidate_interval(difference: Difference) -> tuple[float, float]:
    """The interval of a difference, moved to lie round the candidate's value."""
    low, high = difference.interval
    return difference.baseline + low, difference.baseline + high


def largest_drop(difference: Difference, growth: float) -> float:
    """The worse end of the interval that `growth` times as many such examples would give."""
    sign = -1 if difference.higher_is_better else 1
    drop = float(np.max(sign * np.array(difference._evidence.interval(growth, LEVEL))))
    return math.inf if math.isnan(drop) else drop


class Verdict(str):
    """The string "pass", "fail" or "inconclusive", as `Report.verdict` returns it.

    Only a pass is true in an `if`.

    Attributes:
        metric: the name of the metric that was judged.
        max_drop: the drop that was allowed, in the metric's units.
        reason: a sentence that gives the drop and its interval.
        more_examples: about how many more examples would settle an inconclusive verdict, or None
            if no number would.

    >>> import metrix
    >>> report = metrix.compare(np.abs, np.abs, [(np.eye(4), np.arange(4))] * 25)
    >>> verdict = report.verdict(max_drop=0.01)
    >>> verdict, verdict.more_examples
    ('inconclusive', 290)
    """

    metric: str
    max_drop: float
    reason: str
    more_examples: int | None

    def __new__(cls, outcome: str, **details: object) -> Self:
        verdict = super().__new__(cls, outcome)
        vars(verdict).update(details)
        return verdict

    def __bool__(self) -> bool:
        return self == "pass"


def check_budget(max_drop: Budget) -> float:
    """Its number, which for a percentage is a share."""
    found: object = max_drop
    if isinstance(max_drop, str) and max_drop.strip().endswith("%"):
        with contextlib.suppress(ValueError):
            found = float(max_drop.strip()[:-1]) / 100
    if not isinstance(found, numbers.Real) or not 0 <= float(found) < math.inf:
        raise ValueError(
            "max_drop must be a finite number from 0 up, in the metric's units (0.01 is one point "
            f'of accuracy), or a share of the baseline\'s value such as "1%"; got {max_drop!r}'
        )
    return float(found)


def allowed_drop(max_drop: Budget, name: str, baseline: float) -> float:
    """The budget in the units of the metric with this name and this value for the baseline."""
    number = check_budget(max_drop)
    if not isinstance(max_drop, str):
        return number
    if baseline == 0:
        raise ValueError(
            f"the baseline's {name} is 0, so {max_drop} of it allows nothing; give max_drop= in "
            "the metric's own units"
        )
    return float(f"{number * abs(baseline):.12g}")


def choose_metric(
    values: Mapping[str, tuple[Value, bool | None]], figures: Collection[str], metric: str | None
) -> str:
    """The name to judge by.

    Args:
        values: each metric's value, and whether higher is better.
        figures: the names of what was measured without labels, such as "agreement".
        metric: the name that was asked for. By default it is the first metric, or the only figure.
    """
    names = [*values, *(name for name in figures if name not in values)]
    choices = ", ".join(map(repr, names))
    if metric is None and not values and len(names) != 1:
        instead = f", or pass as metric= one of {choices}" if names else ""
        raise ValueError(f"there is no metric to judge by; give the batches labels{instead}")
    name = names[0] if metric is None else metric
    if name not in names:
        remedy = f"choose from {choices}" if names else "these outputs need labels and metrics"
        hint = ', or give task="embedding"' if name == "cosine" else ""
        if name == "kl_divergence" and "agreement" in names:
            hint = f". {NO_DIVERGENCE}"
        raise ValueError(f"no metric is named {name!r}; {remedy}{hint}")
    value, higher_is_better = values.get(name, (0.0, True))
    if np.ndim(value):
        raise ValueError(
            f"{name!r} has several values; pass as metric= one that has a single value"
        )
    if higher_is_better is None:
        raise ValueError(
            f"{name!r} has no better direction, so it cannot drop; pass as metric= another, or set "
            "its higher_is_better, as a subclass that reverses a value must"
        )
    return name


def judge(
    name: str, difference: Difference, examples: int, max_drop: Budget, candidates: int = 1
) -> Verdict:
    """The verdict on one of some `candidates`, any of which might pass by chance.

    They share the chance of a false pass equally (Bonferroni's correction).
    """
    limit, level = allowed_drop(max_drop, name, difference.baseline), 1 - (1 - LEVEL) / candidates
    if limit >= (most := abs(difference._evidence.bounds[not difference.higher_is_better])):
        raise ValueError(
            f"{name} cannot get worse by more than {most:g}, so max_drop={limit:g} would let "
            "anything pass; one point is 0.01"
        )
    allowed = f"{limit:.3g} ({max_drop.strip()})" if isinstance(max_drop, str) else f"{limit:g}"
    evidence, estimates = [difference._evidence], difference._estimates
    if isinstance(max_drop, str) and estimates:
        # The limit rises and falls with the baseline's value, which is itself uncertain.
        baseline, candidate = estimates
        share = limit / difference.baseline * (-1 if difference.higher_is_better else 1)
        evidence.append(intervals.difference(baseline.with_moves_times(1 + share), candidate))
    outcome, reason, more = _weigh(difference, evidence, examples, limit, allowed, level)
    return Verdict(
        outcome, metric=name, max_drop=limit, reason=f"{name} {reason}", more_examples=more
    )


def _weigh(
    difference: Difference,
    evidence: Sequence[Evidence],
    examples: int,
    max_drop: float,
    allowed: str,
    level: float,
) -> tuple[str, str, int | None]:
    """The outcome, its reason, and how many more examples would settle it."""
    sign = -1 if difference.higher_is_better else 1
    drop = sign * difference.delta + 0.0  # Adding zero turns -0.0 into 0.0.

    def drops(growth: float) -> tuple[float, float]:
        ends = sign * np.array([each.interval(growth, level) for each in evidence]) + 0.0
        return float(ends.min()), float(ends.max())

    def is_settled(growth: float) -> bool:
        least, most = drops(growth)
        return most <= max_drop or least > max_drop

    if not math.isfinite(drop):
        broke = math.isfinite(difference.baseline) and drop != -math.inf
        values = f"{difference.baseline:.4g} for the baseline and {difference.candidate:.4g}"
        return "fail" if broke else "inconclusive", f"is {values} for the candidate.", None
    least, most = drops(1)
    if math.isnan(least):
        return "inconclusive", "has no interval: too few examples bear on it.", None
    way, (change, low, high) = "worse", (drop, least, most)
    if drop < 0:
        way, (change, low, high), allowed = "better", (-drop, -most, -least), f"drop of {allowed}"
    found = f"is {way} by {change:.3g} ({100 * level:.4g}% interval {low:.3g} to {high:.3g})"
    if most <= max_drop:
        return "pass", f"{found}, within the {allowed} allowed.", None
    if least > max_drop:
        return "fail", f"{found}, more than the {allowed} allowed.", None
    found += f", which may or may not be within the {allowed} allowed"
    growth = 1.0
    while not is_settled(growth):
        growth *= 1.03
        if growth > _MOST_GROWTH:
            return "inconclusive", f"{found}; it is too near that to be settled.", None
    more = math.ceil(examples * (growth - 1))
    more = round(more, 2 - len(str(more)))
    return "inconclusive", f"{found}; about {more:,} more examples would settle it.", more

"""Two models' metrics on the same examples, and how sure each difference is."""

from typing import Any

import numpy as np

from metrix._scoring._batch import Batch
from metrix._scoring._flips import FlipCounter
from metrix._scoring._folds import Folds, LeftOut
from metrix._scoring._intervals import Flips, Jackknife
from metrix._scoring._scorer import Scorer, names_of
from metrix._scoring._verdict import Difference
from metrix._scoring.mxnet_style import inherited_value


class Differences:
    def __init__(self, metrics: Any) -> None:
        self.scorers = Scorer(metrics), Scorer(metrics)
        self._folds: list[Folds] = []
        self._counters: dict[str, FlipCounter] = {}

    def update(self, batch: Batch, outputs: list[Any]) -> None:
        """`outputs` holds the baseline's and the candidate's."""
        if not self._folds:
            self.scorers[0].prepare(batch, outputs[0])
            self.scorers[1].list_takers = self.scorers[0].list_takers
        if not self._folds and (members := self.scorers[0].members):
            self._folds = [Folds(self.scorers[0]), Folds(self.scorers[0])]
            self._counters = FlipCounter.for_each(members)
        for scorer, each in zip(self.scorers, outputs, strict=True):
            scorer.update(batch, each)
        for folds, each in zip(self._folds, outputs, strict=False):
            folds.update(batch, each)
        for counter in self._counters.values():
            counter.update(batch, *outputs)

    def found(self) -> dict[str, Difference]:
        before, after = (scorer.values() for scorer in self.scorers)
        left_out: list[dict[str, LeftOut]] = []
        found = {}
        for name, direction in self._directions(before, after).items():
            values = _side_by_side(name, before[name], after.get(name))
            counter = self._counters.get(name)
            evidence: Flips | Jackknife | None = counter.flips if counter else None
            if evidence is None or np.isnan(values).any():
                left_out = left_out or [folds.left_out() for folds in self._folds]
                evidence = _jackknife(values, [each.get(name) for each in left_out], direction)
            with np.errstate(invalid="ignore"):
                delta = values[1] - values[0]
            low, high = evidence.interval()
            found[name] = Difference(
                before[name],
                after[name],
                _plain(delta),
                (_plain(low), _plain(high)),
                _plain(evidence.p_value()),
                counter.lost if counter else None,
                counter.won if counter else None,
                direction,
                evidence,
            )
        return found

    def _directions(self, before: dict[str, Any], after: dict[str, Any]) -> dict[str, bool | None]:
        """A direction that a subclass inherits is dropped if its value moved against its base's."""
        directions = self.scorers[0].directions()
        for members in zip(*(scorer.members for scorer in self.scorers), strict=True):
            base_before, base_after = map(inherited_value, members)
            if base_before is None or base_after is None:
                continue
            for name in names_of(members[0]):
                change = np.mean(
                    np.diff(_side_by_side(name, before[name], after.get(name)), axis=0)
                )
                if abs(change) > 0 and not change * (base_after - base_before) > 0:
                    directions[name] = None
        return directions


def _side_by_side(name: str, baseline: Any, candidate: Any) -> Any:
    try:
        return np.array([baseline, candidate], np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be numbers of one shape for both models; got {baseline!r:.60} and "
            f"{candidate!r:.60}"
        ) from None


def _jackknife(values: Any, pair: list[LeftOut | None], higher_is_better: bool | None) -> Jackknife:
    baseline, candidate = pair
    if not (baseline and candidate and baseline.values.shape[1:] == values.shape[1:]):
        baseline = candidate = LeftOut(values[:1], np.ones(1, np.int64))  # Gives no interval.
    left_out = np.stack([baseline.values, candidate.values], axis=1)
    is_share = bool(higher_is_better) and not (np.abs(values) > 1).any()
    return Jackknife.of(values, left_out, baseline.sizes, is_share=is_share)


def _plain(value: Any) -> Any:
    return value if np.ndim(value) else float(value)

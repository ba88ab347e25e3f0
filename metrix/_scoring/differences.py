"""Two models' metrics on the same examples, and how sure each difference is."""

import functools
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax import Array

from metrix._core.base import EvalMetric
from metrix._core.registry import MetricLike
from metrix._engine import host_memory
from metrix._engine.convert import as_batches
from metrix._engine.state import MetricSpec
from metrix._metrics.classification.accuracy import Accuracy, BinaryAccuracy, TopKAccuracy
from metrix._metrics.mean_of import MeanOf
from metrix._models import Outputs
from metrix._scoring.batch import Batch, num_rows
from metrix._scoring.folds import Folds, LeftOut
from metrix._scoring.intervals import Flips, Jackknife
from metrix._scoring.mxnet_style import inherited_value
from metrix._scoring.scorer import Scorer, fields, names_of
from metrix._scoring.verdict import Difference
from metrix._util.typing import Floats, HostArray, Value
from metrix.inputs._filter import filter_rows
from metrix.inputs._layout import Arrays

_ACCURACIES = Accuracy, BinaryAccuracy, TopKAccuracy


class Differences:
    """Scores two models on the same batches, and gathers what their intervals need."""

    def __init__(self, metrics: MetricLike | None) -> None:
        self.scorers = Scorer(metrics), Scorer(metrics)
        self._folds: list[Folds] = []
        self._counters: dict[str, FlipCounter] = {}

    @property
    def members(self) -> list[EvalMetric]:
        return self.scorers[0].members

    def update(self, batch: Batch, outputs: Sequence[Outputs]) -> None:
        """`outputs` holds the baseline's outputs and then the candidate's."""
        if not self._folds:
            self.scorers[0].prepare(batch, outputs[0])
            self.scorers[1].list_takers = self.scorers[0].list_takers
        if not self._folds and self.members:
            self._folds = [Folds(self.scorers[0]), Folds(self.scorers[0])]
            # A subclass of an accuracy may count in its own way, so it gets a jackknife.
            exact = [cast(MeanOf, each) for each in self.members if type(each) in _ACCURACIES]
            self._counters = {each.name: FlipCounter(each) for each in exact}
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

    def _directions(
        self, before: Mapping[str, Value], after: Mapping[str, Value]
    ) -> dict[str, bool | None]:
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


class FlipCounter:
    """Counts the rows that only the baseline gets right (`lost`), or only the candidate (`won`).

    McNemar's test needs independent rows of equal weight. For the tokens of a sentence, or for
    weighted rows, `flips` is therefore None.
    """

    def __init__(self, accuracy: MeanOf) -> None:
        self.lost = self.won = self._rows = 0
        self._accuracy = accuracy
        self._is_simple = True

    def update(self, batch: Batch, baseline: Outputs, candidate: Outputs) -> None:
        (kept, before), (also_kept, after) = (self._hits(batch, x) for x in (baseline, candidate))
        self.lost += int(np.count_nonzero(before & ~after))
        self.won += int(np.count_nonzero(after & ~before))
        self._rows += int(np.count_nonzero(kept))
        weights = np.asarray(1 if batch.weight is None else batch.weight)
        is_unweighted = bool(((weights == 0) | (weights == 1)).all())
        is_paired = len(kept) == num_rows(batch) and np.array_equal(kept, also_kept)
        self._is_simple &= is_unweighted and is_paired

    @property
    def flips(self) -> Flips | None:
        return Flips(self.lost, self.won, self._rows) if self._is_simple and self._rows else None

    def _hits(self, batch: Batch, outputs: Outputs) -> HostArray:
        spec, found = self._accuracy._store.spec, [np.zeros((2, 0), bool)]
        for arrays in as_batches(fields(self._accuracy, batch, outputs)[:4])[0]:
            owned = Arrays(*map(host_memory.owned, arrays))
            found.append(np.array(_kept_and_right(spec, owned)))
        return np.concatenate(found, axis=1)


@functools.partial(jax.jit, static_argnums=0)
def _kept_and_right(spec: MetricSpec, arrays: Arrays) -> tuple[Array, Array]:
    ((rows, _),) = filter_rows([spec.row_filter], [arrays])
    is_right = cast(Array, cast(MeanOf, spec.metric)._per_row(rows))
    return rows.weights.keep, rows.weights.keep & is_right


def _side_by_side(name: str, baseline: Value, candidate: Value | None) -> Floats:
    try:
        return np.array([baseline, candidate], np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be numbers of one shape for both models; got {baseline!r:.60} and "
            f"{candidate!r:.60}"
        ) from None


def _jackknife(
    values: Floats, pair: list[LeftOut | None], higher_is_better: bool | None
) -> Jackknife:
    baseline, candidate = pair
    if not (baseline and candidate and baseline.values.shape[1:] == values.shape[1:]):
        baseline = candidate = LeftOut(
            values[:1], np.ones(1, np.int64)
        )  # One fold gives no interval.
    left_out = np.stack([baseline.values, candidate.values], axis=1)
    is_share = bool(higher_is_better) and not (np.abs(values) > 1).any()
    return Jackknife.of(values, left_out, baseline.sizes, is_share=is_share)


def _plain(value: Value) -> Value:
    return value if np.ndim(value) else float(value)

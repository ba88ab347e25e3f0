"""Two models' metrics on the same examples, and how sure each difference is."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Self, cast

import jax
import numpy as np
from jax import Array

from metrix._core.metric import spec_of
from metrix._core.registry import MetricLike
from metrix._core.sync import merged
from metrix._data.batch import Batch, num_rows
from metrix._engine import host_memory
from metrix._engine.convert import as_batches
from metrix._engine.state import MetricSpec
from metrix._metrics.classification.accuracy import Accuracy, BinaryAccuracy, TopKAccuracy
from metrix._metrics.mean_of import MeanOf
from metrix._models import Outputs
from metrix._scoring.feeding import Scorer, fields, names_of
from metrix._scoring.jackknife import FoldedMetrics
from metrix._scoring.mxnet_style import inherited_value
from metrix._statistics.estimates import Estimate
from metrix._statistics.intervals import difference
from metrix._statistics.proportions import Flips
from metrix._statistics.verdict import Difference, difference_of
from metrix._util.typing import Floats, HostArray, Value
from metrix.inputs._filter import filter_rows
from metrix.inputs._layout import Arrays

_ACCURACIES = Accuracy, BinaryAccuracy, TopKAccuracy


class Scored:
    """One model's metrics, with what an interval on a difference from another model needs.

    Attributes:
        hits: for each accuracy, which rows of the latest batch were kept, and which were right.
    """

    def __init__(self, metrics: MetricLike | None) -> None:
        self.scorer = Scorer(metrics)
        self.hits: dict[str, HostArray] = {}
        self._folds: FoldedMetrics | None = None

    def update(self, batch: Batch, outputs: Outputs) -> None:
        if self.scorer.prepare(batch, outputs) and self._folds is None:
            self._folds = FoldedMetrics(self.scorer)
        self.scorer.update(batch, outputs)
        if self._folds:
            self._folds.update(batch, outputs)
        # A subclass of an accuracy may count in its own way, so it gets a jackknife.
        exact = [cast(MeanOf, each) for each in self.scorer.members if type(each) in _ACCURACIES]
        self.hits = {each.name: _hits(each, batch, outputs) for each in exact}

    def sync(self) -> None:
        self.scorer.sync()
        if self._folds:
            self._folds.sync()

    @functools.cached_property
    def values(self) -> dict[str, Value]:
        return self.scorer.values()

    def estimate(self, name: str) -> Estimate:
        """The folds' estimate around the scorer's value, which bad rows may have made NaN."""
        value = np.asarray(self.values[name], np.float64)
        return dataclasses.replace(self._estimates[name], value=value)

    @functools.cached_property
    def _estimates(self) -> dict[str, Estimate]:
        return self._folds.estimates() if self._folds else {}


class Differences:
    """Scores a candidate against a baseline, which other candidates may share."""

    def __init__(self, baseline: Scored, metrics: MetricLike | None) -> None:
        self._baseline, self._candidate = baseline, Scored(metrics)
        self._counters: dict[str, FlipCounter] = collections.defaultdict(FlipCounter)

    def update(self, batch: Batch, outputs: Outputs) -> None:
        """Add the candidate's outputs for the batch that the baseline saw last."""
        self._candidate.scorer.list_takers = self._baseline.scorer.list_takers
        self._candidate.update(batch, outputs)
        for name, hits in self._candidate.hits.items():
            self._counters[name].update(batch, self._baseline.hits[name], hits)

    def sync(self) -> None:
        """Take in the candidate's rows of all processes. The baseline's are synced apart."""
        self._candidate.sync()
        self._counters = {name: merged(each) for name, each in self._counters.items()}

    def found(self) -> dict[str, Difference]:
        both = self._baseline, self._candidate
        before, after = (each.values for each in both)
        members = self._baseline.scorer.members
        entries = {name: each._entry_names(name) for each in members for name in names_of(each)}
        found = {}
        for name, direction in self._directions(before, after).items():
            values = _side_by_side(name, before[name], after.get(name))
            counter = self._counters.get(name)
            flips = counter.flips if counter and not np.isnan(values).any() else None
            estimates = () if flips else tuple(each.estimate(name) for each in both)
            evidence = flips or difference(*estimates)
            counts = (counter.lost, counter.won) if counter else ()
            found[name] = dataclasses.replace(
                difference_of(before[name], after[name], evidence, direction, *counts),
                _estimates=() if np.ndim(before[name]) else estimates,
                _entry_names=entries.get(name) or (),
            )
        return found

    def _directions(
        self, before: Mapping[str, Value], after: Mapping[str, Value]
    ) -> dict[str, bool | None]:
        """Whether higher is better, by name.

        A subclass of `Accuracy` that reports the error rate still inherits "higher is better". So
        a value that moved the other way than its base class's has no direction.
        """
        scorers = self._baseline.scorer, self._candidate.scorer
        directions = scorers[0].directions()
        for members in zip(*(scorer.members for scorer in scorers), strict=True):
            base_before, base_after = map(inherited_value, members)
            if base_before is None or base_after is None:
                continue
            for name in names_of(members[0]):
                values = _side_by_side(name, before[name], after.get(name))
                change = np.mean(values[1] - values[0])
                if abs(change) > 0 and not change * (base_after - base_before) > 0:
                    directions[name] = None
        return directions


class FlipCounter:
    """Counts the rows that only the baseline gets right (`lost`), or only the candidate (`won`).

    McNemar's test needs independent rows of equal weight. For the tokens of a sentence, and for
    clustered or weighted rows, `flips` is therefore None.
    """

    def __init__(self) -> None:
        self.lost = self.won = self._rows = 0
        self._is_simple = True

    def update(self, batch: Batch, baseline_hits: HostArray, candidate_hits: HostArray) -> None:
        (kept, before), (also_kept, after) = baseline_hits, candidate_hits
        self.lost += int(np.count_nonzero(before & ~after))
        self.won += int(np.count_nonzero(after & ~before))
        self._rows += int(np.count_nonzero(kept))
        weights = np.asarray(1 if batch.weight is None else batch.weight)
        is_unweighted = bool(((weights == 0) | (weights == 1)).all())
        is_paired = len(kept) == num_rows(batch) and np.array_equal(kept, also_kept)
        self._is_simple &= is_unweighted and is_paired and batch.cluster is None

    def absorb(self, other: Self) -> None:
        self.lost, self.won = self.lost + other.lost, self.won + other.won
        self._rows += other._rows
        self._is_simple &= other._is_simple

    @property
    def flips(self) -> Flips | None:
        return Flips(self.lost, self.won, self._rows) if self._is_simple and self._rows else None


def _hits(accuracy: MeanOf, batch: Batch, outputs: Outputs) -> HostArray:
    spec, found = spec_of(accuracy), [np.zeros((2, 0), bool)]
    labels, preds, extras = fields(accuracy, batch, outputs)
    if encode := accuracy.inputs.encoder:
        labels, preds = encode(labels, preds)
    for arrays in as_batches((labels, preds, extras["mask"], extras["weight"]))[0]:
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

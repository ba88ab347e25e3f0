"""Finds a model's metrics with each fold of the examples left out, as a jackknife needs."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, TypeGuard

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._core.base import EvalMetric
from metrix._core.composite import is_compiled
from metrix._core.derived import with_derived_estimates
from metrix._core.metric import Metric
from metrix._core.sync import gathered
from metrix._data.batch import Batch, kept_rows, take_rows
from metrix._metrics.wrappers.bootstrap import Bootstrap, most_folds
from metrix._models import Outputs
from metrix._scoring.feeding import Scorer, with_rows
from metrix._statistics.estimates import Estimate, moves_of, with_groups
from metrix.accumulators._folds import fold_of

# With many folds, most examples have one to themselves, so that rare harm stands out.
FOLDS = 256
_PLAIN_FOLDS = 16  # A metric that can't merge sees each row once for every fold.


class FoldedMetrics:
    """Deals examples into folds, in memory that does not grow with their number.

    A compiled metric goes into a `Bootstrap`. Any other metric is copied for each fold, and the
    copy sees the examples of all the other folds.
    """

    def __init__(self, scorer: Scorer) -> None:
        """`scorer` must be prepared, and have seen no rows."""
        self._scorer, self._members = scorer, copy.deepcopy(scorer.members)
        for member in self._members:
            if hasattr(member, "on_invalid"):
                member.on_invalid = "skip"
        own = with_rows(self._members)
        self._compiled = list(filter(can_merge, own))
        self._plain = [each for each in own if not can_merge(each)]
        self._count, most = _PLAIN_FOLDS, FOLDS
        if len(own) < len(self._members):  # A derived value needs the same folds in all members.
            fitting = [most_folds(_bare(each)) for each in self._compiled]
            most = min([self._count if self._plain else most, *fitting])
            self._count = min(self._count, most)
        self._within = Scorer([], ())
        self._within.members = [_folded(each, most) for each in self._compiled]
        copies = range(self._count if self._plain else 0)
        self._without = [Scorer(self._plain, scorer.list_takers) for _ in copies]
        self._sizes = np.zeros(self._count)
        self._seen = 0

    def update(self, batch: Batch, outputs: Outputs) -> None:
        """Add a batch. Its labels and the outputs must be NumPy arrays."""
        kept = kept_rows(batch)
        if batch.cluster is None:
            numbers = (self._seen + kept.cumsum() - kept) % 2**31
            batch = dataclasses.replace(batch, cluster=numbers.astype(np.int32))
        self._seen += int(kept.sum())
        self._within.update(batch, outputs)
        if self._without:
            self._update_plain(batch, outputs, np.flatnonzero(kept))

    def sync(self) -> None:
        for scorer in (self._within, *self._without):
            scorer.sync()
        self._sizes = np.sum(gathered(self._sizes), axis=0)

    def estimates(self) -> dict[str, Estimate]:
        """Each value by name, unless leaving out a fold changes its name or its shape."""
        # Any warning is given once, when the scorer reads its values.
        with warnings.catch_warnings(action="ignore"):
            found = {
                id(member): folded._estimates(local=False)
                for member, folded in zip(self._compiled, self._within.members, strict=True)
                if isinstance(folded, Bootstrap)
            }
            found |= zip(map(id, self._plain), self._plain_estimates(), strict=True)
            return with_derived_estimates(self._members, found)

    def _update_plain(self, batch: Batch, outputs: Outputs, rows: NDArray[np.intp]) -> None:
        parts = batch.labels, outputs, batch.mask, batch.weight, batch.group
        size, folds = len(batch.cluster), fold_of(batch.cluster[rows], self._count)
        # Outputs without an entry for each example, such as a mean loss, go whole into one fold.
        is_whole = not all(x.ndim and len(x) % size == 0 for x in jax.tree.leaves(parts[:2]))
        folds = folds[:1].repeat(len(folds)) if is_whole else folds
        self._sizes += np.bincount(folds, minlength=self._count)
        for fold, scorer in enumerate(self._without):
            if len(others := rows[folds != fold]):
                own = parts if is_whole else take_rows(Batch(batch.cluster, parts), others).labels
                labels, preds, mask, weight, group = own
                scorer.update(Batch(None, labels, mask=mask, weight=weight, group=group), preds)

    def _plain_estimates(self) -> Iterator[dict[str, Estimate]]:
        wholes = [each for each in with_rows(self._scorer.members) if not can_merge(each)]
        used = np.flatnonzero(self._sizes)
        for index, whole in enumerate(wholes):
            rests = [dict(self._without[fold].members[index].get_name_value()) for fold in used]
            found = {}
            for name, value in whole.get_name_value():
                moves, sizes = moves_of(value, [each.get(name) for each in rests], self._sizes)
                found[name] = Estimate.of(value, moves, sizes, whole._scale())
            yield with_groups(found, whole.higher_is_better)


def can_merge(member: EvalMetric) -> TypeGuard[Metric]:
    """Whether merged states of this metric give the value that it would report itself."""
    return is_compiled(member, "update", "get", "get_name_value")


def _bare(member: Metric) -> Metric:
    return member._inner if isinstance(member, Bootstrap) else member


def _folded(member: Metric, most: int) -> Bootstrap:
    """A `Bootstrap` that reads what the member does, and reports under its names."""
    binding = member._binding()
    names: Any = {"output_names": binding.output_names, "label_names": binding.label_names}
    folded = Bootstrap(_bare(member), most, name=member.name, on_invalid="skip", **names)
    vars(folded).update(_collection_key=binding.key, _extra_keys=binding.extras)
    return folded

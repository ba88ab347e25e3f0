"""A metric for each slice of the data."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from metrix._core.metric import Options
from metrix._core.registry import MetricLike, built_in
from metrix._metrics.wrappers.base import Wrapper, unstacked
from metrix._util import checks
from metrix._util.typing import PyTree, Totals, Value
from metrix.accumulators import Count, merge
from metrix.accumulators._base import is_accumulator
from metrix.inputs._base import Rows


@built_in()
class PerGroup(Wrapper):
    """A metric over each group, the worst group and all rows, fed by `update(..., group=ids)`.

    A group without rows reads as the metric does without rows, and is never the worst. A metric
    whose `higher_is_better` is None has no worst.

    >>> metric = PerGroup("accuracy", 2)
    >>> metric.update([1, 1, 0, 0], [1, 1, 0, 1], group=[0, 0, 1, 1])
    >>> for name, value in metric.get_name_value():
    ...     print(name, value)
    accuracy_by_group [1.  0.5]
    accuracy_worst_group 0.5
    accuracy_all_groups 0.75

    Args:
        metric: one compiled metric, in any form that `create` takes. It is not changed.
        num_groups: group ids run from 0 to this less one.
    """

    default_name: str | None = "per_group"
    _ways_to_shrink = "use fewer groups"

    def __init__(self, metric: MetricLike, num_groups: int, **options: Unpack[Options]) -> None:
        self.num_groups = self._num_groups = checks.whole("num_groups", num_groups, least=1)
        super().__init__(metric, **options)
        if isinstance(self._inner, Wrapper):
            raise TypeError(
                "PerGroup goes innermost, as in Bootstrap(PerGroup(metric, n)); for two kinds of "
                "group, combine their ids"
            )

    def empty(self) -> Totals:
        groups = self.num_groups
        return {"groups": self._stacked_empty(groups), "weights": Count.empty((groups,))}

    def summarize(self, rows: Rows) -> Totals:
        grouped = rows.weights._grouped(rows._group, self.num_groups)
        parts = jax.tree.leaves(self._inner.empty(), is_leaf=is_accumulator)
        if all(part._knows_groups for part in parts):
            groups = self._inner.summarize(rows._with_weights(grouped))
        else:  # A user's own accumulator knows nothing of groups, so it sees each in turn.

            def one(group: jax.Array) -> PyTree:
                own = rows._with_weights(rows.weights.where(rows._group == group))
                return self._inner._absorb(self._inner.empty(), own)

            groups = jax.lax.map(one, jnp.arange(self.num_groups, dtype=jnp.int32))
        return {"groups": groups, "weights": Count.of(grouped.keep, grouped)}

    def _whole(self, state: Totals) -> PyTree:
        return functools.reduce(merge, self._with_rows(state), self._inner.empty())

    def _with_rows(self, state: Totals) -> Iterator[PyTree]:
        groups = unstacked(state["groups"], self.num_groups)
        return itertools.compress(groups, state["weights"].value)

    def _objection(self, state: Totals) -> str | None:
        each = map(self._inner._objection, self._with_rows(state))
        return next((f"in one group {x}" for x in each if x), super()._objection(state))

    def finalize(self, state: Totals) -> Value:
        return next(iter(self._finalize_all(state).values()))

    def _value_names(self) -> list[str]:
        worst = [] if self.higher_is_better is None else ["worst_group"]
        return [f"{self.name}_{part}" for part in ("by_group", *worst, "all_groups")]

    def _entry_names(self, name: str) -> Sequence[str] | None:
        return None if name.endswith("_by_group") else super()._entry_names(name)

    def _finalize_all(self, state: Totals) -> dict[str, Value]:
        groups = unstacked(state["groups"], self.num_groups)
        each, has_rows = list(map(self._inner._finalize_all, groups)), state["weights"].value > 0
        found: dict[str, Value] = {}
        for suffix, whole in super()._finalize_all(state).items():
            values = np.array([group[suffix] for group in each])
            if not (has_rows.all() or self.is_total):
                values = values.astype(np.float64)
                values[~has_rows] = np.nan
            found[f"{suffix}_by_group"] = values
            if self.higher_is_better is not None:
                worse, seen = np.fmin if self.higher_is_better else np.fmax, values[has_rows]
                found[f"{suffix}_worst_group"] = worse.reduce(seen, 0, np.float64, initial=np.nan)
            found[f"{suffix}_all_groups"] = whole
        return found

"""A metric for each slice of the data."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from metrix._core.base import EvalMetric
from metrix._core.derived import Derived
from metrix._core.metric import WrapperOptions, spec_of
from metrix._core.registry import MetricLike, built_in
from metrix._metrics.wrappers.base import Wrapper, unstacked
from metrix._statistics.support import Support
from metrix._util import checks
from metrix._util.typing import HostArray, PyTree, Totals, Value
from metrix.accumulators import Count, merge
from metrix.accumulators._kept import MAX_GROUPS
from metrix.inputs._base import Rows
from metrix.inputs._class_names import ClassNames, checked_names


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
        metric: a compiled metric, in any form that `create` takes. It is not changed. Given a
            composite or a `Collection`, this gives a copy of it in which every member has groups.
        num_groups: how many groups there are, whose ids run from 0. Or their names, as strings or
            as integers, which `group=` then takes, and which name the entries of `result`.
    """

    default_name: str | None = "per_group"
    _ways_to_shrink = "use fewer groups"

    @classmethod
    def _wrap(cls, member: EvalMetric, **settings: Any) -> EvalMetric:
        if type(member) is Derived:
            return DerivedPerGroup(member, settings["num_groups"])
        return super()._wrap(member, **settings)

    def __init__(
        self, metric: MetricLike, num_groups: int | ClassNames, **options: Unpack[WrapperOptions]
    ) -> None:
        self.num_groups, names = _count_and_names(num_groups)
        super().__init__(metric, **options)
        self._num_groups, self._group_names = self.num_groups, names
        if spec_of(self._inner).grows:
            checks.whole("num_groups", self.num_groups, most=MAX_GROUPS)
        if isinstance(self._inner, Wrapper):
            raise TypeError(
                "PerGroup goes innermost, as in Bootstrap(PerGroup(metric, n)); for two kinds of "
                "group, combine their ids"
            )

    def empty(self) -> Totals:
        groups = self.num_groups
        return {"groups": self._stacked_empty(groups), "weights": Count.empty((groups,))}

    def summarize(self, rows: Rows) -> Totals:
        groups, weights = self._by_part(rows, rows.group, self.num_groups)
        return {"groups": groups, "weights": weights}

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
        return _names(self)

    def _entry_names(self, name: str) -> Sequence[str] | None:
        is_by_group = name.endswith("_by_group")
        return (
            list(map(str, self._group_names or ())) if is_by_group else super()._entry_names(name)
        )

    def _supports(self, state: Totals) -> dict[str, Support]:
        each = list(map(self._inner._supports, unstacked(state["groups"], self.num_groups)))
        whole, found = super()._supports(state), {}
        for suffix in self._inner._finalize_all(self._whole(state)):
            if suffix in whole:
                found[f"{suffix}_all_groups"] = whole[suffix]
                by_group = Support(*map(np.stack, zip(*(x[suffix] for x in each), strict=True)))
            else:
                by_group = Support.of_each(state["weights"].value)
            found[f"{suffix}_by_group"] = by_group
        return found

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
                found[f"{suffix}_worst_group"] = _worst(values[has_rows], self.higher_is_better)
            found[f"{suffix}_all_groups"] = whole
        return found


class DerivedPerGroup(Derived):
    """A derived value of each group, of the worst group and of all rows."""

    _is_built_in = True

    def __init__(self, member: Derived, groups: int | ClassNames) -> None:
        super().__init__(member._function, member.higher_is_better)
        self.name, (self._count, self._group_names) = member.name, _count_and_names(groups)

    def _names_in(self, member: EvalMetric) -> list[str]:
        return [member.name]

    def _value_names(self) -> list[str]:
        return _names(self)

    def _entry_names(self, name: str) -> Sequence[str] | None:
        return list(map(str, self._group_names or ())) if name.endswith("_by_group") else None

    def _derive(self, values: Mapping[str, Value]) -> list[tuple[str, Any]]:
        def of(suffix: str, index: Any) -> Any:
            own = (name for name in values if name.endswith(suffix))
            picked = {name.removesuffix(suffix): np.asarray(values[name])[index] for name in own}
            return Derived._derive(self, picked)[0][1]

        by_group = np.array([of("_by_group", group) for group in range(self._count)])
        worst = [] if self.higher_is_better is None else [_worst(by_group, self.higher_is_better)]
        return list(zip(_names(self), [by_group, *worst, of("_all_groups", ())], strict=True))


def _count_and_names(groups: int | ClassNames) -> tuple[int, ClassNames | None]:
    if isinstance(groups, Iterable):
        names = checked_names(groups, "groups") or ()
        return len(names), names
    return checks.whole("num_groups", groups, least=1), None


def _names(metric: EvalMetric) -> list[str]:
    worst = [] if metric.higher_is_better is None else ["worst_group"]
    return [f"{metric.name}_{part}" for part in ("by_group", *worst, "all_groups")]


def _worst(values: HostArray, higher_is_better: bool) -> Any:
    """A group without a value is never the worst."""
    return (np.fmin if higher_is_better else np.fmax).reduce(values, 0, np.float64, initial=np.nan)

"""The base of metrics that keep another metric's state several times, along a leading axis."""

import abc
import inspect
from collections.abc import Sequence
from typing import Any, Self, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._core import arguments, subclassing
from metrix._core.base import EvalMetric
from metrix._core.composite import CompositeEvalMetric
from metrix._core.metric import Metric, WrapperOptions, spec_of
from metrix._core.registry import MetricLike, create
from metrix._statistics.estimates import Scale
from metrix._statistics.support import Support
from metrix._util.typing import PyTree, Value
from metrix.accumulators import Count, merge
from metrix.accumulators._base import is_accumulator, map_parts
from metrix.inputs._base import Rows


class Wrapper(Metric):
    def __new__(cls, metric: MetricLike | None = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(metric, CompositeEvalMetric | list | tuple):
            return super().__new__(cls)
        if kwargs.get("name") is not None:
            raise TypeError("a composite's members keep their own names; leave name= out")
        given = inspect.signature(cls.__init__).bind(None, metric, *args, **kwargs).arguments
        settings = dict(list(given.items())[2:])
        return cls._around(
            cast(CompositeEvalMetric, create(metric).clone()),
            settings.pop("options", {}) | settings,
        )

    @classmethod
    def _around(
        cls, composite: CompositeEvalMetric, settings: dict[str, Any]
    ) -> CompositeEvalMetric:
        """The composite with each member wrapped, as those will be that are added later."""
        wrapped = composite._with_members(lambda member: cls._wrap(member, **settings))
        config = {
            "metric": cls.__name__,
            **{k: np.asarray(v).tolist() for k, v in settings.items()},
        }
        wrapped._wrappers = (*composite._wrappers, config)
        return wrapped

    @classmethod
    def _wrap(cls, member: EvalMetric, **settings: Any) -> EvalMetric:
        return member if member._is_derived else cls(member, **settings)

    def __init__(self, metric: MetricLike, **options: Unpack[WrapperOptions]) -> None:
        inner, title = create(metric), type(self).__name__
        if not isinstance(inner, Metric):
            raise TypeError(
                f"{title} goes around compiled metrics, which {inner!r} is not; write your own "
                "with from_function or metrix.Metric"
            )
        if subclassing.overrides(inner, "update", "get"):
            raise TypeError(
                f"{title} would pass over {type(inner).__name__}'s own update() or get(); write "
                "what they do in summarize() and finalize()"
            )
        if inner._store.is_rolling:
            raise TypeError(
                f"Rolling goes outermost, and never around a Bootstrap; give {title} the metric "
                "that is inside it"
            )
        self._inner: Metric = inner._holding(None)
        self._arguments["metric"] = self._inner
        self.inputs, self.is_total = inner.inputs, inner.is_total
        self.higher_is_better = inner.higher_is_better
        self._num_groups, self._group_names = inner._num_groups, inner._group_names
        self._ways_to_shrink = f"{self._ways_to_shrink}, or make the inner metric smaller"
        inherited: Any = {
            option: getattr(inner, option)
            for option in ("output_names", "label_names", "ignore_label", "on_invalid")
        }
        self.default_name = inner.name
        vars(self).update({"_extra_keys": inner._extra_keys} if inner._extra_keys else {})
        super().__init__(**(inherited | options))

    @property
    def _shares_passes(self) -> bool:
        return False

    @property
    def _runs_on_numpy(self) -> bool:
        # Outside a compiled program, the `lax.map` of `_by_part` would compile for each batch.
        inner = self._inner
        return super()._runs_on_numpy and inner._runs_on_numpy and takes_one_pass(inner)

    @property
    def _innermost(self) -> Metric:
        return self._inner._innermost

    def _why_impure(self) -> str | None:
        return self._inner._why_impure()

    def _exact(self) -> Self:
        inner = self._inner._exact() if arguments.is_built_in(self) else self._inner
        return self if inner is self._inner else self._but(wrapped=inner)

    def _stacked_empty(self, count: int) -> PyTree:
        return map_parts(lambda part: part._stacked(count), self._inner.empty())

    def _by_part(self, rows: Rows, ids: Array, count: int) -> tuple[PyTree, Count]:
        """The inner metric's summary of the rows with each id, and the weight of those rows."""
        inner, grouped = self._inner, rows.weights.grouped(ids, count)

        def one(part: Array) -> PyTree:
            own = rows.with_weights(rows.weights.where(ids == part))
            return merge(inner.empty(), inner.summarize(own))

        if takes_one_pass(inner):
            parts = inner.summarize(rows.with_weights(grouped))
        else:
            parts = jax.lax.map(one, jnp.arange(count, dtype=jnp.int32))
        return parts, Count.of(grouped.keep, grouped)

    def _scale(self, suffix: str = "") -> Scale:
        return self._inner._scale(suffix)

    def _supports(self, state: PyTree) -> dict[str, Support]:
        return self._inner._supports(self._whole(state))

    def _value_names(self) -> list[str]:
        return [self.name + n.removeprefix(self._inner.name) for n in self._inner._value_names()]

    def _finalize_all(self, state: PyTree) -> dict[str, Value]:
        return self._inner._finalize_all(self._whole(state))

    def _entry_names(self, name: str) -> Sequence[str] | None:
        return self._inner._entry_names(name)

    def _objection(self, state: PyTree) -> str | None:
        return self._inner._objection(self._whole(state))

    @abc.abstractmethod
    def _whole(self, state: PyTree) -> PyTree:
        """The inner metric's plain state."""


def takes_one_pass(metric: Metric) -> bool:
    """Whether it can summarize parts of a batch at once. A user's own accumulator cannot."""
    parts = jax.tree.leaves(spec_of(metric).empty.totals, is_leaf=is_accumulator)
    return not metric._num_groups and all(part._knows_groups for part in parts)


def unstacked(stacked: PyTree, count: int) -> list[PyTree]:
    """The `count` states that `_stacked_empty` holds side by side."""
    parts, structure = jax.tree.flatten(stacked, is_leaf=is_accumulator)
    each = zip(*(part._unstacked(count) for part in parts), strict=True)
    return [jax.tree.unflatten(structure, own) for own in each]

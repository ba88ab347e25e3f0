"""Several metrics as one."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeGuard

from metrix._core import arguments, plain, subclassing
from metrix._core.base import EvalMetric, Names, leaves
from metrix._core.binding import check_own_entries, why_named
from metrix._core.derived import with_derived_estimates
from metrix._core.metric import Metric, Pure, by_class, spec_of, with_derived
from metrix._core.registry import MetricLike, built_in, create, find
from metrix._core.settings import OnInvalid
from metrix._engine import store
from metrix._engine.dispatcher import Dispatcher, Route
from metrix._engine.functional import StateFormat
from metrix._statistics.estimates import Estimate
from metrix._util.typing import ArrayLike


@built_in("composite")
class CompositeEvalMetric(Pure, _is_base=True):
    """Metrics that one compiled call updates, and whose values are read as flat lists.

    Each member keeps its own state, `sum_metric` and `num_inst`, and can be read on its own.

    If its members name different inputs in `label_names` or `output_names`, one batch cannot serve
    them all, so feed it by `update_dict`.

    >>> metric = CompositeEvalMetric(["mae", "mse"])
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    (['mae', 'mse'], [2.0, 5.0])

    Args:
        metrics: the members, in any form that `create` takes.
        on_invalid: if given, it is set on every member.

    Raises:
        ValueError: if two members have one name.
    """

    _not_copied = ("_metrix_lock", "_members")
    # The configs of the wrappers that were put around it, such as `Rolling`, from the inside out.
    _wrappers: tuple[dict[str, Any], ...] = ()

    def __init__(
        self,
        metrics: Iterable[MetricLike] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
        *,
        on_invalid: OnInvalid | None = None,
    ) -> None:
        if isinstance(metrics, str | Mapping) or not isinstance(metrics, Iterable | None):
            raise TypeError(f"metrics must be a list; got {metrics!r}")
        self.metrics: list[EvalMetric] = []
        super().__init__(name, output_names, label_names)
        self.metrics += map(self._as_member, metrics or ())
        self._current()
        if on_invalid is not None:
            self.on_invalid = on_invalid

    def _built(self) -> None:
        self._arguments.pop("metrics", None)

    def add(self, metric: MetricLike) -> None:
        """Add a member, in any form that `create` takes."""
        member = self._as_member(metric)
        if self in member._walk():
            raise ValueError("a composite cannot contain itself")
        _check_names([*self.metrics, member])
        self._metrix_lock.share_with(member._metrix_lock)
        self.metrics.append(member)

    def _as_member(self, metric: MetricLike) -> EvalMetric:
        member = create(metric)
        if member._sources:  # A derived value reads the members of one composite.
            member = member.clone()
        missing = []
        for config in reversed(self._wrappers):  # It may come with the inner ones, or with all.
            wrapper: Any = find(config["metric"])[0]
            if type(member) is wrapper:
                break
            missing.append((wrapper, {k: v for k, v in config.items() if k != "metric"}))
        for wrapper, settings in reversed(missing):
            member = wrapper._wrap(member, **settings)
        return member

    def get_metric(self, index: int | str) -> EvalMetric:
        """The member at this position, or of this name."""
        if isinstance(index, str):
            named = {member.name: member for member in self.metrics if isinstance(member.name, str)}
            if index not in named:
                raise KeyError(f"there is no member {index!r}; there are {list(named)}")
            return named[index]
        if not -len(self.metrics) <= index < len(self.metrics):
            raise IndexError(f"there is no member {index}; there are {len(self.metrics)}")
        return self.metrics[index]

    def __getitem__(self, index: int | str) -> EvalMetric:
        return self.get_metric(index)

    def _with_members(self, change: Callable[[EvalMetric], EvalMetric]) -> Self:
        """A composite like this one, of what `change` makes of each member."""
        twin = self.__copy__()
        twin.metrics = list(map(change, self.metrics))
        return twin

    def _exact(self) -> Self:
        return self._with_members(lambda m: m._exact()) if arguments.is_built_in(self) else self

    def _current(self) -> "_Members":
        """`metrics` is a list that anyone may change, so each use checks that it is the same."""
        members: _Members | None = vars(self).get("_members")
        if members is None or any(each.metrics != seen for each, seen in members.lists):
            members = self._members = _Members(self)
        return members

    def _walk(self, *, opens_subclasses: bool = True) -> Iterator[EvalMetric]:
        yield self
        for member in self.metrics if self._opens(opens_subclasses) else ():
            yield from member._walk(opens_subclasses=opens_subclasses)

    def _opens(self, opens_subclasses: bool) -> bool:
        return opens_subclasses or arguments.is_built_in(self)

    @property
    def on_invalid(self) -> OnInvalid:
        """It reads "skip" if every member skips bad rows. Setting it sets every member's."""
        choices = {getattr(member, "on_invalid", None) for member in self.metrics} - {None}
        return "skip" if choices == {"skip"} else "raise"

    @on_invalid.setter
    def on_invalid(self, value: OnInvalid) -> None:
        for member in self.metrics:
            if hasattr(member, "on_invalid"):
                member.on_invalid = value

    def update(
        self,
        labels: ArrayLike,
        preds: ArrayLike,
        mask: ArrayLike = None,
        weight: ArrayLike = None,
        group: ArrayLike = None,
        cluster: ArrayLike = None,
    ) -> None:
        """Add a batch to every member. See `Metric.update`."""
        members, batch = self._current(), (labels, preds, mask, weight, group, cluster)
        if members.why_named:
            raise ValueError(members.why_named)
        if group is not None or cluster is not None:
            self._check_read(group, cluster)
        if members.dispatcher and not members.others:
            members.dispatcher.update(batch)
        else:
            routes = [members.dispatcher.route_for(batch)] if members.dispatcher else []
            self._add([plain.prepare(member, *batch) for member in members.others], routes)

    @property
    def _reads_groups(self) -> bool:
        return self._current().reads_groups

    @property
    def _reads_clusters(self) -> bool:
        return self._current().reads_clusters

    def update_dict(
        self, labels: Mapping[str, ArrayLike], preds: Mapping[str, ArrayLike], **extras: ArrayLike
    ) -> None:
        """Each member picks its own entries from those that the composite picks."""
        labels, preds = self._binding().entries(labels, preds)
        inside = {id(each): each._binding() for each in list(self._walk())[1:]}
        if all(each.resolve(labels, preds) == (None, None) for each in inside.values()):
            super().update_dict(labels, preds, **extras)
            return
        check_own_entries(list(inside.values()), preds)
        self._check_read(extras.get("group"), extras.get("cluster"))
        calls: list[Callable[[], None]] = []
        routes = []
        for member in self.metrics:
            binding, is_nested = inside[id(member)], isinstance(member, CompositeEvalMetric)
            if is_nested or subclassing.overrides(member, "update_dict"):
                own = {name: x for name, x in extras.items() if binding.reads.get(name, True)}
                calls.append(functools.partial(member.update_dict, labels, preds, **own))
                continue
            picked, outputs = binding.entries(labels, preds)
            batch = _batch(list(picked.values()) or None, list(outputs.values()), **extras)
            if is_compiled(member, "update"):
                routes.append(member._dispatcher.route_for(batch))
            else:
                calls.append(plain.prepare(member, *batch))
        self._add(calls, routes)

    def _add(self, calls: Sequence[Callable[[], None]], routes: Sequence[Route]) -> None:
        """Compiled members take the batch last, since those in plain Python may still refuse it."""
        in_python = [m for m in self._current().with_rows if m._base is EvalMetric]
        with self._metrix_lock.lock, store.Transaction() as changes:
            before = list(map(subclassing.snapshot, in_python))
            try:
                for call in calls:
                    call()
                for route in routes:
                    route((), changes)
            except BaseException:
                for member, attributes in zip(in_python, before, strict=True):
                    member.__dict__ = attributes
                raise

    def reset(self) -> None:
        compiled, others = self._current().sorted_by("reset")
        with self._metrix_lock.lock, store.Transaction() as changes:
            for member in others:
                member.reset()
            for member in compiled:
                member._store.replace({}, changes)

    def reset_local(self) -> None:
        compiled, others = self._current().sorted_by("reset_local", "reset")
        with self._metrix_lock.lock, store.Transaction() as changes:
            for member in others:
                member.reset_local()
            store.close_windows([member._store for member in compiled], changes)

    def get(self) -> tuple[list[str], list[Any]]:
        return self._get(local=True)

    def get_global(self) -> tuple[list[str], list[Any]]:
        return self._get(local=False)

    def _get(self, *, local: bool) -> tuple[list[str], list[Any]]:
        compiled, _ = self._current().sorted_by("get", "get_global")
        states = store.read([member._store for member in compiled], local=local)
        views = {id(m): m._holding(state) for m, state in zip(compiled, states, strict=True)}
        by_member = {
            id(member): views.get(id(member), member).get_name_value()
            if id(member) in views or local
            else member.get_global_name_value()
            for member in self._current().with_rows
        }
        found = with_derived(self._current().leaves, by_member)
        return [name for name, _ in found], [value for _, value in found]

    def intervals(
        self, level: float = 0.95, *, local: bool = False, prefix: str = ""
    ) -> dict[str, tuple[float, float]]:
        """`{name: (low, high)}` under the names of `result`, if `Bootstrap` was put around it."""
        return self._intervals(level, local, prefix)

    def _estimates(self, *, local: bool) -> dict[str, Estimate]:
        found = {id(m): m._estimates(local=local) for m in self._current().with_rows}
        return with_derived_estimates(self._current().leaves, found)

    def invalid_counts(self, *, local: bool = False) -> dict[str, int]:
        """How many rows each member set aside, keyed by "name/cause"."""
        return {
            f"{member.name}/{cause}": count
            for member in self._current().leaves
            for cause, count in member.invalid_counts(local=local).items()
        }

    def get_config(self) -> dict[str, Any]:
        members = [member.get_config() for member in self.metrics]
        return {**super().get_config(), "metrics": members, "on_invalid": None, **self._around}

    @property
    def _around(self) -> dict[str, Any]:
        return {"wrappers": list(map(dict, self._wrappers))} if self._wrappers else {}

    @classmethod
    def _from_config(cls, config: dict[str, Any], *args: Any) -> Self:
        wrappers = tuple(config.pop("wrappers", ()))
        composite = super()._from_config(config, *args)
        composite._wrappers = wrappers
        return composite

    def _value_names(self) -> list[str]:
        return [name for member in self.metrics for name in member._value_names()]

    def _compiled(self) -> tuple[Sequence[Metric], Dispatcher, StateFormat]:
        members = self._current()
        if members.why_named:
            raise ValueError(members.why_named)
        return members.pure

    def __copy__(self) -> Self:
        """A composite of the same members, to which others can be added apart."""
        twin = self._shallow_copy()
        twin.metrics = list(self.metrics)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Members are copied one after another, while other threads may go on updating them. So
        # what all hold at this one moment is kept too, and put in place of what they bring.
        self._current()
        with self._metrix_lock.lock:
            held = [leaf._held() for leaf in self._leaf_metrics()]
        return super().__getstate__() | {"_holdings": held}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        for leaf, held in zip(self._leaf_metrics(), vars(self).pop("_holdings"), strict=True):
            leaf._restore_held(held)
        self._current()


class _Members:
    """A composite's members with nested composites opened, and the ways to reach them."""

    def __init__(self, composite: CompositeEvalMetric) -> None:
        _check_names(composite.metrics)
        walked = list(composite._walk())
        for each in walked:
            composite._metrix_lock.share_with(each._metrix_lock)
        self.lists = [(m, list(m.metrics)) for m in walked if isinstance(m, CompositeEvalMetric)]
        self._composite = composite
        self._all = [leaf for leaf in leaves(composite) if not leaf._is_derived]
        self.leaves = [
            leaf for m in composite.metrics for leaf in leaves(m, opens_subclasses=False)
        ]
        for leaf in self.leaves:
            leaf._join(self.leaves)
        self.with_rows = [leaf for leaf in self.leaves if not leaf._is_derived]
        # What a `Collection` has worked out for each set of keywords.
        self.plans: dict[Hashable, Any] = {}
        compiled, self.others = self.sorted_by("update")
        self.dispatcher = _dispatcher(compiled) if compiled else None
        bindings = [member._binding() for member in self.with_rows]
        self.reads_groups = any(each.reads["group"] for each in bindings)
        self.reads_clusters = any(each.reads["cluster"] for each in bindings)
        self.why_named = why_named(bindings)

    def sorted_by(self, *methods: str) -> tuple[list[Metric], list[EvalMetric]]:
        """The compiled members that don't override these methods, and the rest."""
        compiled = [member for member in self.with_rows if is_compiled(member, *methods)]
        return compiled, [member for member in self.with_rows if not is_compiled(member, *methods)]

    @functools.cached_property
    def pure(self) -> tuple[Sequence[Metric], Dispatcher, StateFormat]:
        if not self._all:
            raise TypeError("a composite without members has no state; add some")
        for member in self._all:
            if member._why_impure():
                member._refuse_pure()
        members = [member for member in self._all if isinstance(member, Metric)]
        kinds = [holder.kind for holder in self._composite._holders()]
        form = StateFormat([spec_of(member) for member in members], kinds)
        return members, _dispatcher(members), form


def is_compiled(member: EvalMetric, *methods: str) -> TypeGuard[Metric]:
    """Whether this is a compiled metric that overrides none of these methods."""
    return isinstance(member, Metric) and not subclassing.overrides(member, *methods)


def _dispatcher(members: Sequence[Metric]) -> Dispatcher:
    return Dispatcher([m._store for m in members], list(map(by_class, members)))


def _check_names(members: Sequence[EvalMetric]) -> None:
    names = collections.Counter(name for member in members for name in member._value_names())
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"two members are named {repeated[0]!r}; give one another name=")


def _batch(
    labels: ArrayLike,
    preds: ArrayLike,
    mask: ArrayLike = None,
    weight: ArrayLike = None,
    group: ArrayLike = None,
    cluster: ArrayLike = None,
) -> tuple[ArrayLike, ...]:
    return labels, preds, mask, weight, group, cluster

"""Several metrics as one."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from metrix._core import ledger, plain
from metrix._core.base import EvalMetric, Names
from metrix._core.create import create
from metrix._core.feed import Feed
from metrix._core.metric import Metric, OnInvalid
from metrix._core.registry import alias, register


@register
@alias("composite")
class CompositeEvalMetric(EvalMetric):
    """Metrics that one compiled call updates, and whose values are read as flat lists.

    Each member keeps its own state, `sum_metric` and `num_inst`, and can be read on its own.

    Args:
        metrics: the members, in any form that `create` takes.
        on_invalid: if given, set on every member. See `Metric`.
    """

    _keeps_totals: ClassVar[bool] = False

    def __init__(
        self,
        metrics: Iterable[Any] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
        *,
        on_invalid: OnInvalid | None = None,
    ) -> None:
        if isinstance(metrics, str | Mapping) or not isinstance(metrics, Iterable | None):
            raise TypeError(f"metrics must be a list; got {metrics!r}")
        self.metrics: list[EvalMetric] = []
        self._members = _Members([])
        super().__init__(name, output_names, label_names)
        for metric in metrics or ():
            self.add(metric)
        if on_invalid is not None:
            self.on_invalid = on_invalid

    def add(self, metric: Any) -> None:
        """Add a member, in any form that `create` takes."""
        member = create(metric)
        if member is self or self in _nested(member):
            raise ValueError("a composite cannot contain itself")
        self._members = _Members([*self.metrics, member])
        self.metrics.append(member)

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

    def _current(self) -> "_Members":
        if not self._members.is_of(self.metrics):  # `metrics` is a list that anyone may change.
            self._members = _Members(self.metrics)
        return self._members

    @property
    def on_invalid(self) -> OnInvalid:
        choices = {getattr(member, "on_invalid", None) for member in self.metrics} - {None}
        return "skip" if choices == {"skip"} else "raise"

    @on_invalid.setter
    def on_invalid(self, value: OnInvalid) -> None:
        for member in self.metrics:
            if hasattr(member, "on_invalid"):
                member.on_invalid = value

    def update(
        self, labels: Any, preds: Any, mask: Any = None, weight: Any = None, group: Any = None
    ) -> None:
        """Add a batch to every member. See `Metric.update`."""
        members = self._current()
        if members.feed is not None and not members.others:
            members.feed.update(labels, preds, mask, weight, group)
        else:
            for commit in members.prepare(labels, preds, mask, weight, group):
                commit()

    def update_dict(
        self, labels: Mapping[str, Any], preds: Mapping[str, Any], **extras: Any
    ) -> None:
        """Each member picks its own entries from those that the composite picks."""
        if all(m.label_names is m.output_names is None for m in _nested(self)[1:]):
            super().update_dict(labels, preds, **extras)
            return
        labels, preds = self._named_entries(labels, preds)
        fields = _extras(**extras)
        first: list[Callable[[], None]] = []
        last = []
        for member in self.metrics:
            if isinstance(member, Metric) and _inherits(member, "update", "update_dict"):
                last.append(member._feed.prepare(*member._pick(labels, preds), *fields))
            elif type(member).update_dict is EvalMetric.update_dict:
                first.append(plain.prepare(member, *member._pick(labels, preds), *fields))
            else:
                first.append(functools.partial(member.update_dict, labels, preds, **extras))
        with self._together():
            for commit in (*first, *last):
                commit()

    def _together(self) -> contextlib.AbstractContextManager[Any]:
        """While it is held, other threads see no compiled member change."""
        locks = [each.lock for each in self._current().ledgers().values()]
        return locks[0] if locks else contextlib.nullcontext()

    def reset(self) -> None:
        with self._together():
            for member in self.metrics:
                member.reset()

    def reset_local(self) -> None:
        leaves = self._current().leaves
        if ledgers := self._current().ledgers("reset_local"):
            ledger.close_windows(list(ledgers.values()))
        for member in leaves:
            if member not in ledgers:
                member.reset_local()

    def get(self) -> tuple[list[str], list[Any]]:
        return self._get(local=True)

    def get_global(self) -> tuple[list[str], list[Any]]:
        return self._get(local=False)

    def _get(self, *, local: bool) -> tuple[list[str], list[Any]]:
        ledgers = self._current().ledgers("get" if local else "get_global")
        read = ledger.read(list(ledgers.values()), local=local) if ledgers else []
        states: dict[Any, Any] = dict(zip(ledgers, read, strict=True))
        found = []
        for member in self._current().leaves:
            if isinstance(member, Metric) and member in states:
                found += member._report(states[member])
            else:
                found += member.get_name_value() if local else member.get_global_name_value()
        return [name for name, _ in found], [value for _, value in found]

    def invalid_counts(self, *, local: bool = False) -> dict[str, int]:
        """How many rows each member set aside, keyed by "name/cause"."""
        return {
            f"{member.name}/{cause}": count
            for member in self._current().leaves
            for cause, count in member.invalid_counts(local=local).items()
        }

    def get_config(self) -> dict[str, Any]:
        members = [member.get_config() for member in self.metrics]
        return {**super().get_config(), "metrics": members, "on_invalid": None}

    def _names(self) -> list[str]:
        return [name for member in self.metrics for name in member._names()]

    def init(self) -> tuple[Any, ...]:
        return tuple(member.init() for member in self._current().leaves)

    def accumulate(
        self,
        state: Any,
        labels: Any,
        preds: Any,
        mask: Any = None,
        weight: Any = None,
        group: Any = None,
    ) -> tuple[Any, ...]:
        members, fields = self._current(), (labels, preds, mask, weight, group)
        parts = self._parts(state)
        if members.feed is None or members.others:
            return tuple(member.accumulate(part, *fields) for member, part in parts)
        return tuple(members.feed.accumulate(state, *fields))

    def merge(self, a: Any, b: Any) -> tuple[Any, ...]:
        both = zip(self._parts(a), self._parts(b), strict=True)
        return tuple(member.merge(x, y) for (member, x), (_, y) in both)

    def all_reduce(self, state: Any, axis_name: Hashable) -> tuple[Any, ...]:
        return tuple(member.all_reduce(part, axis_name) for member, part in self._parts(state))

    def compute(self, state: Any) -> dict[str, Any]:
        return {
            k: v for member, part in self._parts(state) for k, v in member.compute(part).items()
        }

    def merge_state(self, state: Any) -> None:
        parts = self._parts(state)
        for member, part in parts:
            if not isinstance(member, Metric):
                member._refuse_pure()
            member._concrete(part)
        with self._together():
            for member, part in parts:
                member.merge_state(part)

    def _parts(self, state: Any) -> list[tuple[EvalMetric, Any]]:
        leaves = self._current().leaves
        if not isinstance(state, tuple | list) or len(state) != len(leaves):
            raise TypeError(f"expected a state of the composite of {self._names()}, from init()")
        return list(zip(leaves, state, strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_members"}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        self._members = _Members(self.metrics)

    def _built(self) -> None:
        self._arguments.pop("metrics", None)


class _Members:
    """A composite's members with nested composites opened, and how to reach them."""

    def __init__(self, metrics: Sequence[EvalMetric]) -> None:
        names = collections.Counter(name for member in metrics for name in member._names())
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two members are named {repeated[0]!r}; give one another name=")
        self._metrics = list(metrics)
        self._inner = {m: m._current() for m in metrics if type(m) is CompositeEvalMetric}
        inner: Mapping[Any, _Members] = self._inner
        self.leaves: list[EvalMetric] = [
            leaf for m in metrics for leaf in (inner[m].leaves if m in inner else [m])
        ]
        ledger.share_lock(list(self.ledgers().values()))
        fed = self.ledgers("update")
        self.feed = Feed(list(fed.values())) if fed else None
        self.others = [member for member in self.leaves if member not in fed]

    def is_of(self, metrics: Sequence[EvalMetric]) -> bool:
        return metrics == self._metrics and (
            not self._inner or all(m._current() is seen for m, seen in self._inner.items())
        )

    def ledgers(self, *methods: str) -> dict[EvalMetric, ledger.Ledger]:
        """Those of the compiled members that don't override these methods."""
        return {
            m: m._ledger for m in self.leaves if isinstance(m, Metric) and _inherits(m, *methods)
        }

    def prepare(self, *fields: Any) -> list[Callable[[], None]]:
        """The calls that add a batch. Those that may still refuse it come first."""
        last = [] if self.feed is None else [self.feed.prepare(*fields)]
        return [*(plain.prepare(member, *fields) for member in self.others), *last]


def _inherits(member: EvalMetric, *methods: str) -> bool:
    return isinstance(member, Metric) and all(
        getattr(type(member), name) is getattr(Metric, name) for name in methods
    )


def _nested(metric: EvalMetric) -> list[EvalMetric]:
    members = metric.metrics if isinstance(metric, CompositeEvalMetric) else []
    return [metric, *(each for member in members for each in _nested(member))]


def _extras(mask: Any = None, weight: Any = None, group: Any = None) -> tuple[Any, Any, Any]:
    return mask, weight, group

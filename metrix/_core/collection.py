"""A composite whose members read inputs by name, for all that a training step measures."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from metrix._core import plain
from metrix._core.base import EvalMetric
from metrix._core.binding import Keywords
from metrix._core.checkpoints.contents import Holder
from metrix._core.composite import CompositeEvalMetric
from metrix._core.metric import Metric
from metrix._core.registry import MetricLike, built_in
from metrix._engine.convert import FIELDS
from metrix._engine.dispatcher import Dispatcher
from metrix._engine.functional import PureState, StateFormat
from metrix._util.typing import ArrayLike
from metrix.inputs._layout import MisfitError


class _Plan(NamedTuple):
    """How one set of keywords reaches the members."""

    dispatcher: Dispatcher | None
    others: list[tuple[EvalMetric, Keywords]]


@built_in()
class Collection(CompositeEvalMetric):
    """Metrics of a whole step, which one call updates from inputs that have names.

    A member reads `labels` and `preds`, or if it is a metric of plain values, the input of its own
    name. `EvalMetric.on` names other inputs. A `mask`, `weight`, `group` or `cluster` reaches every
    member that has rows; a scalar takes only those that `on` names.

    >>> import metrix
    >>> metrics = Collection(
    ...     loss=metrix.Mean(),
    ...     accuracy=metrix.Accuracy(),
    ...     depth=metrix.MAE().on(labels="depth", preds="guess", mask=None),
    ...     errors=metrix.derived(lambda accuracy: 1 - accuracy),
    ... )
    >>> metrics.update([0, 1, 1], [0, 0, 7], mask=[1, 1, 0], loss=0.25, depth=[2.0], guess=[3.5])
    >>> metrics.result()
    {'loss': 0.25, 'accuracy': 0.5, 'depth': 1.5, 'errors': 0.5}

    Args:
        members: members whose names are no Python identifiers, such as "val/loss".
        **named: the members, in any form that `create` takes. Each is named by its key.

    Raises:
        TypeError: if a member is itself a composite.
        ValueError: if one metric is given under two keys.
    """

    def __init__(
        self, members: Mapping[str, MetricLike] | None = None, /, **named: MetricLike
    ) -> None:
        if not isinstance(members, Mapping | None):
            raise TypeError(f"members are named, as in Collection(loss=Mean()); got {members!r}")
        given = [(k, self._as_member(m)) for k, m in [*(members or {}).items(), *named.items()]]
        keys: dict[int, str] = {}
        for key, member in given:
            _check_member(key, member, keys.setdefault(id(member), member._collection_key or key))
        with contextlib.ExitStack() as undo:
            for key, member in given:
                undo.callback(_rename, member, member._collection_key, member.name)
                _rename(member, key, key if isinstance(member.name, str) else member.name)
            super().__init__([member for _, member in given], "collection")
            undo.pop_all()

    def add(self, metric: MetricLike) -> None:
        """Add a member, in any form that `create` takes. Its name is its key."""
        member = self._as_member(metric)
        key = member.name if isinstance(member.name, str) else member.name[0]
        _check_member(key, member, key)
        super().add(member)
        member._collection_key = key

    def _built(self) -> None:
        self._arguments.clear()

    def _holders(self) -> list[Holder]:
        """Members are often of one kind, so only their keys keep them from being mixed up."""
        holders = super()._holders()
        for holder, member in zip(holders, self._current().with_rows, strict=True):
            holder.kind = f"{_key_of(member)}={holder.kind}"
        return holders

    def _with_members(self, change: Callable[[EvalMetric], EvalMetric]) -> Self:
        return type(self)({_key_of(member): change(member) for member in self.metrics})

    def get_config(self) -> dict[str, Any]:
        members = {_key_of(member): member.get_config() for member in self.metrics}
        return {"metric": type(self).__name__, "members": members, **self._around}

    @classmethod
    def _from_config(cls, config: dict[str, Any], *args: object) -> Self:
        collection = cls(**config["members"])
        collection._wrappers = tuple(config.get("wrappers", ()))
        return collection

    def update(
        self,
        labels: ArrayLike = None,
        preds: ArrayLike = None,
        mask: ArrayLike = None,
        weight: ArrayLike = None,
        group: ArrayLike = None,
        cluster: ArrayLike = None,
        **inputs: ArrayLike,
    ) -> None:
        """Add a step's inputs to every member, in one compiled call. See `Metric.update`.

        Raises:
            TypeError: if an input is missing, or no member reads one. Nothing has changed then.
            ValueError: if the shapes don't fit. The message names the member and its inputs.
        """
        given = _given(labels, preds, mask, weight, group, cluster, inputs)
        dispatcher, others = self._plan(given, is_pure=False)
        if dispatcher and not others:
            dispatcher.update(tuple(given.values()))
        else:
            routes = [dispatcher.route_for(tuple(given.values()))] if dispatcher else []
            batches = [[given[key] if key else None for key in keys] for _, keys in others]
            calls = [
                plain.prepare(m, *batch) for (m, _), batch in zip(others, batches, strict=True)
            ]
            self._add(calls, routes)

    def update_dict(
        self, labels: Mapping[str, ArrayLike], preds: Mapping[str, ArrayLike], **extras: ArrayLike
    ) -> None:
        """`update` with the entries of both dicts as keywords."""
        self.update(**labels, **preds, **extras)

    def accumulate(  # type: ignore[override]
        self,
        state: PureState,
        /,
        labels: ArrayLike = None,
        preds: ArrayLike = None,
        mask: ArrayLike = None,
        weight: ArrayLike = None,
        group: ArrayLike = None,
        cluster: ArrayLike = None,
        **inputs: ArrayLike,
    ) -> PureState:
        """`state` with a step's inputs added, as a pure function. The keywords are `update`'s."""
        given = _given(labels, preds, mask, weight, group, cluster, inputs)
        form = self._compiled()[2]
        dispatcher = self._plan(given, is_pure=True).dispatcher
        assert dispatcher is not None
        return form.wrap(dispatcher.accumulate(form.unwrap(state), tuple(given.values())))

    def _compiled(self) -> tuple[Sequence[Metric], Dispatcher, StateFormat]:
        return self._current().pure

    def _plan(self, given: Mapping[str, ArrayLike], *, is_pure: bool) -> _Plan:
        members = self._current()
        has_shared = not given.keys().isdisjoint(FIELDS[2:])
        scalars = tuple(key for key, x in given.items() if _is_scalar(x)) if has_shared else ()
        signature = tuple(given), scalars, is_pure
        if signature not in members.plans:
            keys = {id(m): m._binding().keywords(given, scalars) for m in members.with_rows}
            for member in members.with_rows:
                member._check_read(*keys[id(member)][-2:])
            read = sorted({key for each in keys.values() for key in each if key})
            if unread := [key for key in given if key not in read]:
                raise TypeError(
                    f"no member reads {unread[0]}=; they read {', '.join(read)}"
                    ". Leave it out, or name it in a member's .on()"
                )
            compiled, others = (members.pure[0], []) if is_pure else members.sorted_by("update")
            dispatcher = _dispatcher([(m, keys[id(m)]) for m in compiled], list(given))
            members.plans[signature] = _Plan(dispatcher, [(m, keys[id(m)]) for m in others])
        plan: _Plan = members.plans[signature]
        return plan


def _check_member(key: object, member: EvalMetric, earlier_key: str) -> None:
    if not isinstance(key, str):
        raise TypeError(f"a member's name must be a string; got {key!r}")
    if isinstance(member, CompositeEvalMetric):
        raise TypeError(f"{key} is a composite; give each of its members a key of its own")
    if earlier_key != key:
        raise ValueError(
            f"{key} is the metric that is already named {earlier_key}, and would count the rows of "
            "both; pass its .clone()"
        )


def _rename(member: EvalMetric, key: str | None, name: str) -> None:
    member._collection_key, member.name = key, name


def _key_of(member: EvalMetric) -> str:
    return member._collection_key or member.name


def _given(*arguments: ArrayLike) -> dict[str, ArrayLike]:
    *fields, inputs = arguments
    every = (*zip(FIELDS, fields, strict=True), *inputs.items())
    return {key: x for key, x in every if x is not None}


def _is_scalar(x: ArrayLike) -> bool:
    return np.isscalar(x) or getattr(x, "shape", None) == ()


def _dispatcher(members: Sequence[tuple[Metric, Keywords]], names: list[str]) -> Dispatcher | None:
    def explain(member: Metric, keys: Keywords, error: ValueError) -> tuple[str, str]:
        read = ", ".join(f"{key}=" for key in keys if key)
        field = error.field if isinstance(error, MisfitError) else None
        remedy = f". If it is not meant for {member.name}, use .on({field}=None)" if field else ""
        return f"{member.name}, which reads {read}", remedy

    stores = [member._store for member, _ in members]
    positions = [tuple(names.index(key) if key else None for key in keys) for _, keys in members]
    explainers = [functools.partial(explain, *each) for each in members]
    return Dispatcher(stores, explainers, names, positions) if members else None

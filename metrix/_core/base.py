"""The protocol of all metrics, and the base of those written in MXNet's style."""

import copy
import functools
import inspect
import math
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self, TypeAlias, TypedDict, Unpack, cast

import numpy as np

from metrix._core import arguments, code, results, subclassing, totals
from metrix._core.binding import Binding
from metrix._core.binding import Names as Names
from metrix._core.checkpoints.attributes import AttributeHolder
from metrix._core.checkpoints.contents import Holder
from metrix._core.checkpoints.state_dict import as_state_dict, restore_state_dict
from metrix._core.settings import NAMES
from metrix._core.totals import Total, WideTotal
from metrix._engine.functional import PureState
from metrix._engine.store import SharedLock
from metrix._statistics.estimates import Estimate, Scale
from metrix._statistics.intervals import ends
from metrix._util.typing import ArrayLike, Value

# A name and a value, or for a metric with several values, a list of each.
Reading: TypeAlias = tuple[Any, Any]


class ExtraKeys(TypedDict, total=False):
    """See `EvalMetric.on`."""

    mask: str | None
    weight: str | None
    group: str | None
    cluster: str | None


class EvalMetric:
    """A value over the current window, and one over everything since `reset()`.

    Subclass it to write a metric in NumPy: override `update`, and add to `self.sum_metric` and
    `self.num_inst`. The value is their ratio, and the global value follows by itself. For a metric
    that is compiled, runs on devices and works inside `jit`, subclass `Metric`.

    A subclass may override any method and keep attributes of its own. Where the window or the
    global value would be wrong, it gets a `TypeError` that says what to change. The simplest way to
    have windows is to keep everything in `sum_metric` and `num_inst`, which may be arrays.

    - If it overrides `get`, then `get_global`, composites, `score` and `compare` use that formula
      too, and `PerGroup` and `Bootstrap` refuse it. If that reverses the direction, as an error
      rate does, it must set `higher_is_better` to get a verdict.
    - If its `get` reads counters of its own, which `reset` clears, `reset_local` raises. If its own
      `reset_local` clears them, `get_global` raises, unless that is overridden too. If it sets
      `sum_metric` from them, `update` raises after a `reset_local`.
    - If it holds a `Lock`, `RLock` or `Condition`, copies and pickles get a new one.
    - If its `update` raises, its totals are restored, and so are attributes that were assigned to.
      A signal handler that runs inside `update` sees whatever that has done so far, so raise from
      the handler, and save where the exception is caught.

    >>> class Longest(EvalMetric):
    ...     def update(self, labels, preds):
    ...         self.sum_metric += max(map(len, preds))
    ...         self.num_inst += 1
    >>> metric = Longest("longest")
    >>> metric.update(None, ["a", "abc"])
    >>> metric.reset_local()
    >>> metric.update(None, ["a"])
    >>> metric.get(), metric.get_global()
    (('longest', 1.0), ('longest', 2.0))

    Args:
        name: what the value is called.
        output_names: the predictions that `update_dict` picks; by default all.
        label_names: the labels that `update_dict` picks; by default all.
        has_global_stats: whether `update` also adds to `global_sum_metric` and `global_num_inst`.
        **kwargs: entries for `get_config`.

    Raises:
        TypeError: if `output_names` or `label_names` is not a list of strings.
    """

    higher_is_better: bool | None = None
    # The least and the greatest value, which intervals need in order to allow for harm unseen.
    value_range: tuple[float, float] = (-math.inf, math.inf)
    sum_metric: Total = 0.0
    num_inst: Total = 0

    # The nearest of `EvalMetric`, `Metric` and `CompositeEvalMetric` among the class's bases.
    _base: ClassVar[type["EvalMetric"]]
    # The attributes that belong to this very object, and never to a copy of it.
    _not_copied: ClassVar[tuple[str, ...]] = ("_metrix_lock",)
    # The arguments that only allow input which is otherwise refused. States merge across them.
    _not_in_state: ClassVar[tuple[str, ...]] = ()
    # Subclasses don't inherit this; see `arguments.is_built_in`.
    _is_built_in = True
    _has_global_stats = False
    # With `value_range`, these make up its `Scale`.
    _broken_value: float | None = None
    _is_continuous = False
    # Whether the value is worked out from other members' values, and not from rows.
    _is_derived = False
    # Those members, by the names of their values.
    _sources: Mapping[str, "EvalMetric"] = types.MappingProxyType({})
    # Its key in a `Collection`, and the inputs that `on` named as its mask, weight or group.
    _collection_key: str | None = None
    _extra_keys: Mapping[str, str | None] = types.MappingProxyType({})
    # The totals of the windows before this one.
    _closed: tuple[Total, Total] | None = None
    # The parts of the window's totals and of the global ones that `sync` gave every process.
    _shared: tuple[Total, Total, Total, Total] = (0, 0, 0, 0)
    _arguments: dict[str, Any]
    # Subclasses often have a `_lock` of their own.
    _metrix_lock: SharedLock

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        metric = super().__new__(cls)
        vars(metric)["_metrix_lock"] = SharedLock()
        return metric

    def __init_subclass__(cls, *, _is_base: bool = False, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if _is_base:
            cls._base = cls
        if "__init__" in vars(cls):
            cls.__init__ = arguments.recorded(vars(cls)["__init__"])  # type: ignore[method-assign]
        wrappers = _WRAPPERS if cls._base is EvalMetric else {"reset": subclassing.noting_cleared}
        for name, wrap in wrappers.items():
            owner = next(each for each in cls.__mro__ if name in vars(each))
            if owner is cls or not issubclass(owner, EvalMetric):  # A mixin's is not wrapped yet.
                setattr(cls, name, wrap(vars(owner)[name]))

    @arguments.recorded
    def __init__(
        self,
        name: str,
        output_names: Names = None,
        label_names: Names = None,
        *,
        has_global_stats: bool = False,
        **kwargs: object,
    ) -> None:
        self.name = str(name)
        self.output_names = _name_list("output_names", output_names)
        self.label_names = _name_list("label_names", label_names)
        if has_global_stats:
            self._has_global_stats = True
        self._arguments.update(kwargs)
        self.reset()

    def _built(self) -> None:
        """Called once the outermost `__init__` has returned."""

    def update(self, labels: ArrayLike, preds: ArrayLike) -> None:
        """Add a batch to the window, and so to the global value."""
        raise NotImplementedError(f"{type(self).__name__} must override update(labels, preds)")

    def update_dict(
        self, labels: Mapping[str, ArrayLike], preds: Mapping[str, ArrayLike], **extras: ArrayLike
    ) -> None:
        """`update` with two lists: the entries that `label_names` and `output_names` pick.

        Without `output_names`, a metric of plain values picks the entry of its own name, if there
        is one. Otherwise all entries are picked. `extras` are `update`'s keywords.
        """
        picked, outputs = self._binding().entries(labels, preds)
        self.update(list(picked.values()) or None, list(outputs.values()), **extras)

    def _binding(self) -> Binding:
        # What a metric in plain Python makes of labels is not known, so it gets any.
        reads = {"labels": True, "group": self._reads_groups, "cluster": self._reads_clusters}
        names = self.label_names, self.output_names
        return Binding(self.name, self._collection_key, *names, self._extra_keys, reads)

    def on(
        self,
        *,
        labels: str | None = None,
        preds: str | None = None,
        values: str | None = None,
        **extras: Unpack[ExtraKeys],
    ) -> Self:
        """An empty copy that reads other inputs of a `Collection`, which has an example.

        Args:
            labels: the keyword of its labels.
            preds: the keyword of its predictions.
            values: the same, for a metric of plain values.
            **extras: the keywords of its `mask`, `weight`, `group` or `cluster`. With None it takes
                none, even if the other members share one.

        Raises:
            TypeError: if an argument is unknown or no string, or this is a composite.
        """
        if self._opens(True):
            raise TypeError("a composite has no inputs of its own; call .on() on each member")
        if unknown := extras.keys() - ExtraKeys.__annotations__.keys():
            raise TypeError(
                f"on() takes labels, preds, values, mask, weight, group and cluster; not {unknown}"
            )
        if preds and values:
            raise TypeError("preds and values are two words for one input; give on() only one")
        for key in (labels, preds, values, *extras.values()):
            if not isinstance(key, str | None):
                raise TypeError(f'on() takes names of inputs, such as "depth"; got {type(key)}')
        twin, output = self.clone(), preds or values
        twin.label_names = [labels] if labels else twin.label_names
        twin.output_names = [output] if output else twin.output_names
        if extras:
            twin._extra_keys = {**twin._extra_keys, **cast(dict[str, str | None], extras)}
        return twin

    def clone(self) -> Self:
        """A metric with the same settings that has seen no rows."""
        twin = copy.deepcopy(self)
        twin.reset()
        vars(twin).pop("_collection_key", None)
        return twin

    def _exact(self) -> Self:
        """This metric, or if it estimates its value, an empty one that keeps its rows instead."""
        return self

    def result(self, *, local: bool = False, prefix: str = "") -> dict[str, float]:
        """`{name: number}` since `reset()`, ready for a logger.

        A value for each class, group or output is spread over names such as "f1/cat". A matrix is
        left out.

        Args:
            local: whether to read the window instead.
            prefix: what each name begins with, such as "val/".
        """
        return self._flat(self.get_name_value() if local else self.get_global_name_value(), prefix)

    def _flat(
        self, found: Iterable[tuple[str, Value]], prefix: str = "", most_axes: float = 1
    ) -> dict[str, float]:
        found = [(name, value) for name, value in found if np.ndim(value) <= most_axes]
        members = self._leaf_metrics()
        owners = {str(each.name): each for each in members}
        owners |= {name: each for each in members for name in each._value_names()}

        def entry_names(name: str) -> Sequence[str] | None:
            owner = owners.get(name) or owners.get(name.rpartition("/")[0])
            return owner._entry_names(name) if owner else None

        return {prefix + name: value for name, value in results.flat(found, entry_names).items()}

    def _intervals(
        self, level: float, local: bool, prefix: str, most_axes: float = 1
    ) -> dict[str, tuple[float, float]]:
        found = [(name, ends(each, level)) for name, each in self._estimates(local=local).items()]
        sides = ([(name, x[side]) for name, x in found] for side in (0, 1))
        low, high = (self._flat(each, prefix, most_axes) for each in sides)
        return {name: (low[name], high[name]) for name in low}

    def _estimates(self, *, local: bool) -> dict[str, Estimate]:
        """Each value by name, with what its interval needs."""
        raise TypeError(f"{self.name} keeps no folds, so it has no interval; use metrix.Bootstrap")

    def _scale(self, suffix: str = "") -> Scale:
        """What is declared of a value. A subclass may report another one than its base does."""
        if arguments.is_built_in(self):
            return Scale(*self.value_range, self._broken_value, self._is_continuous)
        is_declared = "value_range" in code.class_attributes(type(self)) | vars(self)
        return Scale(*self.value_range) if is_declared else Scale(is_continuous=self._is_continuous)

    def _entry_names(self, name: str) -> Sequence[str] | None:
        """What the entries of one of its values stand for, if that is a vector."""
        return None

    def _join(self, members: Sequence["EvalMetric"]) -> None:
        """Called with all members of a composite that this metric is in."""

    def _derive(self, values: Mapping[str, Value]) -> list[tuple[str, Any]]:
        """A derived member's value, from those of the others."""
        raise NotImplementedError

    @subclassing.clearing_epoch
    def reset(self) -> None:
        """Clear the window and the global value."""
        self.sum_metric, self.num_inst = WideTotal(), 0
        self._global = [WideTotal(), 0]

    @subclassing.closing_window
    def reset_local(self) -> None:
        """Clear the window. The global value stays."""
        self.sum_metric, self.num_inst = map(totals.zeros_like, (self.sum_metric, self.num_inst))

    @subclassing.locked
    def get(self) -> Reading:
        """`(name, value)` over the window; for several values, a list of each."""
        value = self.sum_metric / self.num_inst if self.num_inst else math.nan
        return self.name, float(value) if hasattr(value, "shape") and value.shape == () else value

    @subclassing.locked
    def get_global(self) -> Reading:
        """As `get`, over everything since `reset()`."""
        # As in MXNet, such a subclass applies its own formula to the plain ratio.
        is_plain = self._has_global_stats and subclassing.overrides(self, "get_global")
        name, value = (EvalMetric if is_plain else type(self)).get(self._epoch_as_window())
        return name, value

    def _epoch_as_window(self) -> Self:
        """A copy whose window is the whole epoch, which a subclass's own `get` can then read."""
        subclassing.check_epoch(self)
        whole = self._shallow_copy()
        whole.sum_metric, whole.num_inst = self.global_sum_metric, self.global_num_inst
        return whole

    def get_name_value(self) -> list[tuple[str, Any]]:
        """A list of `(name, value)` over the window."""
        return pairs(*self.get())

    def get_global_name_value(self) -> list[tuple[str, Any]]:
        """A list of `(name, value)` over everything since `reset()`."""
        is_own = subclassing.overrides(self, "get_name_value") and not self._opens(True)
        if is_own and not subclassing.overrides(self, "get_global"):
            return type(self).get_name_value(self._epoch_as_window())
        return pairs(*self.get_global())

    def get_name_values(self) -> list[tuple[str, Any]]:
        """The same as `get_name_value`."""
        return self.get_name_value()

    def get_global_name_values(self) -> list[tuple[str, Any]]:
        """The same as `get_global_name_value`."""
        return self.get_global_name_value()

    @property
    def global_sum_metric(self) -> Total:
        """`sum_metric` over everything since `reset()`."""
        return self._global_totals()[0]

    @global_sum_metric.setter
    def global_sum_metric(self, value: Total) -> None:
        self._global = [value, vars(self).get("_global", [0.0, 0])[1]]

    @property
    def global_num_inst(self) -> Total:
        """`num_inst` over everything since `reset()`."""
        return self._global_totals()[1]

    @global_num_inst.setter
    def global_num_inst(self, value: Total) -> None:
        self._global = [vars(self).get("_global", [0.0, 0])[0], value]

    def _global_totals(self) -> Sequence[Total]:
        own: Sequence[Total] = vars(self).get("_global", [0.0, 0])
        return own if self._has_global_stats else self._totals_since_reset()

    def _totals_since_reset(self) -> tuple[Total, Total]:
        total, count = totals.copied([self.sum_metric, self.num_inst])
        if self._closed is None:
            return total, count
        return totals.plus(self._closed[0], total), totals.plus(self._closed[1], count)

    def invalid_counts(self, *, local: bool = False) -> dict[str, int]:
        """How many rows were set aside for each cause since `reset()`, or in this window.

        - `bad_label`, `bad_class_id`, `bad_group`: out of range or not whole.
        - `bad_probability`: outside [0, 1].
        - `bad_prediction`: a box of negative size, a missing string, or a number that the metric
          cannot take.
        - `bad_weight`: negative or not finite.
        - `non_finite_label`: in regression.
        - `nan_prediction`: the one cause for which reading warns and gives NaN, in place of
          raising.
        """
        return {}

    def get_config(self) -> dict[str, Any]:
        """The class's name and every argument, from which `create` makes a fresh metric."""
        given = {name: _plain(value) for name, value in self._arguments.items()}
        if "metric" in given:
            given["wrapped"] = given.pop("metric")
        names = {"output_names": self.output_names, "label_names": self.label_names}
        extras = {"extra_keys": dict(self._extra_keys)} if self._extra_keys else {}
        return {"metric": type(self).__name__, **given, "name": self.name, **names, **extras}

    @classmethod
    def _from_config(cls, config: dict[str, Any], *args: Any) -> Self:
        """The inverse of `get_config`, given all but the class's name."""
        if "wrapped" in config:  # The key "metric" is taken, so an inner metric goes by this one.
            config["metric"] = config.pop("wrapped")
        # Every config has the three names, but a subclass's constructor need not take them.
        taken = arguments.keywords(cls.__init__)
        taken = (*NAMES, "ignore_label") if taken is None else taken
        later = {name: config.pop(name) for name in NAMES if name in config and name not in taken}
        if "ignore_label" not in taken and config.get("ignore_label", 0) is None:
            del config["ignore_label"]  # Stored configs may have it for a metric that takes none.
        if "extra_keys" in config:
            later["_extra_keys"] = dict(config.pop("extra_keys"))
        metric = cls(*args, **config)
        if not isinstance(later.get("name", ""), str | list | tuple):
            raise TypeError(f"name must be a string; got {later['name']!r}")
        vars(metric).update(later)
        return metric

    def state_dict(self) -> dict[str, Any]:
        """The window and the epoch as a versioned dict of NumPy arrays, for Orbax and the like."""
        return as_state_dict(self._holders())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the window and the epoch with what `state_dict` gave for an equal metric.

        Raises:
            CheckpointError: if it is damaged or of another metric. Nothing has changed then.
        """
        restore_state_dict(self._holders(), state_dict)

    def init(self) -> PureState:
        """An empty state: a pytree to carry through `jit`, `scan`, `vmap` or `shard_map`."""
        self._refuse_pure()

    def accumulate(
        self,
        state: PureState,
        labels: ArrayLike,
        preds: ArrayLike,
        mask: ArrayLike = None,
        weight: ArrayLike = None,
        group: ArrayLike = None,
        cluster: ArrayLike = None,
    ) -> PureState:
        """`state` with a batch added, as a pure function. The arguments are `update`'s."""
        self._refuse_pure()

    def merge(self, a: PureState, b: PureState) -> PureState:
        """The state of both states' rows."""
        self._refuse_pure()

    def all_reduce(self, state: PureState, axis_name: Hashable) -> PureState:
        """Inside `shard_map` or `pmap`, the merger of the states along a mapped axis."""
        self._refuse_pure()

    def compute(self, state: PureState) -> dict[str, Any]:
        """`{name: value}` of a state, worked out on the host in float64."""
        self._refuse_pure()

    def merge_state(self, state: PureState) -> None:
        """Add a state to the window, and so to the global value."""
        self._refuse_pure()

    def _refuse_pure(self) -> NoReturn:
        raise TypeError(f"{self.name} works only through update(): {self._why_impure()}")

    def _why_impure(self) -> str | None:
        """Why the metric has no state to carry through `jit`, or None if it has one."""
        return (
            "it runs Python code on the host and has no state of a fixed shape; for one that has, "
            "use metrix.from_function or subclass metrix.Metric"
        )

    @property
    def _reads_groups(self) -> bool:
        parameters = inspect.signature(self.update).parameters.values()
        return any(each.name == "group" or each.kind is each.VAR_KEYWORD for each in parameters)

    @property
    def _reads_clusters(self) -> bool:
        return False

    def _check_read(self, group: ArrayLike, cluster: ArrayLike) -> None:
        if cluster is not None and not self._reads_clusters:
            raise TypeError(
                f"nothing in {self.name} reads cluster=, which only bears on intervals; leave it "
                "out, or use metrix.Bootstrap(metric)"
            )
        if group is not None and not self._reads_groups:
            raise TypeError(
                f"nothing in {self.name} reads group=; leave it out, or for a value for each "
                "group, use metrix.PerGroup(metric, num_groups)"
            )

    def _value_names(self) -> list[str]:
        name: object = self.name  # Subclasses with several values make it a list.
        return list(name) if isinstance(name, list | tuple) else [self.name]

    def _walk(self, *, opens_subclasses: bool = True) -> Iterator["EvalMetric"]:
        """This metric and, depth first, those inside it.

        A composite's subclass that updates or reads in its own way can be left closed.
        """
        yield self

    def _leaf_metrics(self, *, opens_subclasses: bool = True) -> list["EvalMetric"]:
        """The metrics in `_walk` that were not opened."""
        walked = self._walk(opens_subclasses=opens_subclasses)
        return [each for each in walked if not each._opens(opens_subclasses)]

    def _opens(self, opens_subclasses: bool) -> bool:
        return False

    def _holders(self) -> list[Holder]:
        """What a checkpoint needs of each metric in here that holds rows."""
        return [each._holder() for each in self._leaf_metrics() if not each._is_derived]

    def _holder(self) -> Holder:
        return AttributeHolder(self)

    def _held(self) -> Any:
        """A copy of what this metric has counted, for `_restore_held`."""
        held = subclassing.snapshot(self)
        return {
            k: v for k, v in held.items() if k in totals.ATTRIBUTES or isinstance(v, int | float)
        }

    def _restore_held(self, held: Any) -> None:
        vars(self).update(held)

    def _take_rows_of(self, other: Self) -> None:
        """Merge in the window and the epoch of an equal metric."""
        names = "sum_metric", "num_inst", "global_sum_metric", "global_num_inst"
        sums = [totals.plus(getattr(self, name), getattr(other, name)) for name in names]
        closed = [each._closed for each in (self, other) if each._closed is not None]
        self._closed = tuple(totals.plus(*map(list, closed))) if closed[1:] else (*closed, None)[0]
        self.sum_metric, self.num_inst, self.global_sum_metric, self.global_num_inst = sums

    def _state_arguments(self) -> dict[str, object]:
        return {k: v for k, v in self._arguments.items() if k not in self._not_in_state}

    def _fixed_attributes(self) -> dict[str, object]:
        """The constants of a user's class that are compiled into the metric."""
        return {}

    def _settings(self) -> dict[str, Any]:
        """The attributes that a copy takes over."""
        return {name: value for name, value in vars(self).items() if name not in self._not_copied}

    def _shallow_copy(self) -> Self:
        """A copy to read from, made without any of a subclass's own code."""
        twin = EvalMetric.__new__(type(self))
        vars(twin).update(self._settings())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        with self._metrix_lock.lock:
            saved = subclassing.snapshot(self)
        return subclassing.without_locks({k: saved[k] for k in saved if k not in self._not_copied})

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(subclassing.with_new_locks(saved))

    def __str__(self) -> str:
        return f"EvalMetric: {dict(self.get_name_value())}"

    def __repr__(self) -> str:
        read = functools.partial(EvalMetric.result, self)  # A subclass may have its own `result`.
        values, bad_rows = results.quietly(read), results.quietly(self.invalid_counts)
        return results.as_text(type(self).__name__, self.name, values, is_faulty=bool(bad_rows))

    def _repr_html_(self) -> str:
        reads = (functools.partial(EvalMetric.result, self, local=each) for each in (True, False))
        return results.as_html(type(self).__name__, *map(results.quietly, reads))


EvalMetric._base = EvalMetric
_WRAPPERS = {
    "update": subclassing.checking_update,
    "get": subclassing.locked,
    "reset": subclassing.clearing_epoch,
    "reset_local": subclassing.closing_window,
}


def leaves(metric: object, *, opens_subclasses: bool = True) -> list[EvalMetric]:
    """The metrics that hold rows, through any composites around them."""
    if not isinstance(metric, EvalMetric):
        raise TypeError(f"expected a metric; got {type(metric).__name__}")
    return metric._leaf_metrics(opens_subclasses=opens_subclasses)


def pairs(names: str | Sequence[str], values: Any) -> list[tuple[str, Any]]:
    """What `get` returns, as a list of `(name, value)`."""
    return [(names, values)] if isinstance(names, str) else list(zip(names, values, strict=True))


def _name_list(option: str, names: object) -> list[str] | None:
    if names is None:
        return None
    listed = [names] if isinstance(names, str) else names
    if not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        raise TypeError(f"{option} must be a list of strings or None; got {names!r}")
    return list(listed)


def _plain(value: object) -> object:
    if isinstance(value, EvalMetric):
        return value.get_config()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

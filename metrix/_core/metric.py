"""The base of compiled metrics: three pure functions, and the whole protocol built on them."""

import abc
import functools
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypedDict

import jax
import numpy as np

from metrix._core import arguments, code, results, subclassing
from metrix._core.base import EvalMetric, Names, Reading
from metrix._core.binding import Binding
from metrix._core.checkpoints.contents import Holder, StateHolder
from metrix._core.settings import OnInvalid, SharedSettings
from metrix._core.totals import Total
from metrix._engine import store
from metrix._engine.dispatcher import Dispatcher, Explainer
from metrix._engine.functional import PureState, StateFormat
from metrix._engine.state import MetricSpec, Packed, State
from metrix._engine.store import WINDOW, Holdings, StateStore
from metrix._kernels import limbs
from metrix._statistics.support import Support
from metrix._util import checks
from metrix._util.typing import ArrayLike, PyTree, Value
from metrix.accumulators import Average, Count, Sum
from metrix.accumulators._kept import kept_in
from metrix.inputs import _causes
from metrix.inputs._base import Inputs
from metrix.inputs._class_names import ClassNames
from metrix.inputs._filter import RowFilter

Named: TypeAlias = list[tuple[str, Any]]


class WrapperOptions(TypedDict, total=False):
    """What a metric takes that leaves `ignore_label` to the one inside it. See `Metric`."""

    name: str | None
    output_names: Names
    label_names: Names
    on_invalid: OnInvalid


class Options(WrapperOptions, total=False):
    ignore_label: float | None


class Pure(EvalMetric, _is_base=True):
    """The pure functions over a state, written once for a metric and for a composite of them."""

    def _compiled(self) -> tuple[Sequence["Metric"], Dispatcher, StateFormat]:
        """The metrics behind the state. Raises `TypeError` if any cannot have one."""
        raise NotImplementedError

    def init(self) -> PureState:
        return self._compiled()[2].init()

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
        _, dispatcher, form = self._compiled()
        self._check_read(group, cluster)
        batch = labels, preds, mask, weight, group, cluster
        return form.wrap(dispatcher.accumulate(form.unwrap(state), batch))

    def merge(self, a: PureState, b: PureState) -> PureState:
        return self._compiled()[2].merge(a, b)

    def all_reduce(self, state: PureState, axis_name: Hashable) -> PureState:
        return self._compiled()[2].all_reduce(state, axis_name)

    def compute(self, state: PureState) -> dict[str, Any]:
        members, _, form = self._compiled()
        parts = zip(members, form.split(store.on_host(_concrete(form, state))), strict=True)
        views = [member._holding(member._store.spec.unpack(part)) for member, part in parts]
        found = {id(m): view.get_name_value() for m, view in zip(members, views, strict=True)}
        return dict(with_derived(self._leaf_metrics(), found))

    def merge_state(self, state: PureState) -> None:
        members, _, form = self._compiled()
        with self._metrix_lock.lock, store.Transaction() as changes:
            for member, part in zip(members, form.split(_concrete(form, state)), strict=True):
                member._store.add(part, changes)
                member._store.end_update(changes)


def spec_of(metric: "Metric") -> MetricSpec:
    """What a metric's state is like, and which rows it sees."""
    return metric._store.spec


def by_class(metric: EvalMetric) -> Explainer:
    """Errors about a batch begin with the name of the metric's class."""
    title = type(metric).__name__
    return lambda _: (title, "")


def with_derived(members: Sequence[EvalMetric], found: dict[int, Named]) -> Named:
    """All members' values in order, given those of each that has rows, under its `id`."""
    values = dict(pair for pairs in found.values() for pair in pairs)
    for member in members:
        if member._is_derived:
            found[id(member)] = member._derive(values)
            values.update(found[id(member)])
    return results.distinct([pair for member in members for pair in found[id(member)]])


@functools.lru_cache(maxsize=256)
def _compiled_names(cls: type) -> set[str]:
    methods, scopes = {"empty", "summarize"}, list(map(vars, cls.__mro__))
    read = code.names_in(scopes, methods, code.attributes_of_self)
    return (methods | read) - arguments.NOT_SETTINGS


def _concrete(form: StateFormat, state: PureState) -> Packed:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
        raise TypeError("a state is read on the host; return it from the jitted function first")
    return form.unwrap(state)


class Metric(Pure, SharedSettings, abc.ABC, _is_base=True):
    """A metric that is compiled, exact and of a fixed size.

    A subclass sets `inputs` to one of `metrix.inputs`, and defines `empty`, `summarize` and
    `finalize` on `metrix.accumulators`. Its settings are fixed once it is constructed.

    Its values are within 1e-6 of float64: relative, or absolute near zero, and for perplexity, in
    its logarithm. `update` and reading also work under `jax.debug_nans`, `debug_infs`,
    `disable_jit` and `transfer_guard`. These are the limits:

    - Counts are exact up to 2^63. A batch is summed in float64, totals carry 72 bits, and moments
      are centred.
    - 64-bit host labels, scores and regression values keep their order and their digits. Arrays
      that pass through your own `jit` are narrowed by JAX first. Weights are rounded to float32.
    - Logits along a class axis are subtracted from each other with all of their digits. Those
      differences, and the probabilities that follow from them, are float32.
    - Totals have float32's range, 1e-38 to 3e38. A finite number above it is a bad value, and one
      below it counts as 0. An error above 1.8e19 has an infinite square, and one below 1e-19 a
      square of zero. Metrics of a variance raise if it is out of that range.
    - A metric drops its compiled programs once it has 512 for JAX inputs, or 64 for host ones.

    >>> import metrix
    >>> class Worst(Metric):
    ...     inputs = metrix.inputs.Pairs()
    ...     def empty(self):
    ...         return metrix.accumulators.Extremes.empty()
    ...     def summarize(self, rows):
    ...         return metrix.accumulators.Extremes.of(abs(rows.errors), rows.weights)
    ...     def finalize(self, state):
    ...         return state.maximum
    >>> metric = Worst()
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('worst', 3.0)

    Args:
        name: what the value is called; by default `default_name`, or the class's name.
        output_names: the predictions that `update_dict` picks; by default all.
        label_names: the labels that `update_dict` picks; by default all.
        ignore_label: rows with this label are left out.
        on_invalid: what reading does after bad values. With "raise", the caller's mistakes raise
            `InvalidInputError`, and NaN predictions read NaN with a warning. With "skip", the
            value is that of the good rows. It can be changed at any time.

    Raises:
        TypeError: if an argument has the wrong type, or the subclass sets no `inputs`.
        ValueError: if an argument is out of range, or the state would take more than 512 MB.
    """

    inputs: Inputs
    default_name: str | None = None
    # A sum or a count reads zero before it has seen a row; anything else reads NaN.
    is_total: bool = False

    _not_copied = ("_metrix_lock", "_store", "_dispatcher", "_state_format")
    # The arguments that the words after the default name stand for, as in "fbeta_2_macro".
    _variant_options: tuple[str, ...] = ()
    _num_groups: int | None = None
    _group_names: ClassNames | None = None
    # The remedy for a state that is too large.
    _ways_to_shrink = "use fewer classes, groups or replicates, or a lower resolution"
    # A value that jumps as single examples come and go needs large folds.
    _most_folds = 2**20

    def __init__(
        self,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
        *,
        ignore_label: float | None = None,
        on_invalid: OnInvalid = "raise",
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string; got {name!r}")
        if not isinstance(ignore_label, numbers.Real | None):
            raise TypeError(f"ignore_label must be one number or None; got {ignore_label!r}")
        self.ignore_label = np.asarray(ignore_label).item()
        self.on_invalid = on_invalid
        self._store = self._new_store()
        name = name or self.default_name or type(self).__name__.lower()
        super().__init__(name, output_names, label_names)

    @abc.abstractmethod
    def empty(self) -> PyTree:
        """The state before any row: an accumulator, or a pytree of them."""

    @abc.abstractmethod
    def summarize(self, rows: Any) -> PyTree:
        """The state of one batch, in JAX. `rows.weights` says which rows count, and how much."""

    @abc.abstractmethod
    def finalize(self, state: PyTree) -> Value | Mapping[str, Value]:
        """The value of a state, in NumPy: a number, an array, or a dict of several by name."""

    @property
    def _shares_passes(self) -> bool:
        """Whether `summarize` returns its accumulators unread, so that their sums can wait."""
        return arguments.is_built_in(self)

    @property
    def _runs_on_numpy(self) -> bool:
        """Whether `summarize` takes NumPy arrays too. A user's is written for JAX."""
        return arguments.is_built_in(self)

    def _finalize_all(self, state: PyTree) -> dict[str, Value]:
        """Each value, under what follows the metric's name in its own."""
        found = self.finalize(state)
        return {f"/{k}": v for k, v in found.items()} if isinstance(found, Mapping) else {"": found}

    def _entry_names(self, name: str) -> Sequence[str] | None:
        return list(map(str, getattr(self.inputs, "class_names", None) or ())) or None

    def _objection(self, state: PyTree) -> str | None:
        """Why these rows cannot give a right value under these settings, and the remedy."""
        return None

    def support(self, state: PyTree) -> Value | Mapping[str, Value] | None:
        """The weight of the rows that each value rests on, laid out as `finalize` gives them.

        Override it for a value that rests on only some rows, as a class's recall does, so that its
        interval is as wide as those rows demand. None stands for all rows.
        """
        if rows := kept_in(state):
            return float(rows.read()[1].sum())
        return state.weight.value if isinstance(state, Average) else None

    def _supports(self, state: PyTree) -> dict[str, Support]:
        found = self.support(state)
        if isinstance(found, Mapping):
            return {f"/{name}": Support.of_each(rows) for name, rows in found.items()}
        return {} if found is None else {"": Support.of_each(found)}

    def _configure(self) -> None:
        """Work out what follows from the declared settings."""

    def _new_store(self) -> StateStore:
        return StateStore(self._metrix_lock)

    def _built(self) -> None:
        if "_store" not in vars(self):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__()")
        if not isinstance(getattr(self, "inputs", None), Inputs):
            raise TypeError(f"{type(self).__name__}.inputs must be set, from metrix.inputs")
        vars(self).update(self._fixed_attributes())  # The class's may change, but not these.
        row_filter = RowFilter(
            self.inputs,
            self.ignore_label,
            self._num_groups,
            self._group_names,
            self._reads_clusters,
        )
        twin, kind, settings = (
            super()._shallow_copy(),
            arguments.describe(self),
            arguments.key(self),
        )
        self._store.spec = MetricSpec(twin, row_filter, kind, settings)

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher([self._store], [by_class(self)])

    @functools.cached_property
    def _state_format(self) -> StateFormat:
        return StateFormat([self._store.spec], [self._store.spec.kind])

    def _compiled(self) -> tuple[Sequence["Metric"], Dispatcher, StateFormat]:
        if self._why_impure():
            self._refuse_pure()
        return [self], self._dispatcher, self._state_format

    def _why_impure(self) -> str | None:
        if self._store.spec.grows:
            return "it keeps its rows, so its state has no fixed shape to carry through jit"
        return self.inputs.why_on_host

    def _fixed_attributes(self) -> dict[str, object]:
        own = {k: v for k, v in code.class_attributes(type(self)).items() if code.is_constant(v)}
        return {name: getattr(self, name) for name in own if name in _compiled_names(type(self))}

    def _is_compiled_in(self, name: str) -> bool:
        if name in arguments.NOT_SETTINGS or not hasattr(vars(self).get("_store"), "spec"):
            return False
        is_option = name in ("inputs", "ignore_label", *self._arguments, *vars(self.inputs))
        is_read = name in _compiled_names(type(self)) and hasattr(self, name)
        return is_read or (is_option and type(self).update is Metric.update)

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_compiled_in(name):
            raise AttributeError(f"{name} is compiled into {self.name}; make a new metric instead")
        if name == "higher_is_better":
            value = bool(value) if isinstance(value, np.bool_) else value
            checks.choice(name, value, (True, False, None))
        if name == "value_range" and not (
            (ends := np.asarray(value)).shape == (2,) and ends[0] < ends[1]
        ):
            raise ValueError(f"value_range must be a pair (least, greatest); got {value!r}")
        super().__setattr__(name, value)

    @property
    def on_invalid(self) -> OnInvalid:
        """What reading does after bad values: "raise" or "skip"."""
        return self._on_invalid

    @on_invalid.setter
    def on_invalid(self, value: OnInvalid) -> None:
        self._on_invalid = checks.choice("on_invalid", value, ("raise", "skip"))

    def update(
        self,
        labels: ArrayLike,
        preds: ArrayLike,
        mask: ArrayLike = None,
        weight: ArrayLike = None,
        group: ArrayLike = None,
        cluster: ArrayLike = None,
    ) -> None:
        """Add a batch to the window, and so to the global value. It never waits for a JAX array.

        Args:
            labels: an array, or a list of arrays that are each a batch; None if there are none.
            preds: likewise.
            mask: zero for rows to leave out. It has the labels' shape or a leading part of it.
            weight: how much each row counts, shaped like a mask.
            group: each row's group for `PerGroup`, shaped like a mask.
            cluster: for `Bootstrap`, an integer or a string for each example along the first axis.
                Examples with the same one are not independent, in whichever batch they come.

        Raises:
            TypeError: if an input does not hold numbers, or this is called inside `jit`.
            ValueError: if the shapes don't fit. After any exception, the batch is not counted.
        """
        if group is not None or cluster is not None:
            self._check_read(group, cluster)
        self._dispatcher.update((labels, preds, mask, weight, group, cluster))

    @property
    def _reads_groups(self) -> bool:
        is_own = subclassing.overrides(self, "update") and super()._reads_groups
        return is_own or self._num_groups is not None

    def _binding(self) -> Binding:
        plain, row_filter = super()._binding(), self._store.spec.row_filter
        return plain._replace(
            reads={**plain.reads, "labels": row_filter.reads_labels},
            needs_labels=row_filter.needs_labels,
            of_values=not self.inputs.reads_labels,
            splits_groups=bool(self._num_groups),
        )

    def reset(self) -> None:
        vars(self).pop("_lost_counters", None)
        with self._metrix_lock.lock, store.Transaction() as changes:
            self._store.replace({}, changes)

    def reset_local(self) -> None:
        subclassing.check_new_window(self)
        with self._metrix_lock.lock, store.Transaction() as changes:
            store.close_windows([self._store], changes)

    def get(self) -> Reading:
        return self._reading(self._read(local=True))

    def get_global(self) -> Reading:
        if subclassing.overrides(self, "get_global"):  # That applies the subclass's own formula.
            return self._reading(self._read(local=False))
        return type(self).get(self._epoch_as_window())

    def _epoch_as_window(self) -> Self:
        subclassing.check_epoch(self)
        return self._holding(self._read(local=False))

    def invalid_counts(self, *, local: bool = False) -> dict[str, int]:
        set_aside = self._bad_rows(self._read(local=local))
        return {self.inputs.name_of(cause): count for cause, count in set_aside.items()}

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self.on_invalid != "raise" or "on_invalid" in config:
            config["on_invalid"] = self.on_invalid
        return config

    def _exact(self) -> Self:
        is_estimate = arguments.is_built_in(self) and self._arguments.get("exact") is False
        return self._but(exact=True) if is_estimate else self

    def _but(self, **changes: object) -> Self:
        config = self.get_config() | changes
        del config["metric"]
        return self._from_config(config)

    def _read(self, *, local: bool) -> State:
        return store.read([self._store], local=local)[0]

    def _holding(self, state: State | None) -> Self:
        """A copy whose window is this host state. A subclass's own `get` can then read it."""
        twin = super()._shallow_copy()
        twin._store = StateStore(twin._metrix_lock, None if state is None else {WINDOW: state})
        twin._store.spec = self._store.spec
        return twin

    def _shallow_copy(self) -> Self:
        return self._holding(None)

    def _bad_rows(self, state: State) -> dict[_causes.Cause, int]:
        shared, rows = self.inputs.cause_if_in_all, state.tally.value[0]
        return {k: n for k, n in state.set_aside.items() if k is not shared or n == rows}

    def _is_readable(self, state: State) -> bool:
        """As `_has_value`, but it also raises if the value may be wrong."""
        if not self._has_value(state):
            return False
        with np.errstate(all="ignore"):
            if objection := self._objection(state.totals):
                raise _causes.InvalidInputError(f"{self.name} {objection}")
        return True

    def _has_value(self, state: State) -> bool:
        """Whether the value means anything. Raises or warns if rows were set aside."""
        if self.on_invalid == "raise" and (set_aside := self._bad_rows(state)):
            _causes.report(self.name, set_aside, self._store.spec.row_filter.explain)
            return False
        return state.has_rows or self.is_total

    def _reading(self, state: State) -> Reading:
        is_readable = self._is_readable(state)
        with np.errstate(all="ignore"):
            found = self._finalize_all(state.totals)
        arrays = list(map(np.asarray, found.values()))
        if not is_readable:
            arrays = [np.full(array.shape, np.nan) for array in arrays]
        names = [self.name + suffix for suffix in found]
        values = [x if x.ndim else float(x) for x in arrays]
        return (names[0], values[0]) if len(values) == 1 else (names, values)

    def _sum_and_count(self, *, local: bool) -> tuple[Total, Total]:
        """The sum and the weight behind a mean. For other metrics, the value times the rows."""
        state = self._read(local=local)
        if isinstance(state.totals, Average):
            return state.totals.total.value.tolist(), state.totals.weight.value.tolist()
        rows = int(state.tally.value[0])
        with np.errstate(all="ignore"):
            first, *_ = self._finalize_all(state.totals).values() if rows else [0.0]
            return np.multiply(first, rows).tolist(), rows

    def _totals_since_reset(self) -> tuple[Total, Total]:
        return self._sum_and_count(local=False)

    @property
    def sum_metric(self) -> Total:
        """The window's sum behind a mean. For other metrics, the value times the rows."""
        return self._sum_and_count(local=True)[0]

    @sum_metric.setter
    def sum_metric(self, value: Total) -> None:
        self._set_total(0, value)

    @property
    def num_inst(self) -> Total:
        """The weight of the window's rows."""
        return self._sum_and_count(local=True)[1]

    @num_inst.setter
    def num_inst(self, value: Total) -> None:
        self._set_total(1, value)

    def _set_total(self, which: int, value: Total) -> None:
        """Serves subclasses of the built-in means that add to the totals, as in MXNet."""
        is_built = hasattr(self._store, "spec")  # A subclass's `reset` runs before that.
        if not (change := value - self._sum_and_count(local=True)[which] if is_built else 0):
            return
        spec = self._store.spec
        if not isinstance(spec.empty.totals, Average):
            raise AttributeError(f"{self.name} is no plain mean, so its totals cannot be set")
        total, count = (0.0, float(change)) if which else (float(change), 0.0)
        tally = np.zeros(len(spec.empty.tally.limbs))
        tally[0] = count > 0
        totals = Average(Sum(limbs.of(total)), Count(limbs.of(count)))
        with self._metrix_lock.lock, store.Transaction() as changes:
            self._store.add(spec.pack(State(totals, Count(limbs.of(tally)))), changes)

    def _take_rows_of(self, other: Self) -> None:
        held = self._held()
        for slot, state in other._held().items():
            held = store.merged_into(held, slot, state)
        self._restore_held(held)

    def _holder(self) -> Holder:
        return StateHolder(self._store, self.higher_is_better, type(self._innermost))

    @property
    def _innermost(self) -> "Metric":
        """The metric inside any wrappers."""
        return self

    def _held(self) -> Holdings:
        return store.holdings([self._store])[0]

    def _restore_held(self, held: Holdings) -> None:
        with self._metrix_lock.lock, store.Transaction() as changes:
            self._store.replace(held, changes)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_holdings": self._held()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        held, self._store = vars(self).pop("_holdings"), self._new_store()
        self._built()
        self._restore_held(held)

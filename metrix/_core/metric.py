"""The base of compiled metrics: three pure functions, and the whole protocol built on them."""

import abc
import numbers
from collections.abc import Hashable
from typing import Any, ClassVar, Literal, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from metrix._core import collectives, invalid, ledger, settings
from metrix._core.base import EvalMetric, Names
from metrix._core.feed import Feed
from metrix._core.placement import in_one_place
from metrix._core.recipe import Recipe
from metrix._core.state import State
from metrix._kernels import limbs
from metrix._util import checks
from metrix._util.messages import warn
from metrix.accumulators import Average, Count, Sum, merge
from metrix.inputs._base import Inputs
from metrix.inputs._gate import Gate

OnInvalid = Literal["raise", "skip"]


class RowOptions(TypedDict, total=False):
    """What every metric takes beside its own arguments and its names. See `Metric`."""

    ignore_label: float | None
    on_invalid: OnInvalid


class Options(RowOptions, total=False):
    """What every metric takes beside its own arguments. See `Metric`."""

    name: str | None
    output_names: Names
    label_names: Names


class Metric(EvalMetric, abc.ABC):
    """A metric that is compiled, exact and of a fixed size.

    A subclass sets `inputs` to one of `metrix.inputs`, and defines `empty`, `summarize` and
    `finalize` on `metrix.accumulators`. Its settings are fixed once it is constructed.

    Args:
        name: what the value is called; by default `default_name`, or the class's name.
        output_names: the predictions that `update_dict` picks; by default all.
        label_names: the labels that `update_dict` picks; by default all.
        ignore_label: rows with this label are left out.
        on_invalid: what reading does after bad values. With "raise", the caller's mistakes raise
            `InvalidInputError`, and NaN predictions read NaN with a warning. With "skip", the
            value is that of the good rows. It can be changed at any time.
    """

    inputs: Inputs
    default_name: str | None = None
    # A sum or a count reads zero before it has seen a row; anything else reads NaN.
    is_total: bool = False

    _keeps_totals: ClassVar[bool] = False
    # The arguments that the words after the default name stand for, as in "fbeta_2_macro".
    _variant_options: tuple[str, ...] = ()
    _num_groups: int | None = None
    _ways_to_shrink = "use fewer classes, groups or replicates, or a lower resolution"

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
        self._ledger = ledger.Ledger()
        name = name or self.default_name or type(self).__name__.lower()
        super().__init__(name, output_names, label_names)

    @abc.abstractmethod
    def empty(self) -> Any:
        """The state before any row: an accumulator, or a pytree of them."""

    @abc.abstractmethod
    def summarize(self, rows: Any) -> Any:
        """The state of one batch, in JAX. `rows.weights` says which rows count, and how much."""

    @abc.abstractmethod
    def finalize(self, state: Any) -> Any:
        """The value of a state, in NumPy: a number or an array."""

    def _absorb(self, state: Any, rows: Any) -> Any:
        return merge(state, self.summarize(rows))

    def _values(self, state: Any) -> list[Any]:
        """One value for each of `_names()`."""
        return [self.finalize(state)]

    def _doubt(self, state: Any) -> str | None:
        """Why the value may be further off than a reader would think."""
        return None

    def _next_window(self, closed: Any) -> Any:
        """The state that a new window starts from."""
        return self.empty()

    def _blank(self) -> Self:
        """A metric like this one that has seen nothing."""
        blank = object.__new__(type(self))
        blank.__setstate__(self._settings() | {"_held": {}})
        return blank

    def _built(self) -> None:
        if "_ledger" not in vars(self):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__()")
        if not isinstance(getattr(self, "inputs", None), Inputs):
            raise TypeError(f"{type(self).__name__}.inputs must be set, from metrix.inputs")
        gate = Gate(self.inputs, self.ignore_label, self._num_groups)
        twin = object.__new__(type(self))
        vars(twin).update(self._settings())
        self._ledger.recipe = Recipe(twin, gate, settings.describe(self), settings.key(self))
        self._feed = Feed([self._ledger])

    def _settings(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_ledger", "_feed")}

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = "_feed" in vars(self) and type(self).update is Metric.update
        if (
            is_fixed
            and name in {"ignore_label", *self._arguments, *vars(self.inputs)} - settings.LABELS
        ):
            raise AttributeError(f"{name} is compiled into {self.name}; make a new metric instead")
        if name == "higher_is_better":
            value = bool(value) if isinstance(value, np.bool_) else value
            checks.choice(name, value, (True, False, None))
        super().__setattr__(name, value)

    @property
    def on_invalid(self) -> OnInvalid:
        return self._on_invalid

    @on_invalid.setter
    def on_invalid(self, value: OnInvalid) -> None:
        self._on_invalid = checks.choice("on_invalid", value, ("raise", "skip"))

    def update(
        self, labels: Any, preds: Any, mask: Any = None, weight: Any = None, group: Any = None
    ) -> None:
        """Add a batch to the window, and so to the global value. It never waits for a JAX array.

        Args:
            labels: an array, or a list of arrays that are each a batch; None if there are none.
            preds: likewise.
            mask: zero for rows to leave out. It has the labels' shape or a leading part of it.
            weight: how much each row counts, shaped like a mask.
            group: each row's group for `PerGroup`, shaped like a mask.
        """
        self._feed.update(labels, preds, mask, weight, group)

    def reset(self) -> None:
        self._ledger.replace({})

    def reset_local(self) -> None:
        ledger.close_windows([self._ledger])

    def get(self) -> tuple[Any, Any]:
        return self._named(self._read(local=True))

    def get_global(self) -> tuple[Any, Any]:
        return self._named(self._read(local=False))

    def invalid_counts(self, *, local: bool = False) -> dict[str, int]:
        return {cause.name.lower(): n for cause, n in self._read(local=local).set_aside.items()}

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self.on_invalid != "raise" or "on_invalid" in config:
            config["on_invalid"] = self.on_invalid
        return config

    def _read(self, *, local: bool) -> State:
        return ledger.read([self._ledger], local=local)[0]

    def _is_readable(self, state: State) -> bool:
        """Whether the value means anything. Raises or warns if rows were set aside."""
        if self.on_invalid == "raise" and (set_aside := state.set_aside):
            invalid.report(self.name, set_aside)
            return False
        return state.has_rows or self.is_total

    def _report(self, state: State) -> list[tuple[str, Any]]:
        is_readable = self._is_readable(state)
        with np.errstate(all="ignore"):
            values = [np.asarray(value) for value in self._values(state.totals)]
        if not is_readable:
            values = [np.full(value.shape, np.nan) for value in values]
        elif doubt := self._doubt(state.totals):
            warn(f"{self.name} {doubt}")
        plain = [value if value.ndim else float(value) for value in values]
        return list(zip(self._names(), plain, strict=True))

    def _named(self, state: State) -> tuple[Any, Any]:
        found = self._report(state)
        return found[0] if len(found) == 1 else ([n for n, _ in found], [v for _, v in found])

    def init(self) -> State:
        state: State = jax.tree.map(jnp.array, self._ledger.recipe.empty)
        return state

    def accumulate(
        self,
        state: Any,
        labels: Any,
        preds: Any,
        mask: Any = None,
        weight: Any = None,
        group: Any = None,
    ) -> State:
        return self._feed.accumulate([state], labels, preds, mask, weight, group)[0]

    def merge(self, a: Any, b: Any) -> State:
        a, b = map(self._ledger.recipe.check, (a, b))
        on_host = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves((a, b)))
        merged: State = a.merge(b) if on_host else _compiled_merge(*in_one_place(a, b))
        return merged

    def all_reduce(self, state: Any, axis_name: Hashable) -> State:
        return collectives.all_reduce(self._ledger.recipe.check(state), axis_name)

    def compute(self, state: Any) -> dict[str, Any]:
        return dict(self._report(ledger.on_host(self._concrete(state))))

    def merge_state(self, state: Any) -> None:
        self._ledger.add(self._concrete(state))

    def _concrete(self, state: Any) -> State:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
            raise TypeError("a state is read on the host; return it from the jitted function first")
        return self._ledger.recipe.check(state)

    def _totals(self, *, local: bool) -> tuple[Any, Any]:
        """The sum and the weight behind a mean. For other metrics, the value times the rows."""
        state = self._read(local=local)
        if isinstance(state.totals, Average):
            return state.totals.total.value.tolist(), state.totals.weight.value.tolist()
        rows = int(state.tally.value[0])
        with np.errstate(all="ignore"):
            return np.multiply(self._values(state.totals)[0], rows).tolist() if rows else 0.0, rows

    def _totals_since_reset(self) -> tuple[Any, Any]:
        return self._totals(local=False)

    @property
    def sum_metric(self) -> Any:
        return self._totals(local=True)[0]

    @sum_metric.setter
    def sum_metric(self, value: Any) -> None:
        self._add_to_totals(value - self.sum_metric, 0)

    @property
    def num_inst(self) -> Any:
        return self._totals(local=True)[1]

    @num_inst.setter
    def num_inst(self, value: Any) -> None:
        self._add_to_totals(0.0, value - self.num_inst)

    def _add_to_totals(self, total: Any, count: Any) -> None:
        """Serves MXNet-style subclasses of the built-in means, which add to the totals."""
        if not (total or count):
            return
        empty = self._ledger.recipe.empty
        if not isinstance(empty.totals, Average):
            raise AttributeError(f"{self.name} is no plain mean, so its totals cannot be set")
        tally = np.zeros(empty.tally.limbs.shape[0])
        tally[0] = count > 0
        totals = Average(Sum(limbs.from_host(float(total))), Count(limbs.from_host(float(count))))
        self._ledger.add(State(totals, Count(limbs.from_host(tally)), empty.kind))

    def __getstate__(self) -> dict[str, Any]:
        return self._settings() | {"_held": ledger.holdings([self._ledger])[0]}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        self._ledger = ledger.Ledger()
        self._ledger.host = dict(vars(self).pop("_held"))
        self._built()


_compiled_merge = jax.jit(State.merge)

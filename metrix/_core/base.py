"""The protocol of all metrics, and the base of those written in MXNet's style."""

import copy
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from metrix._core import subclassing
from metrix._core.wide_total import WideTotal

Names = Sequence[str] | None

_ZERO = WideTotal()


class EvalMetric:
    """A value over the current window, and one over everything since `reset()`.

    Subclass it to write a metric in NumPy: override `update`, and add to `self.sum_metric` and
    `self.num_inst`. The global value then follows by itself. For a metric that is compiled, runs
    on devices and works inside `jit`, subclass `Metric`.

    Args:
        name: what the value is called.
        output_names: the predictions that `update_dict` picks; by default all.
        label_names: the labels that `update_dict` picks; by default all.
        has_global_stats: whether `update` also adds to `global_sum_metric` and `global_num_inst`.
        **kwargs: entries for `get_config`.
    """

    higher_is_better: bool | None = None
    sum_metric: Any = 0.0
    num_inst: Any = 0

    # False for classes that keep their state, and their lock, elsewhere.
    _keeps_totals: ClassVar[bool] = True
    _has_global_stats = False
    _closed: tuple[Any, Any] | None = None
    # The parts of the window's totals and of the global ones that `sync` gave every process.
    _shared: tuple[Any, Any, Any, Any] = (0, 0, 0, 0)
    _arguments: dict[str, Any]
    _lock: threading.RLock

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        metric = super().__new__(cls)
        if cls._keeps_totals:
            metric._lock = threading.RLock()
        return metric

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrappers: dict[str, Any] = {"__init__": subclassing.recording_arguments}
        if cls._keeps_totals:
            wrappers |= dict.fromkeys(("update", "get"), subclassing.locked)
            wrappers["reset"] = subclassing.clearing_closed_totals
            wrappers["reset_local"] = subclassing.closing_totals
        for name, wrap in wrappers.items():
            if name in vars(cls):
                setattr(cls, name, wrap(vars(cls)[name]))

    @subclassing.recording_arguments
    def __init__(
        self,
        name: str,
        output_names: Names = None,
        label_names: Names = None,
        *,
        has_global_stats: bool = False,
        **kwargs: Any,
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

    def update(self, labels: Any, preds: Any) -> None:
        """Add a batch to the window, and so to the global value."""
        raise NotImplementedError(f"{type(self).__name__} must override update(labels, preds)")

    def update_dict(
        self, labels: Mapping[str, Any], preds: Mapping[str, Any], **extras: Any
    ) -> None:
        """`update` with the entries named by `label_names` and `output_names`, or with all.

        `extras` are `update`'s keywords.
        """
        self.update(*self._pick(labels, preds), **extras)

    def _named_entries(
        self, labels: Any, preds: Any
    ) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        if labels is not None and not _has_names(labels):  # One array, with no name to pick by.
            labels = {(self.label_names or ["labels"])[0]: labels}
        picked = _picked("label_names", self.label_names, {} if labels is None else labels)
        return picked, _picked("output_names", self.output_names, preds)

    def _pick(self, labels: Any, preds: Any) -> tuple[Any, Any]:
        picked, outputs = self._named_entries(labels, preds)
        return list(picked.values()) or None, list(outputs.values())

    @subclassing.clearing_closed_totals
    def reset(self) -> None:
        """Clear the window and the global value."""
        self.sum_metric, self.num_inst = _ZERO, 0
        self._global = [_ZERO, 0]

    @subclassing.closing_totals
    def reset_local(self) -> None:
        """Clear the window. The global value stays."""
        self.sum_metric, self.num_inst = _zeros_like(self.sum_metric), _zeros_like(self.num_inst)

    @subclassing.locked
    def get(self) -> tuple[Any, Any]:
        """`(name, value)` over the window; for several values, a list of each."""
        value = self.sum_metric / self.num_inst if self.num_inst else math.nan
        return self.name, float(value) if getattr(value, "shape", None) == () else value

    @subclassing.locked
    def get_global(self) -> tuple[Any, Any]:
        """As `get`, over everything since `reset()`."""
        view = copy.copy(self)
        view.sum_metric, view.num_inst = self.global_sum_metric, self.global_num_inst
        name, value = view.get()
        return name, value

    def get_name_value(self) -> list[tuple[str, Any]]:
        """A list of `(name, value)` over the window."""
        return pairs(*self.get())

    def get_global_name_value(self) -> list[tuple[str, Any]]:
        """A list of `(name, value)` over everything since `reset()`."""
        return pairs(*self.get_global())

    def get_name_values(self) -> list[tuple[str, Any]]:
        """The same as `get_name_value`."""
        return self.get_name_value()

    def get_global_name_values(self) -> list[tuple[str, Any]]:
        """The same as `get_global_name_value`."""
        return self.get_global_name_value()

    @property
    def global_sum_metric(self) -> Any:
        return self._global_totals()[0]

    @global_sum_metric.setter
    def global_sum_metric(self, value: Any) -> None:
        self._global = [value, vars(self).get("_global", [0.0, 0])[1]]

    @property
    def global_num_inst(self) -> Any:
        return self._global_totals()[1]

    @global_num_inst.setter
    def global_num_inst(self, value: Any) -> None:
        self._global = [vars(self).get("_global", [0.0, 0])[0], value]

    def _global_totals(self) -> Sequence[Any]:
        if self._has_global_stats and self._keeps_totals:
            return vars(self).get("_global", [0.0, 0])  # type: ignore[no-any-return]
        return self._totals_since_reset()

    def _totals_since_reset(self) -> tuple[Any, Any]:
        window = copy.deepcopy((self.sum_metric, self.num_inst))
        if self._closed is None:
            return window
        return _plus(self._closed[0], window[0]), _plus(self._closed[1], window[1])

    def invalid_counts(self, *, local: bool = False) -> dict[str, int]:
        """How many rows were set aside for each cause since `reset()`, or in this window."""
        return {}

    def get_config(self) -> dict[str, Any]:
        """The class's name and every argument, from which `create` makes a fresh metric."""
        arguments = {name: _plain(value) for name, value in self._arguments.items()}
        if "metric" in arguments:
            arguments["wrapped"] = arguments.pop("metric")
        names = {"output_names": self.output_names, "label_names": self.label_names}
        return {"metric": type(self).__name__, **arguments, "name": self.name, **names}

    def state_dict(self) -> dict[str, Any]:
        """The window and the epoch as a versioned dict of NumPy arrays, for Orbax and the like."""
        from metrix._core import checkpoints  # It knows this class's subclasses.

        return checkpoints.state_dict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the window and the epoch with what `state_dict` gave for an equal metric."""
        from metrix._core import checkpoints

        checkpoints.load_state_dict(self, state_dict)

    def init(self) -> Any:
        """An empty state: a pytree to carry through `jit`, `scan`, `vmap` or `shard_map`."""
        self._refuse_pure()

    def accumulate(
        self,
        state: Any,
        labels: Any,
        preds: Any,
        mask: Any = None,
        weight: Any = None,
        group: Any = None,
    ) -> Any:
        """`state` with a batch added, as a pure function. The arguments are `update`'s."""
        self._refuse_pure()

    def merge(self, a: Any, b: Any) -> Any:
        """The state of both states' rows."""
        self._refuse_pure()

    def all_reduce(self, state: Any, axis_name: Hashable) -> Any:
        """Inside `shard_map` or `pmap`, the merger of the states along a mapped axis."""
        self._refuse_pure()

    def compute(self, state: Any) -> dict[str, Any]:
        """`{name: value}` of a state, worked out on the host in float64."""
        self._refuse_pure()

    def merge_state(self, state: Any) -> None:
        """Add a state to the window, and so to the global value."""
        self._refuse_pure()

    def _refuse_pure(self) -> NoReturn:
        raise TypeError(f"{self.name} works only through update(): {self._why_impure()}")

    def _why_impure(self) -> str:
        return (
            "it runs Python code on the host and has no state of a fixed shape; for one that has, "
            "use metrix.from_function or subclass metrix.Metric"
        )

    def _names(self) -> list[str]:
        """The names of the values."""
        name: Any = self.name  # Subclasses with several values make it a list.
        return list(name) if isinstance(name, list | tuple) else [name]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __str__(self) -> str:
        return f"EvalMetric: {dict(self.get_name_value())}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def pairs(names: Any, values: Any) -> list[tuple[str, Any]]:
    """What `get` returns, as a list of `(name, value)`."""
    return [(names, values)] if isinstance(names, str) else list(zip(names, values, strict=True))


def _name_list(option: str, names: Any) -> list[str] | None:
    if names is None:
        return None
    listed = [names] if isinstance(names, str) else names
    if not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        raise TypeError(f"{option} must be a list of strings or None; got {names!r}")
    return list(listed)


def _has_names(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns")


def _picked(option: str, names: Names, given: Mapping[str, Any]) -> Mapping[str, Any]:
    if missing := [name for name in names or () if name not in given]:
        raise KeyError(f"{option} asks for {missing}, but the dict has only {list(given)}")
    picked = {name: given[name] for name in (given if names is None else names)}
    # In a list of batches, a list of numbers would look like a row.
    return {name: np.asarray(x) if isinstance(x, list) else x for name, x in picked.items()}


def _plus(a: Any, b: Any) -> Any:
    return list(map(_plus, a, b)) if isinstance(a, list) and isinstance(b, list) else a + b


def _zeros_like(total: Any) -> Any:
    if isinstance(total, list):
        return list(map(_zeros_like, total))
    if isinstance(total, np.ndarray) and total.ndim:
        return np.zeros_like(total)
    return 0 if isinstance(total, int | np.integer) else _ZERO


def _plain(value: Any) -> Any:
    if isinstance(value, EvalMetric):
        return value.get_config()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

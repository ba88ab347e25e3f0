"""Lets subclasses written for MXNet keep the protocol without knowing of it.

They may override any method, keep counters of their own and hold locks. Each either gives the right
window and epoch, or gets an error that says what to change. Here, `metric` is a user's object.
"""

import contextlib
import copy
import functools
import pickle
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from metrix._core import totals

Method: TypeAlias = Callable[..., Any]

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock, threading.Condition)}
_BOOKKEEPING = {*totals.ATTRIBUTES, "_arguments", "_lost_counters", "_bypassed_totals"}
_KEEP_TOTALS = (
    "add to sum_metric and num_inst instead (they may be arrays), subclass metrix.Metric, or "
    "define both reset_local() and get_global()"
)


class NewLock(NamedTuple):
    """Stands for a lock in a copy or a pickle, since a lock cannot be copied."""

    make: Callable[[], object]


def without_locks(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: NewLock(_LOCKS[type(v)]) if type(v) in _LOCKS else v for k, v in attributes.items()}


def with_new_locks(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: v.make() if isinstance(v, NewLock) else v for k, v in attributes.items()}


def overrides(metric: Any, *methods: str) -> bool:
    """Whether any of these methods is not the one that metrix's base class has."""
    cls = type(metric)
    return any(m in vars(metric) or getattr(cls, m) is not getattr(cls._base, m) for m in methods)


def snapshot(metric: Any) -> dict[str, Any]:
    """The attributes of a metric in MXNet's style, with copies of its totals."""
    return {k: totals.copied(v) if k in totals.ATTRIBUTES else v for k, v in vars(metric).items()}


def all_or_nothing(method: Method) -> Method:
    """Hold the lock, and after any exception put the metric's attributes back as they were."""

    @functools.wraps(method)
    def wrapper(metric: Any, *args: object, **kwargs: object) -> object:
        with metric._metrix_lock.lock:
            before = snapshot(metric)
            try:
                return method(metric, *args, **kwargs)
            except BaseException:
                metric.__dict__ = before
                raise

    return wrapper


def locked(method: Method) -> Method:
    @functools.wraps(method)
    def wrapper(metric: Any, *args: object, **kwargs: object) -> object:
        with metric._metrix_lock.lock:
            return method(metric, *args, **kwargs)

    return wrapper


def checking_update(update: Method) -> Method:
    """Refuse an `update` that works the totals out from counters which outlived the window."""

    @functools.wraps(update)
    def wrapper(metric: Any, *args: object, **kwargs: object) -> object:
        before, count = metric.sum_metric, metric.num_inst
        result = update(metric, *args, **kwargs)
        if metric.num_inst is count and isinstance(count, int) and not count:
            vars(metric)["_bypassed_totals"] = True
        is_assigned = metric.sum_metric is not before and not getattr(before, "was_read", True)
        if is_assigned and _may_outlive_window(metric) and (counters := own_state(metric)):
            raise TypeError(
                f"{type(metric).__name__}.update sets sum_metric in place of adding to it, and "
                f"reset_local() did not clear {', '.join(counters)}; {_KEEP_TOTALS}"
            )
        return result

    return all_or_nothing(wrapper)


def _may_outlive_window(metric: Any) -> bool:
    """Whether a window has been closed by a `reset_local` that clears less than `reset` does."""
    return (
        bool(metric._closed) and overrides(metric, "reset") and not overrides(metric, "reset_local")
    )


def clearing_epoch(reset: Method) -> Method:
    """Make a `reset` forget the earlier windows too, whether or not it calls the base class's."""

    @functools.wraps(reset)
    def wrapper(metric: Any, *args: object, **kwargs: object) -> object:
        result = reset(metric, *args, **kwargs)
        metric._closed = None
        for name in ("_shared", "_lost_counters", "_bypassed_totals"):
            vars(metric).pop(name, None)
        return result

    return all_or_nothing(wrapper)


def closing_window(reset_local: Method) -> Method:
    """Make a `reset_local` add the window's totals to those of the earlier windows."""

    @functools.wraps(reset_local)
    def wrapper(metric: Any, *args: object, **kwargs: object) -> object:
        check_new_window(metric)
        closed, shared = metric._totals_since_reset(), metric._shared
        result = reset_local(metric, *args, **kwargs)
        metric._closed, metric._shared = closed, (0, 0, *shared[2:])
        vars(metric).pop("_bypassed_totals", None)
        if isinstance(metric.sum_metric, int) and _may_outlive_window(metric):
            metric.sum_metric = totals.WideTotal()  # This shows whether `update` adds to it.
        return result

    return all_or_nothing(wrapper)


def check_new_window(metric: Any) -> None:
    """Raise if the window would go on, and note what the global value is about to lose."""
    has_windows = overrides(metric, "reset_local")
    if not overrides(metric, "get", "get_name_value") or (
        has_windows and overrides(metric, "get_global")
    ):
        return
    counters = own_state(metric)
    if not (counters and _value_depends_on(metric, counters)):
        counters = ["beside sum_metric and num_inst"] if _reads_without_totals(metric) else []
    if counters:
        if not has_windows:
            raise TypeError(
                f"reset_local() cannot start a new window of {type(metric).__name__}, whose get() "
                f"reads state of its own ({', '.join(counters)}); {_KEEP_TOTALS}"
            )
        vars(metric)["_lost_counters"] = counters


def check_epoch(metric: Any) -> None:
    """Raise if a `reset_local` has cleared counters that the global value needs."""
    if counters := vars(metric).get("_lost_counters"):
        raise TypeError(
            f"{type(metric).__name__} has no global value, since its reset_local() cleared state "
            f"that get() reads ({', '.join(counters)}); {_KEEP_TOTALS}"
        )


def own_state(metric: Any) -> list[str]:
    """The attributes beside the totals that hold something which `reset()` would clear."""
    if not overrides(metric, "reset") or "_is_trial" in vars(metric):
        return []
    trial = _trial_copy(metric)
    before = {k: _pickled(v) for k, v in trial._settings().items() if k not in _BOOKKEEPING}
    trial.reset()
    return sorted(name for name in before if before[name] != _pickled(vars(trial).get(name)))


def _trial_copy(metric: Any) -> Any:
    """A copy on which the subclass's methods can be tried, even while it holds its own locks."""
    trial = metric._shallow_copy()
    for name, value in with_new_locks(without_locks(metric._settings())).items():
        vars(trial)[name] = value
        with contextlib.suppress(TypeError):  # What cannot be copied is no counter.
            vars(trial)[name] = copy.deepcopy(value)
    vars(trial)["_is_trial"] = True  # Its `reset` may call `reset_local`, which must try nothing.
    return trial


def _pickled(value: object) -> object:
    try:
        return pickle.dumps(value)
    except (TypeError, AttributeError, pickle.PicklingError):
        return repr(value)


def _reads_without_totals(metric: Any) -> bool:
    """Whether updates that left `num_inst` at zero have given it a value all the same."""
    if (
        not vars(metric).get("_bypassed_totals")
        or np.any(metric.num_inst)
        or np.any(metric.sum_metric)
    ):
        return False
    with contextlib.suppress(ArithmeticError):
        return any(np.any(np.nan_to_num(x)) for _, x in _trial_copy(metric).get_name_value())
    return False


def _value_depends_on(metric: Any, names: list[str]) -> bool:
    """Whether reading the metric needs any of these attributes."""
    trial = _trial_copy(metric)
    for name in names:
        del vars(trial)[name]
    try:
        trial.get_name_value()
    except AttributeError:
        return True
    except ArithmeticError:  # The window may be empty.
        return False
    return any(hasattr(trial, name) for name in names)  # The class has a default that it may read.

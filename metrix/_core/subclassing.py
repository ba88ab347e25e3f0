"""Lets subclasses written for MXNet keep the protocol without knowing of it.

They may override any method, keep counters of their own and hold locks. Each either gives the right
window and epoch, or gets an error that says what to change. Here, `metric` is a user's object.
"""

import functools
import hashlib
import inspect
import pickle
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from metrix._core import arguments, code, totals
from metrix._engine import tensors

Method: TypeAlias = Callable[..., Any]

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock, threading.Condition)}
_BOOKKEEPING = {*totals.ATTRIBUTES, *arguments.NOT_SETTINGS, "_arguments", "_after_reset"}
_BOOKKEEPING |= {"_metrix_code"}
_READERS = ("get", "get_name_value")
_TOTALS = {"sum_metric", "num_inst"}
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
            vars(metric)["_counted_nothing"] = True
        is_assigned = metric.sum_metric is not before and not getattr(before, "was_read", True)
        if is_assigned and _may_outlive_window(metric) and (own := own_state(metric)):
            raise TypeError(
                f"{type(metric).__name__}.update sets sum_metric in place of adding to it, and "
                f"reset_local() did not clear {', '.join(own)}; {_KEEP_TOTALS}"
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
        for name in ("_shared", "_lost_counters", "_counted_nothing"):
            vars(metric).pop(name, None)
        return result

    return all_or_nothing(noting_cleared(wrapper))


def noting_cleared(reset: Method) -> Method:
    """Make a `reset` note how it leaves the attributes that it sets or names.

    `own_state` compares with that. Calling `reset` to find out, even on a copy, would also clear
    whatever the metric shares with others, such as a list of its class.
    """

    @functools.wraps(reset)
    def wrapper(metric: Any, *args: object, **kwargs: object) -> object:
        before = dict(vars(metric))
        result = reset(metric, *args, **kwargs)
        if not (arguments.is_built_in(metric) or metric._opens(True)):
            names = {k for k, v in vars(metric).items() if k not in before or v is not before[k]}
            names |= {*dict(before.get("_after_reset", ())), *_names_in(metric, "reset")}
            found = _attributes(metric, names).items()
            vars(metric)["_after_reset"] = tuple((name, _digest(value)) for name, value in found)
        return result

    return wrapper


def closing_window(reset_local: Method) -> Method:
    """Make a `reset_local` add the window's totals to those of the earlier windows."""

    @functools.wraps(reset_local)
    def wrapper(metric: Any, *args: object, **kwargs: object) -> object:
        check_new_window(metric)
        closed, shared = metric._totals_since_reset(), metric._shared
        result = reset_local(metric, *args, **kwargs)
        metric._closed, metric._shared = closed, (0, 0, *shared[2:])
        if isinstance(metric.sum_metric, int) and _may_outlive_window(metric):
            metric.sum_metric = totals.WideTotal()  # This shows whether `update` adds to it.
        return result

    return all_or_nothing(wrapper)


def check_new_window(metric: Any) -> None:
    """Raise if the window would go on, and note what the global value is about to lose."""
    has_windows = overrides(metric, "reset_local")
    if not overrides(metric, *_READERS) or (has_windows and overrides(metric, "get_global")):
        return
    if counters := own_state(metric, only_if_read=True):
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


def own_state(metric: Any, *, only_if_read: bool = False) -> list[str]:
    """The attributes beside the totals that hold something which `reset()` would clear.

    One that belongs to the class is no part of this metric, unless its value is read from it.
    """
    cleared, read = dict(vars(metric).get("_after_reset", ())), _names_in(metric, *_READERS)
    names = {*cleared, *_names_in(metric, "reset")}
    # A `get` that names neither total, or looks attributes up by strings, may read any of them.
    is_explicit = read & {*_TOTALS, *_READERS} and not read & {"getattr", "vars", "__dict__"}
    names &= read if only_if_read and is_explicit else {*vars(metric), *read}
    changed = [
        name
        for name, value in _attributes(metric, names).items()
        # An attribute that was made after the last `reset` is a setting, unless it can be filled.
        if (_digest(value) != cleared[name] if name in cleared else not isinstance(value, Hashable))
    ]
    return changed or _kept_elsewhere(metric, read)


def _kept_elsewhere(metric: Any, read: set[str]) -> list[str]:
    """Where an `update` that names neither total keeps its rows, though no `reset` clears them."""
    written = _names_in(metric, "update")
    if written & _TOTALS or not read:
        return []
    if "_counted_nothing" in vars(metric):
        return ["beside sum_metric and num_inst"]
    # A compiled metric's own `update` is not watched. It counts only by calling its base's.
    is_bypassed = "_store" in vars(metric) and "update" not in written
    return list(_attributes(metric, written & read)) if is_bypassed else []


def _names_in(metric: Any, *methods: str) -> set[str]:
    """The names in the subclass's own code for these methods, and in the functions it calls."""
    classes = [cls for cls in type(metric).__mro__ if cls not in metric._base.__mro__]
    scopes = [vars(cls) for cls in classes if "_is_built_in" not in vars(cls)]
    return code.names_in(scopes, methods)


def _attributes(metric: Any, names: set[str]) -> dict[str, object]:
    """Those of these names that stand for data of the metric or of its class."""
    wanted = sorted(names.difference(_BOOKKEEPING, metric._not_copied))
    found = {name: inspect.getattr_static(metric, name, NotImplemented) for name in wanted}
    data = {k: v for k, v in found.items() if v is not NotImplemented and not hasattr(v, "__get__")}
    return without_locks(data)


def _digest(value: object) -> str:
    """Equal for a value and its copy. A tensor's own pickle holds its address."""
    value = tensors.on_host(value) if tensors.is_tensor(value) else value
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except (TypeError, AttributeError, pickle.PicklingError):
        return repr(value)

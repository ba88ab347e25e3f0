"""What a checkpoint holds, whatever it is stored in: plain JSON and named arrays."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._core import members, settings
from metrix._core.base import EvalMetric
from metrix._core.checkpoints import attributes
from metrix._core.composite import CompositeEvalMetric
from metrix._core.create import create
from metrix._core.ledger import Holdings, Slot
from metrix._core.metric import Metric
from metrix._core.state import State
from metrix.accumulators import Count
from metrix.inputs._causes import Cause

VERSION = 1

_SLOTS = {
    "window": Slot(closed=False, shared=False),
    "closed": Slot(closed=True, shared=False),
    "shared_window": Slot(closed=False, shared=True),
    "shared_closed": Slot(closed=True, shared=True),
}
_TALLIES = ("rows", *(cause.name.lower() for cause in Cause))


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded. Nothing has been changed."""


class Contents(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, NDArray[Any]]


@contextlib.contextmanager
def errors_of(what: str) -> Iterator[None]:
    """Names the source in errors, and turns those of a malformed header into ours."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{what}: {error}") from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise CheckpointError(f"{what}: it is malformed ({error!r}); use another") from error


def check_version(version: int) -> None:
    if not 1 <= version <= VERSION:
        remedy = "upgrade metrix" if version > VERSION else "it is damaged"
        raise CheckpointError(f"its format is {version}, and this one reads {VERSION}; {remedy}")


def capture(metric: EvalMetric, *, keep_empty: bool) -> Contents:
    held = members.holdings(metric)
    entries, arrays = [], {}
    for number, member in enumerate(members.members(metric)):
        entry: dict[str, Any] = {"kind": settings.describe(member)}
        if isinstance(member, Metric):
            slots = {name: s for name, s in _SLOTS.items() if keep_empty or s in held[member]}
            entry |= {"slots": list(slots), "tallies": _TALLIES}
            better = member.higher_is_better
            entry["higher_is_better"] = None if better is None else bool(better)
            for name, slot in slots.items():
                state = held[member].get(slot, member._ledger.recipe.empty)
                arrays[f"{number}.{name}.tally"] = state.tally.limbs[: len(_TALLIES)]
                arrays |= _named(f"{number}.{name}.totals", state.totals)
        else:
            entry["attributes"] = attributes.encode(member)
        entries.append(entry)
    config = metric.get_config()
    return Contents({"config": config if _is_json(config) else None, "members": entries}, arrays)


def rebuild(stored: Contents) -> EvalMetric:
    config, kinds = stored.header["config"], [entry["kind"] for entry in stored.header["members"]]
    reason = "it is made of a function or another object that a file cannot hold"
    if isinstance(config, dict):
        try:
            metric = create(config)
        except (ValueError, TypeError) as error:
            reason = str(error)[:200]
        else:
            if list(map(settings.describe, members.members(metric))) == kinds:
                return _with_directions(metric, stored.header["members"])
            reason = "another class is registered under its name"
    raise CheckpointError(
        f"it holds {', '.join(kinds)}, which cannot be rebuilt ({reason}); make that metric, and "
        "pass it as like="
    )


def _with_directions(metric: EvalMetric, entries: Any) -> EvalMetric:
    """`higher_is_better` is no argument, and may have been set since the metric was made."""
    for member, entry in zip(members.members(metric), entries, strict=True):
        if isinstance(member, Metric) and entry["higher_is_better"] is not member.higher_is_better:
            member.higher_is_better = entry["higher_is_better"]
    return metric


def restore(metric: EvalMetric, stored: Contents) -> None:
    """Check all of it, and only then replace what the metric holds."""
    found, entries = members.members(metric), stored.header["members"]
    kinds, wanted = [entry["kind"] for entry in entries], list(map(settings.describe, found))
    if kinds != wanted:
        raise CheckpointError(
            f"it holds {', '.join(kinds)}, not {', '.join(wanted)}; use a metric made the same way"
        )
    steps: list[Callable[[], None]] = []
    unread = dict(stored.arrays)
    for number, (member, entry) in enumerate(zip(found, entries, strict=True)):
        if isinstance(member, Metric):
            held = _holdings(member._ledger.recipe.empty, number, entry, unread)
            steps.append(functools.partial(member._ledger.replace, held))
        else:
            steps.append(functools.partial(attributes.assign, member, attributes.decode(entry)))
    if unread:
        raise CheckpointError(f"no member has a place for its array {min(unread)}; it is damaged")
    with (
        metric._together() if isinstance(metric, CompositeEvalMetric) else contextlib.nullcontext()
    ):
        for step in steps:
            step()


def _holdings(empty: State, number: int, entry: Any, arrays: dict[str, NDArray[Any]]) -> Holdings:
    """One member's states, whose arrays are taken out of `arrays`."""

    def take(name: str, like: Any) -> NDArray[Any]:
        array = arrays.pop(name, None)
        if array is None or (array.shape, array.dtype) != (like.shape, like.dtype):
            raise CheckpointError(
                f"it has no array {name} of {like.dtype}{list(like.shape)}, which {empty.kind} "
                "needs; use a metric whose state is built the same way"
            )
        return array

    held = {}
    for name in entry["slots"]:
        tally = np.array(empty.tally.limbs)
        places = list(map(_TALLIES.index, entry["tallies"]))
        tally[places] = take(f"{number}.{name}.tally", tally[places])
        if not (np.isfinite(tally).all() and (tally[:, 0] >= 0).all()):
            raise CheckpointError("its row counts are impossible; it is damaged")
        leaves = [take(*each) for each in _named(f"{number}.{name}.totals", empty.totals).items()]
        totals = jax.tree.unflatten(jax.tree.structure(empty.totals), leaves)
        if tally.any():
            held[_SLOTS[name]] = State(totals, Count(tally), empty.kind)
    return held


def _named(prefix: str, totals: Any) -> dict[str, Any]:
    return {
        ".".join([prefix, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): leaf
        for path, leaf in jax.tree.leaves_with_path(totals)
    }


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(each) for key, each in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float | None)

"""What a checkpoint holds, whatever it is stored in: plain JSON and named arrays."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from metrix._core.checkpoints import version_1
from metrix._engine import store
from metrix._engine.state import State
from metrix._engine.store import SharedLock, Slot, StateStore, Transaction
from metrix._util.typing import HostArray, PyTree
from metrix.accumulators import Count
from metrix.inputs._causes import Cause

Json: TypeAlias = dict[str, Any]
NamedArrays: TypeAlias = dict[str, HostArray]

VERSION = 2

_SLOTS = {
    "window": Slot(closed=False, shared=False),
    "closed": Slot(closed=True, shared=False),
    "shared_window": Slot(closed=False, shared=True),
    "shared_closed": Slot(closed=True, shared=True),
}
_TALLIES = ("rows", *(cause.name.lower() for cause in Cause))


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded. The message says why, and nothing has been changed.

    >>> import metrix
    >>> metrix.Sum().load_state_dict({})  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    CheckpointError: cannot load this state dict: it has no version and header; ...
    """


class Contents(NamedTuple):
    header: Json
    arrays: NamedArrays
    version: int = VERSION


class Holder(Protocol):
    """One metric's rows, as they go into a checkpoint and come back."""

    kind: str
    shared: SharedLock

    def capture(self, prefix: str, keep_empty: bool) -> Contents:
        """Its entry in the header, and its arrays, whose names begin with `prefix`."""

    def check(self, prefix: str, stored: Contents) -> Callable[[Transaction], None]:
        """Take its arrays out of `stored`, and return the step that replaces what it holds."""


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
        raise CheckpointError(
            f"its format is {version}, and this one reads up to {VERSION}; {remedy}"
        )


def capture(holders: Sequence[Holder], *, keep_empty: bool) -> Contents:
    """What all members hold at one moment."""
    with _shared_lock(holders).lock:
        parts = [each.capture(str(number), keep_empty) for number, each in enumerate(holders)]
    arrays = {name: array for part in parts for name, array in part.arrays.items()}
    return Contents({"members": [part.header for part in parts]}, arrays)


def restore(holders: Sequence[Holder], stored: Contents) -> None:
    """Check all of it, and only then replace what the members hold."""
    entries, unread = stored.header["members"], dict(stored.arrays)
    kinds, wanted = kinds_of(stored, holders), [each.kind for each in holders]
    if kinds != wanted:
        raise CheckpointError(
            f"it holds {', '.join(kinds)}, not {', '.join(wanted)}; use a metric made the same way"
        )
    steps = [
        each.check(str(n), Contents(entries[n], unread, stored.version))
        for n, each in enumerate(holders)
    ]
    if unread:
        raise CheckpointError(f"no member has a place for its array {min(unread)}; it is damaged")
    with _shared_lock(holders).lock, store.Transaction() as changes:
        for step in steps:
            step(changes)


def kinds_of(stored: Contents, holders: Sequence[Holder]) -> list[str]:
    """The kinds of the stored members, to compare with those of these holders."""
    kinds = [entry["kind"] for entry in stored.header["members"]]
    if stored.version > 1:
        return kinds
    wanted = itertools.chain((each.kind for each in holders), itertools.repeat(""))
    return list(map(version_1.kind, kinds, wanted))


def _shared_lock(holders: Sequence[Holder]) -> SharedLock:
    return holders[0].shared if holders else SharedLock()


class StateHolder:
    """The `Holder` of a compiled metric. `summarizer` is the class that defines its state."""

    def __init__(self, held: StateStore, higher_is_better: bool | None, summarizer: type) -> None:
        self._summarizer = summarizer
        self._store, self._higher_is_better = held, higher_is_better
        self.kind, self.shared = held.spec.kind, held.shared
        self._slots = _SLOTS | {
            f"{name}_{age}": slot._replace(age=age)
            for age in range(1, held.last)
            for name, slot in _SLOTS.items()
            if not slot.closed
        }

    def capture(self, prefix: str, keep_empty: bool) -> Contents:
        (held,), arrays = store.holdings([self._store]), {}
        slots = {name: slot for name, slot in self._slots.items() if keep_empty or slot in held}
        for name, slot in slots.items():
            state = held.get(slot, self._store.spec.empty).as_tables()
            arrays[f"{prefix}.{name}.tally"] = state.tally.limbs[: len(_TALLIES)]
            arrays |= _named(f"{prefix}.{name}.totals", state.totals)
        better = None if self._higher_is_better is None else bool(self._higher_is_better)
        entry = {"kind": self.kind, "slots": list(slots), "tallies": _TALLIES}
        return Contents(entry | {"higher_is_better": better}, arrays)

    def check(self, prefix: str, stored: Contents) -> Callable[[Transaction], None]:
        def take(name: str, like: HostArray) -> HostArray:
            array = stored.arrays.pop(name, None)
            if stored.version == 1:
                array = version_1.array(array, name, like, self._summarizer)
            may_differ = int(self._store.spec.grows and like.dtype == np.uint32)  # The kept rows.
            wanted = like.shape[may_differ:], like.dtype
            if array is None or (array.shape[may_differ:], array.dtype) != wanted:
                raise CheckpointError(
                    f"it has no array {name} of {like.dtype}{list(like.shape)}, which {self.kind} "
                    "needs; use a metric whose state is built the same way"
                )
            return array

        empty, held = self._store.spec.empty, {}
        for name in stored.header["slots"]:
            tally = np.array(empty.tally.limbs)
            places = list(map(_TALLIES.index, stored.header["tallies"]))
            tally[places] = take(f"{prefix}.{name}.tally", tally[places])
            if not (np.isfinite(tally).all() and (tally[:, 0] >= 0).all()):
                raise CheckpointError("its row counts are impossible; it is damaged")
            wanted = _named(path := f"{prefix}.{name}.totals", empty.totals)
            if stored.version == 1 and f"{path}.folds.weights.limbs" in wanted:
                version_1.with_folds(
                    stored.arrays, path, len(wanted[f"{path}.folds.weights.limbs"])
                )
            arrays = [take(*each) for each in wanted.items()]
            totals = jax.tree.unflatten(jax.tree.structure(empty.totals), arrays)
            if tally.any():
                held[self._slots[name]] = State(totals, Count(tally))
        return lambda changes: self._store.replace(held, changes)


def _named(prefix: str, totals: PyTree) -> NamedArrays:
    return {
        ".".join([prefix, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): leaf
        for path, leaf in jax.tree.leaves_with_path(totals)
    }

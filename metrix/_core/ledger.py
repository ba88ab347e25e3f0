"""Keeps a metric's window and its closed windows, wherever their batches were reduced.

The global value is the merger of both, so keeping it costs an update nothing.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from metrix._core import programs
from metrix._core.placement import Placement, outside_any_mesh
from metrix._core.recipe import Leaves, Recipe
from metrix._core.state import State


class Slot(NamedTuple):
    """Which rows a state holds. `shared` ones are held by every process, so they count once."""

    closed: bool
    shared: bool


Holdings: TypeAlias = dict[Slot, State]


class Pending(Protocol):
    def flush(self) -> None: ...


@dataclasses.dataclass(eq=False)
class Lane:
    """The part of a ledger that lies on one placement."""

    window: Leaves
    closed: Leaves | None = None
    # Reads in progress. They wait for the device without the lock, and need the arrays kept.
    readers: int = 0
    # Whether the window may be waiting for an array that the caller's code is still computing.
    follows_caller: bool = False

    def spare_readers(self) -> None:
        held = self.window, self.closed
        self.window, self.closed = outside_any_mesh(jax.tree.map, jnp.copy, held)


class Ledger:
    """Hold `lock` to use it, unless a function says that it takes the lock itself."""

    recipe: Recipe

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._peers = weakref.WeakSet([self])
        self.lanes: dict[Placement, Lane] = {}
        self.host: Holdings = {}
        self.pending: set[Pending] = set()

    def lane(self, placement: Placement) -> Lane:
        lane = self.lanes.get(placement)
        if lane is None:
            lane = self.lanes[placement] = Lane(self.empty_on(placement))
        return lane

    def empty_on(self, placement: Placement) -> Leaves:
        return tuple(map(placement.copy_of, self.recipe.pack(self.recipe.empty)))

    def flush(self) -> None:
        for each in tuple(self.pending):
            each.flush()

    def replace(self, holdings: Holdings) -> None:
        """Forget everything but these host states. Takes the lock."""
        with self.lock:
            self.flush()  # Rows that wait in a composite's buffer are its other members' too.
            self.lanes, self.host = {}, dict(holdings)

    def add(self, state: State) -> None:
        """Merge a state into the window. Takes the lock."""
        placement = Placement.widest(jax.tree.leaves(state))
        is_shared = not (placement and placement.is_shared) and state.covers_all_processes()
        with self.lock:
            if placement is None or is_shared:
                _add(self.host, Slot(closed=False, shared=is_shared), on_host(state))
            else:
                run(programs.merge(self.recipe, placement), [self], placement, state)
                self.lanes[placement].follows_caller = True


def share_lock(ledgers: Sequence[Ledger]) -> None:
    """Give ledgers that are updated together one lock, so that an update is one step for all."""
    for ledger in ledgers[1:]:
        for peer in tuple(ledger._peers):
            peer.lock, peer._peers = ledgers[0].lock, ledgers[0]._peers
            peer._peers.add(peer)


def run(program: Any, ledgers: Sequence[Ledger], placement: Placement, operand: Any) -> list[Lane]:
    """Replace the ledgers' windows with what `program` makes of them and `operand`."""
    lanes = [ledger.lane(placement) for ledger in ledgers]
    for lane in lanes:
        if lane.readers:
            lane.spare_readers()
    results: list[list[Leaves]] = []
    try:
        # The old windows are consumed. Collecting the new ones from C leaves no moment at which
        # Ctrl-C could lose both.
        results.extend(map(outside_any_mesh, [program], [[x.window for x in lanes]], [operand]))
    finally:
        for windows in results:
            if isinstance(windows[0][0], jax.core.Tracer):
                raise TypeError(INSIDE_JIT)
            for lane, window in zip(lanes, windows, strict=True):
                lane.window = window
    return lanes


INSIDE_JIT = (
    "a metric keeps its own state only outside jit, scan, vmap and grad; inside them, carry "
    "state = metric.accumulate(state, labels, preds), and call metric.merge_state(state) outside"
)


def close_windows(ledgers: Sequence[Ledger]) -> None:
    """Start new windows, with one dispatch for each placement. Takes the shared lock."""
    with ledgers[0].lock:
        for ledger in ledgers:
            ledger.flush()
        for placement in dict.fromkeys(p for ledger in ledgers for p in ledger.lanes):
            present = [ledger for ledger in ledgers if placement in ledger.lanes]
            _close_lanes(present, placement)
        for ledger in ledgers:
            for slot in [slot for slot in ledger.host if not slot.closed]:
                _add(ledger.host, slot._replace(closed=True), ledger.host[slot])
                del ledger.host[slot]


def _close_lanes(ledgers: Sequence[Ledger], placement: Placement) -> None:
    lanes = [ledger.lanes[placement] for ledger in ledgers]
    for ledger, lane in zip(ledgers, lanes, strict=True):
        if lane.readers:
            lane.spare_readers()
        lane.closed = lane.closed or ledger.empty_on(placement)
    program = programs.close(tuple(ledger.recipe for ledger in ledgers), placement)
    pairs = outside_any_mesh(program, [(lane.window, lane.closed) for lane in lanes])
    for lane, pair in zip(lanes, pairs, strict=True):
        lane.window, lane.closed = pair


def read(ledgers: Sequence[Ledger], *, local: bool) -> list[State]:
    """Each ledger's window, or all that it holds, merged on the host. Takes the shared lock."""
    held = holdings(ledgers, local=local)
    return [
        functools.reduce(State.merge, each.values()) if each else ledger.recipe.empty
        for ledger, each in zip(ledgers, held, strict=True)
    ]


def holdings(ledgers: Sequence[Ledger], *, local: bool = False) -> list[Holdings]:
    """What each ledger holds at one moment, on the host. Takes the shared lock."""
    with ledgers[0].lock:
        for ledger in ledgers:
            ledger.flush()
        held = [
            {s: x for s, x in each.host.items() if not (local and s.closed)} for each in ledgers
        ]
        lanes = [lane for ledger in ledgers for lane in ledger.lanes.values()]
        on_device = [
            (into, Slot(closed, placement.is_shared), ledger.recipe, leaves)
            for ledger, into in zip(ledgers, held, strict=True)
            for placement, lane in ledger.lanes.items()
            for closed, leaves in ((False, lane.window), (True, lane.closed))
            if leaves and not (local and closed)
        ]
        for lane in lanes:
            lane.readers += 1
    try:
        for into, slot, recipe, leaves in on_device:
            _add(into, slot, recipe.unpack([np.array(leaf) for leaf in leaves]))
    finally:
        with ledgers[0].lock:
            for lane in lanes:
                lane.readers -= 1
    return held


def on_host(state: State) -> State:
    placement = Placement.widest(jax.tree.leaves(state))
    if placement and placement.is_shared:
        state = placement.put(state)
    copy: State = jax.tree.map(np.array, state)
    return copy


def _add(held: Holdings, slot: Slot, state: State) -> None:
    held[slot] = held[slot].merge(state) if slot in held else state

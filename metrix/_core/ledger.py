"""Keeps a metric's window and its closed windows, wherever their batches were reduced.

The global value is the merger of both, so keeping it costs an update nothing.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from metrix._core import programs
from metrix._core.placement import Placement
from metrix._core.recipe import Leaves, Recipe
from metrix._core.state import State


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
        self.window, self.closed = jax.tree.map(jnp.copy, (self.window, self.closed))


class Ledger:
    """Hold `lock` to use it, unless a function says that it takes the lock itself."""

    recipe: Recipe

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._peers = weakref.WeakSet([self])
        self.lanes: dict[Placement, Lane] = {}
        self.host_window: State | None = None
        self.host_closed: State | None = None
        self.pending: set[Pending] = set()

    def lane(self, placement: Placement) -> Lane:
        lane = self.lanes.get(placement)
        if lane is None:
            lane = self.lanes[placement] = Lane(self.empty_on(placement))
        return lane

    def empty_on(self, placement: Placement) -> Leaves:
        return tuple(placement.put([np.array(x) for x in self.recipe.pack(self.recipe.empty)]))

    def flush(self) -> None:
        for each in tuple(self.pending):
            each.flush()

    def clear(self) -> None:
        """Forget everything. Takes the lock."""
        with self.lock:
            self.flush()  # Rows that wait in a composite's buffer are its other members' too.
            self.lanes, self.host_window, self.host_closed = {}, None, None

    def add(self, state: State) -> None:
        """Merge a state into the window. Takes the lock."""
        on_device = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
        with self.lock:
            if on_device:
                placement = Placement.of(on_device[0])
                run(programs.merge(self.recipe, placement), [self], placement, state)
                self.lanes[placement].follows_caller = True
            else:
                self.host_window = _merged([self.host_window, on_host(state)])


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
        results.extend(map(program, [[lane.window for lane in lanes]], [operand]))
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
            ledger.host_closed = _merged([ledger.host_closed, ledger.host_window])
            ledger.host_window = None


def _close_lanes(ledgers: Sequence[Ledger], placement: Placement) -> None:
    lanes = [ledger.lanes[placement] for ledger in ledgers]
    for ledger, lane in zip(ledgers, lanes, strict=True):
        if lane.readers:
            lane.spare_readers()
        lane.closed = lane.closed or ledger.empty_on(placement)
    program = programs.close(tuple(ledger.recipe for ledger in ledgers), placement)
    for lane, pair in zip(lanes, program([(x.window, x.closed) for x in lanes]), strict=True):
        lane.window, lane.closed = pair


def read(ledgers: Sequence[Ledger], *, window: bool = True, closed: bool = False) -> list[State]:
    """Each ledger's window, closed windows or both, merged on the host. Takes the shared lock."""
    with ledgers[0].lock:
        for ledger in ledgers:
            ledger.flush()
        lanes = [lane for ledger in ledgers for lane in ledger.lanes.values()]
        parts = [_parts(ledger, window, closed) for ledger in ledgers]
        for lane in lanes:
            lane.readers += 1
    try:
        states = [_merged(map(on_host, each)) for each in parts]
    finally:
        with ledgers[0].lock:
            for lane in lanes:
                lane.readers -= 1
    return [state or ledger.recipe.empty for state, ledger in zip(states, ledgers, strict=True)]


def _parts(ledger: Ledger, window: bool, closed: bool) -> list[State]:
    on_device: list[Leaves | None] = []
    on_host = []
    if closed:
        on_device += [lane.closed for lane in ledger.lanes.values()]
        on_host.append(ledger.host_closed)
    if window:
        on_device += [lane.window for lane in ledger.lanes.values()]
        on_host.append(ledger.host_window)
    return [*filter(None, on_host), *map(ledger.recipe.unpack, filter(None, on_device))]


def on_host(state: State) -> State:
    copy: State = jax.tree.map(np.array, state)
    return copy


def _merged(states: Iterable[State | None]) -> State | None:
    present = [state for state in states if state is not None]
    return functools.reduce(State.merge, present) if present else None

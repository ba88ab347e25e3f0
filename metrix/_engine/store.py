"""Keeps a metric's window and its closed windows, wherever their batches were reduced.

The global value is the merger of both, so keeping it costs an update nothing. Whatever holds rows
is a `Cell`, and cells change only through a `Transaction`, so an exception loses nothing.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax
import numpy as np

from metrix._engine import programs
from metrix._engine.placement import Placement, Program, call
from metrix._engine.state import MetricSpec, Packed, State
from metrix._util.processes import jax_process_count
from metrix._util.typing import AnyArray

T = TypeVar("T")

INSIDE_JIT = (
    "a metric keeps its own state only outside jit, scan, vmap and grad; inside them, carry "
    "state = metric.accumulate(state, labels, preds), and call metric.merge_state(state) outside"
)
# A buffer may belong to a composite that nobody uses any more, so they must not pile up.
_MAX_BUFFERS = 8
_VALUE = itertools.repeat("value")


class Cell(Generic[T]):
    """A place for a value that is replaced as a whole, and never changed in place."""

    def __init__(self, value: T) -> None:
        self.value = value


class Transaction(dict[Cell[Any], Any]):
    """The next values of some cells. Looking up any other cell gives its present value.

    Hold the metric's lock around one. As a context manager, it commits if the block ends well.
    """

    def __missing__(self, cell: Cell[T]) -> T:
        return cell.value

    def commit(self) -> None:
        # Python handles a signal only between bytecodes, and this whole loop runs in C.
        any(map(setattr, self, _VALUE, self.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.commit()


class SharedLock:
    """A metric's lock. Metrics that are updated together share one, so that they change as one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._peers = weakref.WeakSet([self])

    def __reduce__(self) -> tuple[type["SharedLock"], tuple[()]]:
        return SharedLock, ()

    def share_with(self, other: "SharedLock") -> None:
        fewer, more = sorted((other, self), key=lambda each: len(each._peers))
        for peer in () if fewer.lock is more.lock else tuple(fewer._peers):
            peer.lock, peer._peers = more.lock, more._peers
            more._peers.add(peer)


class Slot(NamedTuple):
    """Which rows a state holds. Every process holds the `shared` ones, so they count once.

    In a rolling window, `age` is how many updates have come since.
    """

    closed: bool
    shared: bool
    age: int = 0


WINDOW = Slot(closed=False, shared=False)
Holdings: TypeAlias = dict[Slot, State]


class Buffer(Protocol):
    def flush(self, changes: Transaction) -> None: ...


class DeviceStates:
    """A metric's states on one placement. A cell of None stands for an empty state."""

    def __init__(self, spec: MetricSpec, placement: Placement) -> None:
        self._spec, self._placement = spec, placement
        self.empty: Packed = jax.tree.map(placement.copy_of, spec.pack(spec.empty))
        self.window: Cell[Packed | None] = Cell(None)
        self.closed: Cell[Packed | None] = Cell(None)
        # Batches that belong to the window, but have not been merged into it yet.
        self.summaries: Cell[tuple[State, ...]] = Cell(())
        # The last result that may be waiting for an array which the caller is still computing.
        self.follows_caller: AnyArray = None

    def defer(self, summary: State, changes: Transaction) -> None:
        changes[self.summaries] = (*changes[self.summaries], summary)
        if len(changes[self.summaries]) >= programs.SUMMARIES_PER_MERGE:
            self.merge_summaries(changes)

    def merge_summaries(self, changes: Transaction) -> None:
        by_shape: dict[object, list[State]] = {}
        for summary in changes[self.summaries]:
            shapes = tuple(leaf.shape for leaf in jax.tree.leaves(summary))
            by_shape.setdefault(shapes, []).append(summary)
        for alike in by_shape.values():
            program = programs.merge_summaries(self._spec, self._placement)
            padded = alike + alike[:1] * (programs.SUMMARIES_PER_MERGE - len(alike))
            window = changes[self.window] or self.empty
            changes[self.window] = call(program, window, padded, np.int32(len(alike)))
        changes[self.summaries] = ()


class GrowingStates(DeviceStates):
    """The same for a metric that keeps its rows. Its summaries are merged on the host."""

    def __init__(self, spec: MetricSpec, placement: Placement, on_host: Cell[Holdings]) -> None:
        super().__init__(spec, placement)
        self._on_host, self._slot = on_host, Slot(closed=False, shared=placement.is_shared)

    def defer(self, summary: State, changes: Transaction) -> None:
        waiting = changes[self.summaries]
        ready = tuple(itertools.takewhile(lambda each: each.tally.limbs.is_ready(), waiting))
        changes[self.summaries] = ready
        self.merge_summaries(changes)
        changes[self.summaries] = (*waiting[len(ready) :], summary)

    def merge_summaries(self, changes: Transaction) -> None:
        for summary in changes[self.summaries]:
            held = {self._slot: self._spec.empty} | changes[self._on_host]
            changes[self._on_host] = merged_into(held, self._slot, on_host(summary, copy=None))
        changes[self.summaries] = ()


class StateStore:
    """All that one metric holds. Hold its lock, `shared.lock`, to use it."""

    spec: MetricSpec
    # Whether the window holds only some `last` updates, each in a slot of its own.
    is_rolling, last = False, 1

    def __init__(self, shared: SharedLock, held: Holdings | None = None) -> None:
        self.shared = shared
        self.on_host: Cell[Holdings] = Cell(held or {})
        self.on_device: dict[Placement, DeviceStates] = {}
        self.buffers: Cell[tuple[Buffer, ...]] = Cell(())
        # The number of the next example, which picks its fold. A gap or a restart does no harm.
        self.num_examples = 0

    def on(self, placement: Placement) -> DeviceStates:
        if placement not in self.on_device:
            self.on_device[placement] = (
                GrowingStates(self.spec, placement, self.on_host)
                if self.spec.grows
                else DeviceStates(self.spec, placement)
            )
        return self.on_device[placement]

    def watch(self, buffer: Buffer, changes: Transaction) -> None:
        """Remember that some of this metric's rows wait in a buffer."""
        if buffer not in changes[self.buffers]:
            if len(changes[self.buffers]) >= _MAX_BUFFERS:
                self.flush(changes)
            changes[self.buffers] = (*changes[self.buffers], buffer)

    def flush(self, changes: Transaction) -> None:
        """Bring all rows that wait into the windows."""
        for buffer in changes[self.buffers]:
            buffer.flush(changes)
        changes[self.buffers] = ()
        for states in self.on_device.values():
            states.merge_summaries(changes)

    def end_update(self, changes: Transaction) -> None:
        """Called after each update, if the window `is_rolling`."""

    def parts(self, changes: Transaction) -> list[tuple[Slot, State | Packed]]:
        """All that it holds. The states on devices may still be being computed."""
        self.flush(changes)
        found: list[tuple[Slot, State | Packed]] = list(changes[self.on_host].items())
        for placement, states in self.on_device.items():
            for is_closed, cell in ((False, states.window), (True, states.closed)):
                if changes[cell]:
                    found.append((Slot(is_closed, placement.is_shared), changes[cell]))
        return found

    def close_on_host(self, changes: Transaction) -> None:
        held: Holdings = {}
        for slot, state in changes[self.on_host].items():
            held = merged_into(held, slot._replace(closed=True), state)
        changes[self.on_host] = held

    def replace(self, held: Holdings, changes: Transaction) -> None:
        """Forget everything but these host states."""
        for buffer in changes[self.buffers]:  # Its rows may be other metrics' too.
            buffer.flush(changes)
        changes.update({self.on_host: dict(held), self.buffers: ()})
        self.num_examples = 0
        for states in self.on_device.values():
            changes.update({states.window: None, states.closed: None, states.summaries: ()})

    def add_summary(self, summary: State, changes: Transaction) -> None:
        """Merge what NumPy made of a batch into the window."""
        held = {WINDOW: self.spec.empty} | changes[self.on_host]
        changes[self.on_host] = merged_into(held, WINDOW, summary)

    def add(self, packed: Packed, changes: Transaction) -> None:
        """Merge a state into the window."""
        placement = Placement.widest(jax.tree.leaves(packed))
        is_shared = not (placement and placement.is_shared) and self._is_everyones(packed)
        if placement is None or is_shared:
            held, slot = changes[self.on_host], Slot(closed=False, shared=is_shared)
            changes[self.on_host] = merged_into(held, slot, self.spec.unpack(on_host(packed)))
        else:
            states = self.on(placement)
            window = changes[states.window] or states.empty
            merged = call(programs.merge(self.spec.form, placement), window, packed)
            changes[states.window], states.follows_caller = _concrete(merged), merged.sums

    def _is_everyones(self, packed: Packed) -> bool:
        if jax_process_count() == 1:
            return False
        *rows, shared = self.spec.unpack(on_host(packed)).tally.value.tolist()
        if 0 < shared < sum(rows):
            raise ValueError(
                "this state mixes rows that all_reduce took from every process with rows of this "
                "process alone, which sync could not tell apart; pass each to merge_state by itself"
            )
        return bool(shared)


def reduce_batch(
    program: Program,
    targets: Sequence[DeviceStates],
    inputs: Sequence[AnyArray],
    changes: Transaction,
) -> jax.Array:
    """Run an update program. Returns an array that is ready when the inputs have been read."""
    results = call(program, [changes[each.window] or each.empty for each in targets], inputs)
    for states, result in zip(targets, results, strict=True):
        if isinstance(result, Packed):
            changes[states.window] = result
        else:
            states.defer(result, changes)
    done: jax.Array = result.sums if isinstance(result, Packed) else result.tally.limbs
    return _concrete(done)


def close_windows(stores: Sequence[StateStore], changes: Transaction) -> None:
    """Start new windows. One program for all members would be slow to compile for many."""
    for store in stores:
        store.flush(changes)
        store.close_on_host(changes)
        for placement, states in store.on_device.items():
            if window := changes[states.window]:
                program = programs.merge(store.spec.form, placement)
                closed = call(program, changes[states.closed] or states.empty, window)
                changes[states.window], changes[states.closed] = None, _concrete(closed)


def holdings(stores: Sequence[StateStore], *, local: bool = False) -> list[Holdings]:
    """What stores that share a lock hold at one moment, on the host. It takes the lock itself."""
    if not stores:
        return []
    # These changes are never committed, so a signal handler may read in the middle of an update.
    changes = Transaction()
    with stores[0].shared.lock:
        found = [store.parts(changes) for store in stores]
    results = []
    for store, parts in zip(stores, found, strict=True):  # The device is awaited without the lock.
        held: Holdings = {}
        for slot, part in parts:
            if not (local and slot.closed):
                state = store.spec.unpack(on_host(part)) if isinstance(part, Packed) else part
                held = merged_into(held, slot, state)
        results.append(held)
    return results


def read(stores: Sequence[StateStore], *, local: bool) -> list[State]:
    """Each store's window, or all that it holds, as one host state. It takes the lock itself."""
    return [
        functools.reduce(State.merge, held.values()) if held else store.spec.empty
        for store, held in zip(stores, holdings(stores, local=local), strict=True)
    ]


def on_host(state: T, *, copy: bool | None = True) -> T:
    def fetched(leaf: AnyArray) -> AnyArray:
        is_whole = getattr(leaf, "is_fully_replicated", True)
        return np.array(leaf if is_whole else Placement.of(leaf).put(leaf), copy=copy)

    with jax.transfer_guard_device_to_host("allow"):
        on_host: T = jax.tree.map(fetched, state)
    return on_host


def merged_into(held: Holdings, slot: Slot, state: State) -> Holdings:
    return held | {slot: held[slot].merge(state) if slot in held else state}


def _concrete(result: T) -> T:
    if isinstance(jax.tree.leaves(result)[0], jax.core.Tracer):
        raise TypeError(INSIDE_JIT)
    return result

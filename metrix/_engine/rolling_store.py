"""A store whose window is only the last few updates."""

from typing import NamedTuple

from metrix._engine import programs
from metrix._engine.placement import Placement, call
from metrix._engine.state import Packed, State
from metrix._engine.store import (
    Cell,
    Holdings,
    SharedLock,
    Slot,
    StateStore,
    Transaction,
    merged_into,
)


class _Part(NamedTuple):
    """Rows of one update, packed on a placement or unpacked on the host."""

    placement: Placement | None
    is_shared: bool
    state: Packed | State


class RollingStore(StateStore):
    """Keeps each of the `last` updates apart. Older ones join the closed windows."""

    is_rolling = True

    def __init__(self, shared: SharedLock, last: int) -> None:
        super().__init__(shared)
        self.last = last
        # The newest update comes first.
        self._recent: Cell[tuple[list[_Part], ...]] = Cell(())

    def end_update(self, changes: Transaction) -> None:
        self.flush(changes)
        held = changes[self.on_host]
        parts = [_Part(None, slot.shared, x) for slot, x in held.items() if not slot.closed]
        changes[self.on_host] = {slot: x for slot, x in held.items() if slot.closed}
        for placement, states in self.on_device.items():
            if changes[states.window]:
                parts.append(_Part(placement, placement.is_shared, changes[states.window]))
                changes[states.window] = None
        changes[self._recent] = (parts, *changes[self._recent])
        self._keep(self.last, changes)

    def close_on_host(self, changes: Transaction) -> None:
        self._keep(0, changes)
        super().close_on_host(changes)

    def _keep(self, count: int, changes: Transaction) -> None:
        recent, changes[self._recent] = changes[self._recent], changes[self._recent][:count]
        for placement, is_shared, state in (part for parts in recent[count:] for part in parts):
            if placement is None:
                assert isinstance(state, State)
                slot = Slot(closed=True, shared=is_shared)
                changes[self.on_host] = merged_into(changes[self.on_host], slot, state)
            else:
                cell = self.on(placement).closed
                program = programs.merge(self.spec.form, placement)
                changes[cell] = call(program, changes[cell], state) if changes[cell] else state

    def parts(self, changes: Transaction) -> list[tuple[Slot, State | Packed]]:
        return super().parts(changes) + [
            (Slot(closed=False, shared=part.is_shared, age=age), part.state)
            for age, parts in enumerate(changes[self._recent])
            for part in parts
        ]

    def replace(self, held: Holdings, changes: Transaction) -> None:
        super().replace({slot: state for slot, state in held.items() if slot.closed}, changes)
        recent: list[list[_Part]] = [[] for _ in range(self.last)]
        for slot, state in held.items():
            if not slot.closed:
                recent[slot.age].append(_Part(None, slot.shared, state))
        changes[self._recent] = tuple(recent)

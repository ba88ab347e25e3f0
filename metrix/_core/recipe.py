"""A metric's pure part, by which equal metrics share their compiled programs."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from metrix._core.state import State
from metrix.accumulators import Count, merge
from metrix.inputs._gate import TALLY_SIZE, Gate, admit
from metrix.inputs._layout import Arrays

MAX_STATE_BYTES = 256 * 2**20

Leaves: TypeAlias = Sequence[Any]


class Recipe:
    """`metric` is a copy that holds no data, and `settings` all that its `summarize` may read."""

    def __init__(self, metric: Any, gate: Gate, kind: str, settings: Hashable) -> None:
        self.gate, self.kind, self.title = gate, kind, type(metric).__name__
        self._metric, self._key = metric, (type(metric), gate, kind, settings)
        self._hash = hash(self._key)
        totals = metric.empty()
        size = sum(math.prod(np.shape(leaf)) * 4 for leaf in jax.tree.leaves(totals))
        if size > MAX_STATE_BYTES:
            raise ValueError(
                f"{kind} would need a state of {size / 2**20:,.0f} MB, and the limit is "
                f"{MAX_STATE_BYTES // 2**20} MB; {metric._ways_to_shrink}"
            )
        self.empty = State(totals, Count.empty((TALLY_SIZE,)), kind)
        self._structure: Any = jax.tree.structure(self.empty)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key == other._key

    def check(self, state: Any) -> State:
        """`state`, if it is one of this metric."""
        if not isinstance(state, State) or state.kind != self.kind:
            found = f"one of {state.kind}" if isinstance(state, State) else type(state).__name__
            raise TypeError(f"expected a state of {self.kind}, as its init() gives; got {found}")
        for leaf, empty in zip(self.pack(state), self.pack(self.empty), strict=True):
            if np.shape(leaf) != empty.shape:
                raise ValueError(
                    f"a state of {self.kind} has an array of shape {np.shape(leaf)} in place of "
                    f"{empty.shape}; for states stacked by vmap, pmap or scan, take one with "
                    "jax.tree.map(lambda x: x[i], state)"
                )
        return state

    def pack(self, state: State) -> Leaves:
        """The state's arrays, which cost less to pass to a compiled program than the pytree."""
        return tuple(jax.tree.leaves(state))

    def unpack(self, leaves: Leaves) -> State:
        state: State = jax.tree.unflatten(self._structure, leaves)
        return state

    def absorb(self, state: State, rows: Any, tally: Count) -> State:
        totals = self._metric._absorb(state.totals, rows)
        if _shapes(totals) != _shapes(self.empty.totals):
            raise TypeError(
                f"{self.title}.summarize gives a state shaped {_shapes(totals)}, but its empty() "
                f"is shaped {_shapes(self.empty.totals)}"
            )
        return State(totals, merge(state.tally, tally), self.kind)


def absorb(
    recipes: Sequence[Recipe], states: Sequence[State], batch: Arrays, *, flat: bool = False
) -> list[State]:
    """Each state with the batch in it. A `flat` batch has been reshaped to one axis of rows."""
    admitted = admit([recipe.gate.flat() if flat else recipe.gate for recipe in recipes], batch)
    each = zip(recipes, states, admitted, strict=True)
    return [recipe.absorb(state, rows, tally) for recipe, state, (rows, tally) in each]


@functools.lru_cache(maxsize=256)
def accumulator(recipes: tuple[Recipe, ...]) -> Any:
    """`absorb`, compiled in a way that can nest in any JAX transformation."""
    return jax.jit(functools.partial(absorb, recipes))


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

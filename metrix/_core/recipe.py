"""A metric's pure part, by which equal metrics share their compiled programs."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from metrix._core.placement import partitioned_by_compiler
from metrix._core.state import State
from metrix._kernels import limbs
from metrix.accumulators import Count, merge
from metrix.inputs._gate import TALLY_SIZE, Gate, admit
from metrix.inputs._layout import Arrays

MAX_STATE_BYTES = 256 * 2**20
_MAX_PACKED = 256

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
        self._leaves, structure = jax.tree.flatten(self.empty)
        self._structure: Any = structure
        self._is_packed = [x.dtype == np.float32 and x.size <= _MAX_PACKED for x in self._leaves]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key == other._key

    def check(self, state: Any) -> State:
        """`state`, if it is one of this metric."""
        if not isinstance(state, State) or state.kind != self.kind:
            found = f"one of {state.kind}" if isinstance(state, State) else type(state).__name__
            raise TypeError(f"expected a state of {self.kind}, as its init() gives; got {found}")
        for leaf, empty in zip(jax.tree.leaves(state), self._leaves, strict=True):
            if np.shape(leaf) != empty.shape:
                raise ValueError(
                    f"a state of {self.kind} has an array of shape {np.shape(leaf)} in place of "
                    f"{empty.shape}; for states stacked by vmap, pmap or scan, take one with "
                    "jax.tree.map(lambda x: x[i], state)"
                )
        return state

    def pack(self, state: State) -> Leaves:
        """The state's small arrays in one, and then its others. A dispatch pays for each."""
        each = list(zip(jax.tree.leaves(state), self._is_packed, strict=True))
        small = [leaf.ravel() for leaf, is_packed in each if is_packed]
        return limbs.namespace(*small).concatenate(small), *(x for x, packed in each if not packed)

    def unpack(self, packed: Leaves) -> State:
        small, large, start, leaves = packed[0], iter(packed[1:]), 0, []
        for like, is_packed in zip(self._leaves, self._is_packed, strict=True):
            stop = start + like.size * is_packed
            leaves.append(small[start:stop].reshape(like.shape) if is_packed else next(large))
            start = stop
        state: State = jax.tree.unflatten(self._structure, leaves)
        return state

    def next_window(self, closed: State) -> State:
        return State(self._metric._next_window(closed.totals), self.empty.tally, self.kind)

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
    gates = [recipe.gate.flat() if flat else recipe.gate for recipe in recipes]

    def run(states: Sequence[State], batch: Arrays) -> list[State]:
        each = zip(recipes, states, admit(gates, batch), strict=True)
        return [recipe.absorb(state, rows, tally) for recipe, state, (rows, tally) in each]

    return partitioned_by_compiler(run, states, batch)


@functools.lru_cache(maxsize=256)
def accumulator(recipes: tuple[Recipe, ...]) -> Any:
    """`absorb`, compiled in a way that can nest in any JAX transformation."""
    return jax.jit(functools.partial(absorb, recipes))


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

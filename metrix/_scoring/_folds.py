"""A model's metrics with each fold of the examples left out in turn, in constant memory."""

import collections
import copy
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._core.base import EvalMetric
from metrix._core.composite import is_compiled
from metrix._engine.state import State
from metrix._scoring._batch import Batch
from metrix._scoring._examples import Examples
from metrix._scoring._scorer import Scorer

FOLDS = 64
_PLAIN_FOLDS = 16  # Each costs a metric that can't merge one more pass over the rows.
_FEWEST_FOLDS = 8
_MAX_BYTES = 64 * 2**20  # For one model's states.
_MOST_WAITING, _WAITING_BYTES = 256, 16 * 2**20


class LeftOut(NamedTuple):
    """`values[k]` is a metric without fold `k`, which has `sizes[k]` examples."""

    values: NDArray[np.float64]
    sizes: NDArray[np.int64]


class Folds:
    """Compiled metrics keep a state for each fold, and merge the others'. A metric that can't
    merge keeps a copy of itself for each fold, which sees all the other folds.
    """

    def __init__(self, scorer: Scorer) -> None:
        """`scorer` must be prepared, and have seen no rows."""
        blank = copy.deepcopy(scorer.members)
        for member in blank:
            if hasattr(member, "on_invalid"):
                member.on_invalid = "skip"
        merging: list[Any] = [each for each in blank if can_merge(each)]
        plain = [each for each in blank if each not in merging]
        size = sum(x.nbytes for each in merging for x in jax.tree.leaves(each._store.spec.empty))
        self._count = FOLDS
        while self._count > _FEWEST_FOLDS and self._count * size > _MAX_BYTES:
            self._count //= 2
        self._count = min(self._count, _PLAIN_FOLDS) if plain else self._count
        self._within: dict[int, Scorer] = collections.defaultdict(lambda: Scorer(merging, ()))
        self._without = [
            Scorer(plain, scorer.list_takers) for _ in range(self._count if plain else 0)
        ]
        self._sizes = np.zeros(self._count, np.int64)
        self._dealt = 0
        self._waiting: list[Examples] = []

    def update(self, batch: Batch, outputs: Any) -> None:
        """All arrays but the inputs must be NumPy's, and stay as they are."""
        examples = Examples.of(batch, outputs)
        if self._waiting and not examples.can_follow(self._waiting[-1]):
            self._flush()
        self._waiting.append(examples)
        # Dealing out a few rows costs as much as dealing out thousands.
        held = sum(each.nbytes for each in self._waiting)
        if len(self._waiting) >= _MOST_WAITING or held >= _WAITING_BYTES:
            self._flush()

    def _flush(self) -> None:
        examples, self._waiting = Examples.joined(self._waiting), []
        rows = np.flatnonzero(examples.sizes)
        folds = self._deal(len(rows))
        np.add.at(self._sizes, folds, examples.sizes[rows])
        for fold in np.unique(folds).tolist():
            self._within[fold].update(*examples.take(rows[folds == fold]))
        for fold, scorer in enumerate(self._without):
            if len(others := rows[folds != fold]):
                scorer.update(*examples.take(others))

    def left_out(self) -> dict[str, LeftOut]:
        with warnings.catch_warnings(action="ignore"):  # The whole stream's value has given them.
            if self._waiting:
                self._flush()
            return self._left_out()

    def _left_out(self) -> dict[str, LeftOut]:
        used = np.flatnonzero(self._sizes).tolist()
        found = [self._without[fold].values() if self._without else {} for fold in used]
        for copies in zip(*(self._within[fold].members for fold in used), strict=True):
            members: Sequence[Any] = copies
            states = [member._read(local=True) for member in members]
            rests = _all_but_each(states, members[0]._store.spec.empty)
            for values, rest in zip(found, rests, strict=True):
                values.update(members[0]._holding(rest).get_name_value())
        return {
            name: LeftOut(np.array([each[name] for each in found], np.float64), self._sizes[used])
            for name in found[0]
            if len({np.shape(each[name]) if name in each else None for each in found}) == 1
        }

    def _deal(self, count: int) -> NDArray[np.int64]:
        """The next examples' folds. Each round is shuffled anew, so that no period in the data
        lines up with them, and by its number alone, so that batching doesn't matter.
        """
        first, start = divmod(self._dealt, self._count)
        self._dealt += count
        rounds = range(first, -(-self._dealt // self._count))
        dealt = [np.random.default_rng(each).permutation(self._count) for each in rounds]
        return np.concatenate(dealt)[start : start + count]


def can_merge(member: EvalMetric) -> bool:
    return is_compiled(member, "update", "get", "get_name_value")


def _all_but_each(states: Sequence[State], empty: State) -> list[State]:
    before = itertools.accumulate(states[:-1], State.merge, initial=empty)
    after = list(itertools.accumulate(states[:0:-1], State.merge, initial=empty))
    return list(map(State.merge, before, reversed(after)))

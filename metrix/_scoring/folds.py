"""Finds a model's metrics with each fold of the examples left out, as a jackknife needs."""

import collections
import copy
import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeGuard

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._core.base import EvalMetric
from metrix._core.composite import is_compiled
from metrix._core.metric import Metric
from metrix._engine.state import State
from metrix._models import Outputs
from metrix._scoring.batch import Batch, kept_rows
from metrix._scoring.scorer import Scorer
from metrix._util.typing import HostArray, PyTree

FOLDS = 64
_PLAIN_FOLDS = 16  # A metric that can't merge sees each row once for every fold.
_FEWEST_FOLDS = 8
_MAX_BYTES = 64 * 2**20  # This limits the states of one model's folds.
_MOST_WAITING, _WAITING_BYTES = 256, 16 * 2**20


class LeftOut(NamedTuple):
    """`values[k]` is a metric without fold `k`, which has `sizes[k]` examples."""

    values: NDArray[np.float64]
    sizes: NDArray[np.int64]


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labels and outputs on the host, from which examples can be picked.

    If the outputs don't divide into examples, as one loss for the batch doesn't, the whole batch
    counts as one example.

    Attributes:
        arrays: the leaves of the labels, outputs, mask, weights and group ids.
        structure: how those are nested.
        entries: how many entries along its first axis each array has for one example. That is
            several where tokens are flattened, and 0 where all examples share the array.
        sizes: how many examples each stands for, which is 0 for a masked one.
    """

    arrays: list[HostArray]
    structure: PyTree
    entries: list[int]
    sizes: NDArray[np.int64]

    @classmethod
    def of(cls, batch: Batch, outputs: Outputs) -> Self:
        sizes = kept_rows(batch).astype(np.int64)

        def entries(x: HostArray) -> int:
            return len(x) // len(sizes) if x.ndim and len(x) % len(sizes) == 0 else 0

        parts = batch.labels, outputs, batch.mask, batch.weight, batch.group
        arrays, structure = jax.tree.flatten(parts)
        if all(map(entries, jax.tree.leaves(parts[:2]))):
            return cls(arrays, structure, list(map(entries, arrays)), sizes)
        return cls(arrays, structure, [0] * len(arrays), sizes.sum(keepdims=True))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The parts as one. Each must be able to follow the one before it."""
        if len(parts) == 1:
            return parts[0]
        arrays = list(map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))
        sizes = np.concatenate([part.sizes for part in parts])
        return dataclasses.replace(parts[0], arrays=arrays, sizes=sizes)

    def can_follow(self, other: Self) -> bool:
        return all(self.entries) and self._layout == other._layout

    def take(self, rows: NDArray[np.intp]) -> tuple[Batch, Outputs]:
        """These examples' batch, without inputs, and their outputs."""
        labels, outputs, mask, weight, group = self.structure.unflatten(
            x[(rows[:, None] * each + np.arange(each)).ravel()] if each else x
            for x, each in zip(self.arrays, self.entries, strict=True)
        )
        return Batch(None, labels, mask=mask, weight=weight, group=group), outputs

    @property
    def _layout(self) -> object:
        # Strings of any length can be joined.
        types = [x.dtype.kind if x.dtype.kind == "U" else x.dtype for x in self.arrays]
        return self.structure, self.entries, [x.shape[1:] for x in self.arrays], types


class Folds:
    """Deals examples into folds, in memory that does not grow with their number.

    A compiled metric keeps a state for each fold, and merges all but one of them at the end. Any
    other metric is copied for each fold, and the copy sees the examples of all the other folds.
    """

    def __init__(self, scorer: Scorer) -> None:
        """`scorer` must be prepared, and have seen no rows."""
        blank = copy.deepcopy(scorer.members)
        for member in blank:
            if hasattr(member, "on_invalid"):
                member.on_invalid = "skip"
        merging = [each for each in blank if can_merge(each)]
        self._derived = [each for each in blank if each._is_derived]
        plain = [each for each in blank if each not in merging + self._derived]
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

    def update(self, batch: Batch, outputs: Outputs) -> None:
        """Add a batch. Its labels and the outputs must be NumPy arrays that will not change."""
        examples = Examples.of(batch, outputs)
        if self._waiting and not examples.can_follow(self._waiting[-1]):
            self._flush()
        self._waiting.append(examples)
        # Batches are gathered first, since dealing a few rows costs as much as thousands.
        held = sum(x.nbytes for each in self._waiting for x in each.arrays)
        if len(self._waiting) >= _MOST_WAITING or held >= _WAITING_BYTES:
            self._flush()

    def _flush(self) -> None:
        examples, self._waiting = Examples.joined(self._waiting), []
        rows = np.flatnonzero(examples.sizes)
        folds = deal(self._dealt, len(rows), self._count)
        self._dealt += len(rows)
        np.add.at(self._sizes, folds, examples.sizes[rows])
        for fold in np.unique(folds).tolist():
            self._within[fold].update(*examples.take(rows[folds == fold]))
        for fold, scorer in enumerate(self._without):
            if len(others := rows[folds != fold]):
                scorer.update(*examples.take(others))

    def left_out(self) -> dict[str, LeftOut]:
        with warnings.catch_warnings(action="ignore"):  # Reading the whole value gives them.
            if self._waiting:
                self._flush()
            return self._left_out()

    def _left_out(self) -> dict[str, LeftOut]:
        used = np.flatnonzero(self._sizes).tolist()
        found = [self._without[fold].values() if self._without else {} for fold in used]
        for copies in zip(*(self._within[fold].members for fold in used), strict=True):
            members = [each for each in copies if can_merge(each)]
            states = [member._read(local=True) for member in members]
            rests = _all_but_each(states, members[0]._store.spec.empty)
            for values, rest in zip(found, rests, strict=True):
                values.update(members[0]._holding(rest).get_name_value())
        for values, member in itertools.product(found, self._derived):
            values.update(member._derive(values))
        return {
            name: LeftOut(np.array([each[name] for each in found], np.float64), self._sizes[used])
            for name in found[0]
            if len({np.shape(each[name]) if name in each else None for each in found}) == 1
        }


def deal(dealt: int, count: int, folds: int) -> NDArray[np.int64]:
    """The folds of the `count` examples that follow the first `dealt`.

    Each round of dealing is shuffled, so that no period in the data lines up with the folds. The
    shuffle depends only on the round's number, so that batching doesn't matter.
    """
    first, start = divmod(dealt, folds)
    rounds = range(first, (dealt + count) // folds + 1)
    shuffles = [np.random.default_rng(each).permutation(folds) for each in rounds]
    return np.concatenate(shuffles)[start : start + count]


def can_merge(member: EvalMetric) -> TypeGuard[Metric]:
    """Whether merged states of this metric give the value that it would report itself."""
    return is_compiled(member, "update", "get", "get_name_value")


def _all_but_each(states: Sequence[State], empty: State) -> list[State]:
    """For each state, the merger of all the others, from running mergers in both directions."""
    before = itertools.accumulate(states[:-1], State.merge, initial=empty)
    after = list(itertools.accumulate(states[:0:-1], State.merge, initial=empty))
    return list(map(State.merge, before, reversed(after)))

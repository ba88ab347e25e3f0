"""A state for each fold of the examples, from which a jackknife leaves one out at a time."""

from typing import Any, Self

import jax
import numpy as np
from jax import Array

from metrix._util.arrays import xp
from metrix._util.typing import AnyArray, PyTree
from metrix.accumulators._base import Accumulator, merge
from metrix.accumulators._sums import Count

# The first few examples get a fold each, since a few have most to lose by sharing one.
DEALT_IN_ORDER = 16
_CLOCK_PERIOD = 2**23  # Two readings add up exactly in float32.


def fold_of(clusters: AnyArray, count: int, seed: int = 0) -> AnyArray:
    """The fold of each int32 cluster id. An example that has no cluster has its number, inverted.

    The folds are random. Dealing in turn would give each fold the same mix of sorted data.
    """
    numbers = xp.where(clusters < 0, ~clusters, clusters).astype(np.uint32)
    folds = xp.where(
        numbers < DEALT_IN_ORDER,
        numbers,
        _scrambled(numbers ^ _scrambled(np.array([seed], np.uint32))),
    )
    return (folds % np.uint32(count)).astype(np.int32)


def _scrambled(words: AnyArray) -> AnyArray:
    """The last step of Appleby's MurmurHash3, which takes 0 to 0."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        words = (words ^ words >> shift) * np.uint32(factor)
    return words


class Folds(Accumulator):
    """Another state, once for each fold.

    Attributes:
        parts: that state, with a leading axis of folds.
        weights: the weight of each fold's rows.
        has_clusters: 1 if the caller named any cluster, and otherwise 0.
        clock: how far the numbering of its examples has come. Unlike the weights, it is the same
            for all metrics of those examples, whose folds must match for a derived value.
    """

    parts: PyTree
    weights: Count
    has_clusters: AnyArray
    clock: AnyArray

    def merge(self, other: "Folds | Dealt") -> Self:
        has_clusters = xp.maximum(self.has_clusters, other.has_clusters)
        theirs, clock = (other.parts, other.weights), xp.maximum(self.clock, other.clock)
        if isinstance(other, Folds):
            # States that were filled apart each numbered their examples from 0, and would put
            # those of one number into one fold. A named cluster must keep its fold, though.
            count, clock = len(self.weights.limbs), (self.clock + other.clock) % _CLOCK_PERIOD
            turn = _scrambled(self.clock[None].astype(np.uint32)) % np.uint32(count)
            shift = xp.where(has_clusters > 0, 0, turn.astype(np.int32))
            source = (np.arange(count, dtype=np.int32) + shift) % count
            theirs = jax.tree.map(lambda x: xp.take(x, source, axis=0, mode="clip"), theirs)
        parts, weights = merge((self.parts, self.weights), theirs)
        return type(self)(parts, weights, has_clusters, clock.astype(np.float32))


class Dealt(Accumulator):
    """One batch's `Folds`, whose examples were numbered to follow those before them."""

    parts: PyTree
    weights: Count
    has_clusters: AnyArray
    clock: AnyArray

    @classmethod
    def of(cls, parts: PyTree, weights: Count, clusters: Array, keep: Array) -> Self:
        """From the folds' states and weights, and each row's cluster and whether it counts."""
        is_named = clusters >= 0
        clock = (~clusters % _CLOCK_PERIOD + 1).max(where=keep & ~is_named, initial=0)
        return cls(parts, weights, (keep & is_named).any().astype("f4"), clock.astype("f4"))

    def merge(self, other: Any) -> Any:
        return other.merge(self)


def all_but_each(stacked: PyTree, empty: PyTree) -> PyTree:
    """For each state along a leading axis, the merger of the others. `empty` has that axis too."""
    count = len(jax.tree.leaves(stacked)[0])
    if count == 1:
        return empty
    half, even = (count + 1) // 2, _joined(stacked, empty)
    first, second = (jax.tree.map(lambda x, at=at: x[at : at + half], even) for at in (0, half))
    outside = all_but_each(merge(first, second), empty)
    both = _joined(merge(outside, second), merge(outside, first))
    return jax.tree.map(lambda x: x[:count], both)


def _joined(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), a, b)

"""Sums over the rows of a batch, in float64."""

import collections
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import reduce, shards
from metrix._kernels.limbs import in_float64
from metrix._util.arrays import is_on_host, scattered
from metrix._util.typing import Shape

_FEW_ROWS = 8192
# So few counts cross between devices in float64, and share a message with the other sums.
_FEW_SEGMENTS = 4096
# A CPU adds up one float sum along a block in eight lanes, so no float32 partial sum has more than
# 16 terms. That keeps it within 1e-6 at the very worst.
_BLOCK = (128,)
# Several float sums get lanes only across short blocks, and only while the loop is small.
_SHORT, _MOST_TOGETHER = (8, 16), 5


class Segments(NamedTuple):
    """Each row's destination. A row whose id is outside `range(size)` goes nowhere."""

    ids: Array
    size: int

    def sum(self, x: Array) -> Array:
        if is_on_host(x, self.ids):
            return self._on_host(x, 0, "add")
        return jax.ops.segment_sum(x, *self)

    def max(self, keys: Array) -> Array:
        """The greatest of each segment's integers, or without any, the least integer."""
        if is_on_host(keys, self.ids):
            return self._on_host(keys, np.iinfo(keys.dtype).min, "max")
        return jax.ops.segment_max(keys, *self)

    def _on_host(self, x: Array, start: int, how: Literal["add", "max"]) -> Array:
        table = np.full((self.size, *x.shape[1:]), start, x.dtype)
        return scattered(table, np.where(self.ids < 0, self.size, self.ids), x, how)


@in_float64
def sums(terms: Sequence[Array], segments: Segments | None = None) -> list[Array]:
    """Each term's sum along the first axis, over all rows or over each segment of them.

    Flags are counted. A float32 term is summed to within 1e-6 of the sum of its sizes, so one whose
    values may cancel must come in float64. Terms of one shape are read in one pass.
    """
    by_shape: dict[object, dict[int, Array]] = collections.defaultdict(dict)
    for term in terms:
        by_shape[term.shape][id(term)] = term.astype(jnp.int32) if term.dtype == bool else term
    found: dict[int, Array] = {}
    for alike in by_shape.values():
        if segments is None:
            totals = shards.summed(_in_one_pass, list(alike.values()))
        else:
            totals = [_by_segment(x, segments) for x in alike.values()]
        found.update(zip(alike, totals, strict=True))
    return [_as_float(found[id(term)], len(term)) for term in terms]


def _by_segment(term: Array, segments: Segments) -> Array:
    if (
        term.dtype == jnp.int32
        and segments.size <= _FEW_SEGMENTS
        and shards.count(segments.ids) > 1
    ):
        return segments.sum(term.astype(jnp.float64)).astype(jnp.int32)
    return segments.sum(_widened(term))


def _in_one_pass(terms: list[Array]) -> list[Array]:
    if is_on_host(terms):
        return [x.sum(axis=0, dtype=np.float64) for x in terms]
    if len(terms[0]) == 1:  # Even this reduction would cost a launch on a GPU.
        return [x[0] for x in terms]
    if len(terms[0]) <= _FEW_ROWS and all(x.dtype == jnp.int32 for x in terms):
        # A float32 holds such counts, and converting each of them later would take a kernel.
        return reduce.fused([reduce.total(x.astype(jnp.float32)) for x in terms], 0)
    if terms[0].ndim > 1 or len(terms[0]) <= _FEW_ROWS:
        return _summed(terms)
    if sum(x.dtype != jnp.int32 for x in terms) <= 1:
        return _summed(_in_blocks(terms, _BLOCK))

    def on_cpu() -> list[Array]:
        few = (terms[at : at + _MOST_TOGETHER] for at in range(0, len(terms), _MOST_TOGETHER))
        return _summed([x for each in few for x in _in_blocks(_in_blocks(each, _SHORT), _SHORT)])

    def elsewhere() -> list[Array]:
        return _summed(_in_blocks(terms, _BLOCK))

    return list(lax.platform_dependent(cpu=on_cpu, default=elsewhere))


def _in_blocks(terms: list[Array], shape: Shape) -> list[Array]:
    """Shorter vectors with the same sums. Each whole block is summed along its first axis."""
    if any(x.dtype == jnp.float64 for x in terms):  # One reduction can't mix floats of two widths.
        terms = list(map(_widened, terms))
    whole = len(terms[0]) // math.prod(shape) * math.prod(shape)
    found = reduce.fused([reduce.total(x[:whole].reshape(-1, *shape)) for x in terms], 1)
    return [lax.concatenate([a.ravel(), x[whole:]], 0) for a, x in zip(found, terms, strict=True)]


def _summed(terms: list[Array]) -> list[Array]:
    return reduce.fused([reduce.total(_widened(x)) for x in terms], 0)


def _widened(x: Array) -> Array:
    return x if x.dtype == jnp.int32 else x.astype(jnp.float64)


def _as_float(total: Array, rows: int) -> Array:
    """A small count fits a float32, which takes far fewer steps to turn into limbs."""
    is_count = total.dtype == jnp.int32
    return total.astype(jnp.float32 if rows <= 2**24 else jnp.float64) if is_count else total

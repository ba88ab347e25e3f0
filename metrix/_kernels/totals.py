"""Sums over the rows of a batch, in float64."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from metrix._kernels import reduce
from metrix._kernels.limbs import in_float64

# A CPU adds up a block in eight lanes, so no float32 partial sum has more than 16 terms. That keeps
# it within 1e-6 at the very worst.
_BLOCK, _MIN_BLOCKS = 128, 64


class Segments(NamedTuple):
    """Each row's destination. A row whose id is outside `range(size)` goes nowhere."""

    ids: Array
    size: int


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
            totals = _in_one_pass(list(alike.values()))
        else:
            totals = [jax.ops.segment_sum(_widened(x), *segments) for x in alike.values()]
        found.update(zip(alike, totals, strict=True))
    return [_as_float(found[id(term)], len(term)) for term in terms]


def _in_one_pass(terms: list[Array]) -> list[Array]:
    if len(terms[0]) == 1:  # Even this reduction would cost a launch on a GPU.
        return [x[0] for x in terms]
    # A lone float32 sum is twice as fast as a float64 one, but several get no lanes of their own.
    if sum(x.dtype != jnp.int32 for x in terms) > 1:
        terms = list(map(_widened, terms))
    if terms[0].ndim == 1 and (blocks := len(terms[0]) // _BLOCK) > _MIN_BLOCKS:
        whole = [reduce.total(x[: blocks * _BLOCK].reshape(blocks, _BLOCK)) for x in terms]
        pairs = zip(reduce.fused(whole, 1), terms, strict=True)
        terms = [lax.concatenate([each, x[blocks * _BLOCK :]], 0) for each, x in pairs]
    return reduce.fused([reduce.total(_widened(x)) for x in terms], 0)


def _widened(x: Array) -> Array:
    return x if x.dtype == jnp.int32 else x.astype(jnp.float64)


def _as_float(total: Array, rows: int) -> Array:
    """A small count fits a float32, which takes far fewer steps to turn into limbs."""
    is_count = total.dtype == jnp.int32
    return total.astype(jnp.float32 if rows <= 2**24 else jnp.float64) if is_count else total

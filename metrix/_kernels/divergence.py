"""The entropy and the KL divergence of rows of float32 logits, from one pass after their maxima."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from metrix._kernels import limbs, order, reduce
from metrix._kernels.exponential import saturating_exp
from metrix._util.arrays import is_on_host, xp
from metrix._util.typing import AnyArray

# Beyond this gap from the highest logit, a float32 probability is nearly denormal.
WIDEST_GAP = 80
_BLOCK = 128
_NAN_KEY = np.int32(2**31 - 1)
# Up to this size, the Taylor series gives `expm1` to float32's precision.
_SMALL_ERROR = 0.25
_TAYLOR = [1 / math.factorial(power) for power in range(7, 0, -1)]


def tops(logits: Array) -> Array:
    """Each row's highest logit, which is NaN if any is."""
    keys = xp.where(xp.isnan(logits), _NAN_KEY, order.key(logits))
    top = reduce.alone(reduce.maximum(keys), 1)
    return xp.where(top == _NAN_KEY, np.nan, order.from_key(top))


def block_sums(
    terms: Callable[..., Sequence[Array]], tables: Sequence[Array], per_row: Sequence[Array]
) -> list[Array]:
    """The sums of `terms(*tables, *per_row)` over blocks of classes, shaped (rows, blocks).

    One long float32 sum would drift, so the caller adds the blocks up in float64.
    """
    rows, size = tables[0].shape
    whole, found = size // _BLOCK * _BLOCK, []
    for start, stop in ((0, whole), (whole, size)):
        if width := min(stop - start, _BLOCK):
            blocks = [
                x[:, start:stop].reshape(rows, (stop - start) // width, width) for x in tables
            ]
            summands = terms(*blocks, *(x[:, None, None] for x in per_row))
            found.append(reduce.fused(list(map(reduce.total, summands)), 2))
    return [xp.concatenate(each, axis=1) for each in zip(*found, strict=True)]


def shifted_error(a: Array, b: Array, top_a: Array, top_b: Array) -> Array:
    """`a - b`, after each has lost its highest. Whichever are closer are subtracted first."""
    return xp.where(abs(top_a - top_b) < 1, (a - b) - (top_a - top_b), (a - top_a) - (b - top_b))


def divergence_terms(a: Array, b: Array, top_a: Array, top_b: Array) -> list[Array]:
    """The odds of `b` are those of `a` times `exp(-error)`. That change is summed on its own, so a
    tiny divergence keeps its digits in float32.
    """
    odds, other_odds, error = _exp(a - top_a), _exp(b - top_b), shifted_error(a, b, top_a, top_b)
    expm1 = functools.reduce(lambda total, term: (total + term) * -error, _TAYLOR, 0 * error)
    change = xp.where(abs(error) < _SMALL_ERROR, odds * expm1, other_odds - odds)
    return [odds, other_odds, change, xp.where(a - top_a > -WIDEST_GAP, odds * error, 0)]


def from_sums(sums: Sequence[AnyArray]) -> tuple[AnyArray, AnyArray]:
    """The divergence, and the log of the ratio of the total odds, from each row's float64 sums."""
    total, other_total, change, weighted_error = sums
    is_near = abs(change) < total / 2
    growth = xp.where(is_near, xp.log1p(change / total), xp.log(other_total / total))
    return xp.maximum(weighted_error / total + growth, 0), growth


def kl_divergence(a: Array, b: Array, top_a: Array, top_b: Array) -> Array:
    """KL(a || b) in nats for each row."""
    sums = block_sums(divergence_terms, (a, b), (top_a, top_b))
    return _in_float64(lambda *totals: from_sums(totals)[0], sums)


def entropy(logits: Array, top: Array) -> Array:
    """Each row's entropy in nats. The highest logits are counted apart, so a tiny one is exact."""

    def terms(logits: Array, top: Array) -> list[Array]:
        gaps = logits - top
        odds = xp.where(gaps == 0, 0, _exp(gaps))
        return [gaps == 0, odds, xp.where(gaps > -WIDEST_GAP, odds * gaps, 0)]

    def of_sums(highest: Array, others: Array, weighted_gap: Array) -> Array:
        return xp.log1p(highest - 1 + others) - weighted_gap / (highest + others)

    return _in_float64(of_sums, block_sums(terms, [logits], [top]))


@limbs.in_float64
def _in_float64(formula: Callable[..., Array], blocks: Sequence[Array]) -> Array:
    return formula(*(x.astype(np.float64).sum(axis=1) for x in blocks)).astype(np.float32)


def _exp(x: Array) -> Array:
    return xp.exp(x) if is_on_host(x) else saturating_exp(x)

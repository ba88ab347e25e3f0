"""Compares two models' logits over a vocabulary in one compiled call, where NumPy is too slow."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._engine.placement import MAX_SHAPES, Program, call
from metrix._util.typing import Floats, HostArray

SMALLEST = 4096
ROWS = 16
_BLOCK = 128
# Beyond this gap from the highest logit, a float32 probability is nearly denormal.
_WIDEST_GAP = 80


class Sums(NamedTuple):
    """Figures for each row. Those with a first axis of two are the baseline's and the candidate's.

    Attributes:
        normalizers: what turns a row's logits into log-probabilities when it is taken off.
        powers: of the baseline's logits and of the error in them.
        centred_powers: the same with each row's mean taken off.
    """

    divergences: Floats
    normalizers: Floats
    powers: Floats
    centred_powers: Floats


@np.errstate(all="ignore")
def summed(a: HostArray, b: HostArray) -> Sums | None:
    """The figures of up to `ROWS` rows, or None if their logits need float64."""
    if a.dtype.itemsize > 4 or b.dtype.itemsize > 4:
        return None
    (count, size), pair = a.shape, [np.asarray(x, np.float32) for x in (a, b)]
    tops = np.array([x.max(axis=1) for x in pair])
    if not all(
        (x.min(axis=1) > top - _WIDEST_GAP).all() for x, top in zip(pair, tops, strict=True)
    ):
        return None
    rows = [x if count == ROWS else np.resize(x, (ROWS, *x.shape[1:])) for x in (*pair, tops.T)]
    found = np.asarray(call(_sums_of_blocks, *rows)).sum(axis=2, dtype=np.float64)[:, :count]
    total, change, weighted_error = found[:3]
    sums, squares, tops = found[3:5], found[5:], tops.astype(np.float64)
    growth, offsets = np.log1p(change / total), np.array([tops[0], tops[0] - tops[1]])
    return Sums(
        np.maximum(weighted_error / total + growth, 0),
        tops + np.log(total) + [0 * growth, growth],
        squares + 2 * offsets * sums + size * offsets**2,
        np.maximum(squares - sums**2 / size, 0),
    )


def metrix_vocabulary(a: Array, b: Array, tops: Array) -> Array:
    """The candidate's odds are the baseline's times `exp(-error)`, and only that change is summed,
    so a tiny divergence keeps its digits in float32.
    """
    gaps, error = a - tops[:, :1], (a - b) - (tops[:, :1] - tops[:, 1:])
    odds, whole = jnp.exp(gaps), a.shape[1] // _BLOCK * _BLOCK
    terms = odds, odds * jnp.expm1(-error), odds * error, gaps, error, gaps**2, error**2
    return jnp.stack(
        [jnp.hstack([x[:, :whole].reshape(ROWS, -1, _BLOCK).sum(2), x[:, whole:]]) for x in terms]
    )


_sums_of_blocks = Program(metrix_vocabulary, MAX_SHAPES)

"""Compares two models' logits over a vocabulary in one compiled call, where NumPy is too slow."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._engine.placement import MAX_SHAPES, Program, call
from metrix._kernels import divergence
from metrix._util.typing import Floats, HostArray

SMALLEST = 4096
ROWS = 16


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
        (x.min(axis=1) > top - divergence.WIDEST_GAP).all()
        for x, top in zip(pair, tops, strict=True)
    ):
        return None
    rows = [x if count == ROWS else np.resize(x, (ROWS, *x.shape[1:])) for x in (*pair, tops.T)]
    found = np.asarray(call(_sums_of_blocks, *rows)).sum(axis=2, dtype=np.float64)[:, :count]
    divergences, growth = divergence.from_sums(list(found[:4]))
    sums, squares, tops = found[4:6], found[6:], tops.astype(np.float64)
    offsets = np.array([tops[0], tops[0] - tops[1]])
    return Sums(
        divergences,
        tops + np.log(found[0]) + [0 * growth, growth],
        squares + 2 * offsets * sums + size * offsets**2,
        np.maximum(squares - sums**2 / size, 0),
    )


def _terms(a: Array, b: Array, top_a: Array, top_b: Array) -> list[Array]:
    """Those of `KLDivergence`, and then those of the signal and the noise."""
    gaps, error = a - top_a, divergence.shifted_error(a, b, top_a, top_b)
    return [*divergence.divergence_terms(a, b, top_a, top_b), gaps, error, gaps**2, error**2]


def metrix_vocabulary(a: Array, b: Array, tops: Array) -> Array:
    return jnp.stack(divergence.block_sums(_terms, (a, b), jnp.unstack(tops, axis=1)))


_sums_of_blocks = Program(metrix_vocabulary, MAX_SHAPES)

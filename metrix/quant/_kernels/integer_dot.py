"""The product of codes itself. For int8 x int8 -> int32, it takes the form that is fastest here."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SMALL = 2**24  # With fewer multiplications than this, the form hardly matters.


def multiply(rows: Array, matrices: Array, sums: Array) -> Array:
    """`(groups, rows, terms)` by `(groups, terms, channels)`, whose sums over terms are `sums`."""
    if matrices.dtype != np.int8:
        # Float8 codes are multiplied as they are, and any codes by real weights as real numbers.
        rows = rows.astype(jnp.float32) if matrices.dtype == np.float32 else rows
        return _dot(rows, matrices, None, jnp.float32)
    if rows.size * matrices.shape[-1] < _SMALL or not _unsigned_is_faster():
        return signed(rows, matrices, sums)
    totals: Array = lax.platform_dependent(rows, matrices, sums, cpu=unsigned, default=signed)
    return totals


def signed(rows: Array, matrices: Array, sums: Array) -> Array:
    return _dot(rows, matrices, None)


def unsigned(rows: Array, matrices: Array, sums: Array) -> Array:
    """The same totals from rows shifted by 128: x86's dot-product instruction wants them so."""
    shifted = lax.bitcast_convert_type(rows ^ np.int8(-128), jnp.uint8)
    # Unless it is given an algorithm, JAX widens operands of two types to int32.
    return _dot(shifted, matrices, lax.DotAlgorithmPreset.DEFAULT) - 128 * sums[:, None]


def _dot(
    rows: Array, matrices: Array, precision: lax.DotAlgorithmPreset | None, total: type = jnp.int32
) -> Array:
    dot = functools.partial(lax.dot_general, precision=precision, preferred_element_type=total)
    if len(matrices) == 1:
        return dot(rows[0], matrices[0], (((1,), (0,)), ((), ())))[None]
    return dot(rows, matrices, (((2,), (1,)), ((0,), (0,))))


@functools.cache
def _unsigned_is_faster() -> bool:
    """Time both forms once. Either can be several times faster, depending on the CPU and on JAX."""
    if jax.default_backend() != "cpu":
        return False
    square = np.ones((1, 512, 512), np.int8)
    operands = square, square, square.sum(axis=1, dtype=np.int32)
    programs = [jax.jit(form).lower(*operands).compile() for form in (signed, unsigned)]

    def seconds(program: jax.stages.Compiled) -> float:
        return timeit.timeit(lambda: program(*operands).block_until_ready(), number=1)

    with_sign, without = np.min([list(map(seconds, programs)) for _ in range(15)], axis=0)
    return bool(without < 0.8 * with_sign)

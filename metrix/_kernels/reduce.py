"""Several reductions in one pass over their common input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._util.arrays import is_on_host
from metrix._util.typing import PyTree

_ON_HOST: dict[object, np.ufunc] = {lax.add: np.add, lax.max: np.maximum, lax.min: np.minimum}


class Reduction(NamedTuple):
    """An array, or a tuple of them that are combined together, and how to reduce it."""

    operand: PyTree
    combine: Callable[[PyTree, PyTree], PyTree]
    identity: PyTree


def total(operand: Array) -> Reduction:
    """The sum, or for flags, their count."""
    return Reduction(operand.astype(jnp.int32) if operand.dtype == bool else operand, lax.add, 0)


def maximum(operand: Array) -> Reduction:
    is_float = jnp.issubdtype(operand.dtype, jnp.floating)
    return Reduction(operand, lax.max, -np.inf if is_float else np.iinfo(operand.dtype).min)


def minimum(operand: Array) -> Reduction:
    is_float = jnp.issubdtype(operand.dtype, jnp.floating)
    return Reduction(operand, lax.min, np.inf if is_float else np.iinfo(operand.dtype).max)


def fused(reductions: Sequence[Reduction], axis: int) -> list[PyTree]:
    """Run reductions over equally shaped operands as one `lax.reduce`.

    XLA's CPU backend writes the operand of a lone reduction to memory first, but fuses a reduction
    of several operands with whatever computes them. So a lone one is given a cheap companion.
    """
    operands = [each.operand for each in reductions]
    if is_on_host(operands):
        return [
            _ON_HOST[combine].reduce(operand, axis, operand.dtype, initial=identity)
            for operand, combine, identity in reductions
        ]
    if len(jax.tree.leaves(operands)) == 1:
        result, zeros = fused([*reductions, total(operands[0] == 0)], axis)
        return [jnp.where(zeros < 0, 0, result)]  # XLA would drop a companion that is not read.

    def combine(left: Sequence[PyTree], right: Sequence[PyTree]) -> list[PyTree]:
        return [each.combine(a, b) for each, a, b in zip(reductions, left, right, strict=True)]

    identities = [each.identity for each in reductions]
    identities = jax.tree.map(lambda x, like: np.asarray(x, like.dtype), identities, operands)
    return list(lax.reduce(operands, identities, combine, (axis,)))


def in_one_loop(results: Sequence[Reduction]) -> list[Array]:
    """The operands as they are, but computed together.

    On a CPU, only a reduction gives several arrays from one loop. So each entry is reduced with
    its identity, which LLVM then drops.
    """

    def padded(each: Reduction) -> Reduction:
        x = each.operand[..., None]
        widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, 1, 0)]
        return each._replace(operand=lax.pad(x, np.asarray(each.identity, x.dtype), widths))

    return fused(list(map(padded, results)), results[0].operand.ndim)


def alone(reduction: Reduction, axis: int) -> Array:
    result: Array = fused([reduction], axis)[0]
    return result

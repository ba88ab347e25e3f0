"""Several reductions in one pass over their common input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Reduction(NamedTuple):
    operand: Array
    combine: Callable[[Array, Array], Array]
    identity: Any


def total(operand: Array) -> Reduction:
    """The sum; of flags, their count."""
    return Reduction(operand.astype(jnp.int32) if operand.dtype == bool else operand, lax.add, 0)


def maximum(operand: Array) -> Reduction:
    is_float = jnp.issubdtype(operand.dtype, jnp.floating)
    return Reduction(operand, lax.max, -np.inf if is_float else np.iinfo(operand.dtype).min)


def minimum(operand: Array) -> Reduction:
    is_float = jnp.issubdtype(operand.dtype, jnp.floating)
    return Reduction(operand, lax.min, np.inf if is_float else np.iinfo(operand.dtype).max)


def fused(reductions: Sequence[Reduction], axis: int) -> list[Array]:
    """Run reductions over equally shaped operands as one `lax.reduce`.

    XLA's CPU backend writes the operand of a lone reduction to memory first, but fuses a reduction
    of several operands with whatever computes them. So a lone one is given a cheap companion.
    """
    if len(reductions) == 1:
        result, zeros = fused([*reductions, total(reductions[0].operand == 0)], axis)
        return [jnp.where(zeros < 0, 0, result)]  # XLA would drop a companion that is not read.

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [each.combine(a, b) for each, a, b in zip(reductions, left, right, strict=True)]

    operands = [each.operand for each in reductions]
    identities = [np.asarray(each.identity, each.operand.dtype) for each in reductions]
    return list(lax.reduce(operands, identities, combine, (axis,)))


def alone(reduction: Reduction, axis: int) -> Array:
    return fused([reduction], axis)[0]

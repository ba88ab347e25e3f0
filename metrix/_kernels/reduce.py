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
    of several operands with whatever computes them. So pass at least two.
    """

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [each.combine(a, b) for each, a, b in zip(reductions, left, right, strict=True)]

    operands = [each.operand for each in reductions]
    identities = [np.asarray(each.identity, each.operand.dtype) for each in reductions]
    return list(lax.reduce(operands, identities, combine, (axis,)))

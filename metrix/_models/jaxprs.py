"""Looks into JAX's trace of a function, for the arrays that the function holds."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

# These only wrap a function for compilation or differentiation, so its steps can stand in for them.
CALLS = {
    *("jit", "closed_call", "call", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}


def held_arrays(closed: Any) -> list[Any]:
    """The shape and type of each constant that the outputs depend on. Tied weights count once."""
    found: dict[Hashable, Any] = {}

    def visit(closed: Any, used: Sequence[bool] | None = None) -> list[bool]:
        """Note what the `used` outputs depend on, and return which of the inputs they do."""
        jaxpr = open_jaxpr(closed)
        needed = {id(var): var for at, var in enumerate(jaxpr.outvars) if not used or used[at]}
        for equation in reversed(jaxpr.eqns):
            results, read = [id(var) in needed for var in equation.outvars], equation.invars
            if not (any(results) or equation.effects):
                continue
            if equation.primitive.name in CALLS:
                read = itertools.compress(read, visit(inner_jaxprs(equation)[0], results))
            else:
                for inner in inner_jaxprs(equation):
                    visit(inner)
            needed |= {id(var): var for var in read}
        constants = dict(zip(map(id, jaxpr.constvars), getattr(closed, "consts", ()), strict=False))
        for key, var in needed.items():
            array: Any = var.val if isinstance(var, Literal) else constants.get(key)
            if np.shape(array) and array_key(array, transposed=True) not in found:
                found[array_key(array)] = var.aval
        return [id(var) in needed for var in jaxpr.invars]

    visit(closed)
    return list(found.values())


def array_key(array: Any, *, transposed: bool = False) -> Hashable:
    """What tells a stored array from the others. Equal NumPy views of one memory are one array."""
    if isinstance(array, jax.Array | jax.Ref) and not isinstance(array, np.ndarray):
        return id(array)
    view = np.asarray(array).T if transposed else np.asarray(array)
    return view.ctypes.data, view.shape, view.strides, view.dtype


def open_jaxpr(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def inner_jaxprs(equation: JaxprEqn) -> list[Any]:
    """The jaxprs among an equation's parameters."""
    options = equation.params.values()
    flat = (
        each for option in options for each in (option if isinstance(option, tuple) else [option])
    )
    return [each for each in flat if hasattr(open_jaxpr(each), "eqns")]

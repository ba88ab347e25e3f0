"""Decides which of a jaxpr's matrix products and convolutions are layers, and finds tables."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from metrix.quant._jax.graph import Site, Value
from metrix.quant._kernels.convolution import Convolution
from metrix.quant._kernels.integer import Dot

_PRODUCTS = ("dot_general", "conv_general_dilated")


def is_product(equation: JaxprEqn) -> bool:
    """Whether it sums products of floats. An outer or elementwise `dot_general` sums nothing."""
    if equation.primitive.name not in _PRODUCTS:
        return False
    sums = equation.primitive.name != "dot_general" or equation.params["dimension_numbers"][0][0]
    return bool(sums) and jnp.issubdtype(
        getattr(equation.outvars[0].aval, "dtype", int), jnp.inexact
    )


def find_site(
    equation: JaxprEqn,
    operands: Sequence[Value],
    result: Value,
    bind: Callable[..., Sequence[Array]],
    iteration: tuple[int, ...],
) -> tuple[Site, Value] | None:
    """The layer that this product makes, and its input, or None if it has no weight."""
    weight_first = operands[0].fixed
    weight, x = operands if weight_first else operands[::-1]
    if x.fixed or not _is_weight(weight):
        return None

    def in_float(x: Array, weight: Array) -> Array:
        return (bind(weight, x) if weight_first else bind(x, weight))[0]

    options, obstacle = equation.params, None
    layout: Dot | Convolution
    if equation.primitive.name == "dot_general":
        summed, batch = options["dimension_numbers"]
        input_side, weight_side = (1, 0) if weight_first else (0, 1)
        layout = Dot(
            weight_first=weight_first,
            input_batch=tuple(batch[input_side]),
            input_summed=tuple(summed[input_side]),
            weight_batch=tuple(batch[weight_side]),
            weight_summed=tuple(summed[weight_side]),
            weight_shape=weight.shape,
        )
        channels = layout.terms
    else:
        layout = Convolution(
            axes=options["dimension_numbers"],
            strides=options["window_strides"],
            padding=options["padding"],
            input_dilation=options["lhs_dilation"],
            weight_dilation=options["rhs_dilation"],
            groups=options["feature_group_count"],
            weight_shape=weight.shape,
        )
        channels = x.shape[layout.axes.lhs_spec[1]]
        if weight_first:
            obstacle = "its input is the convolution's kernel, and its weight the image"
        elif options["batch_group_count"] > 1:
            obstacle = "it convolves groups of examples (batch_group_count)"
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        obstacle = "it is complex"
    return Site(layout, in_float, weight, result, channels, iteration, obstacle), x


def find_table(equation: JaxprEqn, operands: Sequence[Value]) -> Value | None:
    """The stored matrix of floats whose rows this step looks up by the model's inputs, if any."""
    if equation.primitive.name != "gather" or operands[1].fixed:
        return None
    table = operands[0].source
    if table is None or table.shape != operands[0].shape or len(table.shape) != 2:
        return None
    takes_rows = tuple(equation.params["slice_sizes"]) == (1, table.shape[1])
    return (
        table if takes_rows and table.size and jnp.issubdtype(table.dtype, jnp.floating) else None
    )


def _is_weight(value: Value) -> bool:
    """A weight comes from a stored matrix, or from a vector as large as itself.

    That rules out what a function works out from sizes, such as `jax.image.resize`'s matrices.
    """
    source = value.source
    if not value.fixed or source is None or not value.size:
        return False
    return len(source.shape) > 1 or source.size >= value.size

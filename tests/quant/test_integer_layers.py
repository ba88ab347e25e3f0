"""The integer layers against XLA's own float operations on values rounded to the same grids."""

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

from metrix import quant
from metrix.quant._backends import as_quantizable
from metrix.quant._kernels.formats import INT8
from metrix.quant._kernels.integer import MAX_TERMS, InputQuantizer
from metrix.quant._kernels.packed import PackedWeight

RANGE = (-1.0, 2.5)  # Lopsided, so that the zero point is far from 0; and it clips.
FEWER = settings(max_examples=settings().max_examples // 2)  # Each example compiles anew.


def normal(shape, seed):
    return np.random.default_rng(seed).normal(0.5, 1, shape).astype(np.float32)


def rounded_input(x, row_axes, bounds):
    low, high = bounds or (x.min(row_axes, keepdims=True), x.max(row_axes, keepdims=True))
    low, high = np.minimum(np.float64(low), 0), np.maximum(np.float64(high), 0)
    scale = (high - low) / 255
    zero = np.rint(-low / scale)
    return ((np.clip(np.rint(x / scale) + zero, 0, 255) - zero) * scale).astype(np.float32)


def rounded_weight(w, summed_axes):
    scale = np.abs(w).max(summed_axes, keepdims=True).astype(np.float64) / 127
    return (np.rint(w / scale) * scale).astype(np.float32)


def check(operation, x, w, row_axes, summed_axes, bounds):
    model = as_quantizable(lambda x: operation(x, w))
    (layer,) = model.layers(x)
    got = model.quantized({layer.name: bounds})(x)
    with jax.default_matmul_precision("highest"):
        expected = operation(rounded_input(x, row_axes, bounds), rounded_weight(w, summed_axes))
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-5)


@st.composite
def einsums(draw):
    roles = [("bc", 0), ("kl", 1), ("mn", 0), ("op", 0)]
    batch, summed, rows, channels = (
        letters[: draw(st.integers(least, 2))] for letters, least in roles
    )
    x_axes = "".join(draw(st.permutations(batch + summed + rows)))
    w_axes = "".join(draw(st.permutations(batch + summed + channels)))
    return x_axes, w_axes, summed, batch


@FEWER
@given(einsums(), st.booleans(), st.sampled_from([RANGE, None]))
def test_every_matrix_layout(layout, weight_first, bounds):
    x_axes, w_axes, summed, batch = layout
    sizes = dict(zip("bcklmnop", (2, 3, 5, 4, 3, 2, 6, 2), strict=True))
    x, w = (normal([sizes[axis] for axis in axes], i) for i, axes in enumerate(layout[:2]))
    order = -1 if weight_first else 1
    numbers = tuple(
        tuple(tuple(map(axes.index, role)) for axes in (x_axes, w_axes))[::order]
        for role in (summed, batch)
    )
    check(
        lambda *pair: lax.dot_general(*pair[::order], numbers), x, w, *numbers[0][::order], bounds
    )


@st.composite
def convolutions(draw):
    space = "HWD"[: draw(st.integers(1, 3))]

    def each(least, most):
        return [draw(st.integers(least, most)) for _ in space]

    return {
        "axes": tuple("".join(draw(st.permutations(ends + space))) for ends in ("NC", "OI", "NC")),
        "window": each(1, 3),
        "groups": draw(st.sampled_from([1, 1, 2, 3])),
        "inputs": draw(st.integers(1, 3)),
        "outputs": draw(st.integers(1, 2)),
        "window_strides": each(1, 3),
        "padding": list(zip(each(-1, 2), each(0, 2), strict=True)),
        "lhs_dilation": each(1, 2),
        "rhs_dilation": each(1, 2),
    }


def picture(**changes):
    plain = {"window": [3, 3], "groups": 1, "inputs": 3, "outputs": 2, "window_strides": [1, 1]}
    return plain | {"axes": ("NHWC", "HWIO", "NHWC"), "padding": [(1, 1), (1, 1)]} | changes


@FEWER
@given(convolutions(), st.sampled_from([RANGE, None]))
@example(picture(axes=("NCHW", "OIHW", "NCHW"), window_strides=[2, 2]), RANGE)
@example(picture(groups=4, inputs=1, outputs=1), RANGE)  # Depthwise.
@example(picture(groups=2, inputs=1, outputs=3), None)
@example(picture(lhs_dilation=[2, 2], padding=[(2, 1), (2, 1)]), None)  # Transposed.
@example(picture(window=[11, 10], padding=[(4, 4), (5, 4)], groups=2, inputs=1), RANGE)
@example(picture(window=[2, 12], padding=[(0, 0), (12, 9)], rhs_dilation=[1, 2]), RANGE)
def test_every_convolution_layout(case, bounds):
    options = dict(case)
    axes, window, groups = options.pop("axes"), options.pop("window"), options.pop("groups")
    inputs, outputs = options.pop("inputs"), options.pop("outputs")
    space = [axis for axis in axes[1] if axis not in "OI"]
    x_sizes = {"N": 2, "C": groups * inputs, "H": 7, "W": 6, "D": 6}
    w_sizes = {"O": groups * outputs, "I": inputs} | dict(zip(space, window, strict=True))
    x, w = normal([x_sizes[a] for a in axes[0]], 0), normal([w_sizes[a] for a in axes[1]], 1)

    def convolve(x, w):
        return lax.conv_general_dilated(
            x, w, dimension_numbers=axes, feature_group_count=groups, **options
        )

    row_axes = tuple(i for i, axis in enumerate(axes[0]) if axis != "N")
    summed_axes = tuple(i for i, axis in enumerate(axes[1]) if axis != "O")
    check(convolve, x, w, row_axes, summed_axes, bounds)


def test_a_weight_channel_of_zeros():
    weight = PackedWeight.nearest(np.array([[[0, 1], [0, -4]]], np.float32), INT8, 2)
    assert np.all(np.isfinite(weight.scale) & (weight.scale > 0))
    assert weight.codes.tolist() == [[[0, 32], [0, -127]]]


@pytest.mark.parametrize("bounds", [(102, 510), (-3, -1), (-0.17, 41.3), (-3e38, 3e38)])
def test_grids_are_those_of_qparams(bounds):
    assert InputQuantizer(INT8).grid_over(*np.array(bounds, np.float64)) == quant.qparams(*bounds)


def test_the_longest_sum_does_not_overflow_and_a_longer_one_stays_in_float():
    w, x = np.ones((MAX_TERMS + 1, 1), np.float32), np.ones((1, MAX_TERMS + 1), np.float32)
    longest = w[1:]
    got = quant.quantize_model(lambda x: x @ longest, activations="int8")(x[:, 1:])
    np.testing.assert_allclose(got, MAX_TERMS, rtol=1e-5)
    with pytest.raises(ValueError, match="int32 is only safe up to"):
        quant.quantize_model(lambda x: x @ w, activations="int8")(x)

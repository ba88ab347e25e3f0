import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from metrix import quant
from metrix.quant._kernels import affine

NARROW = ["int8", "uint8", "int16", "uint16"]
SCALES = st.floats(2.0**-40, 2.0**40, width=32)


def onnx_operator(name, x, scale, zero_point, axis=0):
    arrays = {"x": x, "scale": np.asarray(scale), "zero_point": np.asarray(zero_point)}
    make = onnx.helper
    graph = make.make_graph(
        [make.make_node(name, list(arrays), ["y"], axis=axis)],
        name,
        [
            make.make_tensor_value_info(key, make.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for key, a in arrays.items()
        ],
        [onnx.ValueInfoProto(name="y")],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 21)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, arrays)[0]


def near_ties(scale, reach, seed=0):
    """Values within two floats of halfway between two codes, for each scale."""
    halves = np.random.default_rng(seed).integers(-reach, reach, (400, 1)) + 0.5
    ties = (np.reshape(scale, (-1, 1, 1)) * halves).astype(np.float32)
    nudged = ties.view(np.int32) + np.arange(-2, 3, dtype=np.int32)
    return nudged.view(np.float32).reshape(np.size(scale), -1)


@pytest.mark.parametrize("dtype", NARROW)
@given(scale=SCALES, data=st.data())
def test_near_ties_match_onnxruntime(dtype, scale, data):
    limits = np.iinfo(dtype)
    zero = np.dtype(dtype).type(data.draw(st.integers(limits.min, limits.max)))
    scale, x = np.float32(scale), near_ties(scale, 2**limits.bits)
    codes = quant.quantize(x, scale, zero, dtype=dtype)
    assert_array_equal(codes, onnx_operator("QuantizeLinear", x, scale, zero), strict=True)
    assert_array_equal(
        quant.dequantize(codes, scale, zero),
        onnx_operator("DequantizeLinear", np.asarray(codes), scale, zero),
        strict=True,
    )


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("axis", [0, -1])
def test_each_index_of_an_axis_matches_onnxruntime(dtype, axis):
    scale, zero = np.float32([0.19145155, 3e-5, 77.7]), np.array([0, 9, 127], dtype)
    x = np.moveaxis(near_ties(scale, 300), 0, axis).copy()
    codes = quant.quantize(x, scale, zero, dtype=dtype, axis=axis)
    assert_array_equal(codes, onnx_operator("QuantizeLinear", x, scale, zero, axis))
    assert_array_equal(
        quant.dequantize(codes, scale, zero, axis=axis),
        onnx_operator("DequantizeLinear", np.asarray(codes), scale, zero, axis),
    )


@given(SCALES, st.integers(-(2**31), 2**31 - 1), st.sampled_from([2**8, 2**22, 2**33]))
def test_int32_matches_numpy(scale, zero, reach):
    scale, x = np.float32(scale), near_ties(scale, reach)
    exact = np.clip(np.rint(x / scale).astype(np.int64) + zero, -(2**31), 2**31 - 1)
    codes = quant.quantize(x, scale, zero, dtype="int32")
    assert_array_equal(codes, exact.astype(np.int32), strict=True)
    assert_array_equal(quant.dequantize(codes, scale, zero), np.float32(exact - zero) * scale)


@pytest.mark.parametrize("x64", [False, True])
def test_jit_keeps_the_division_whether_the_scale_is_traced_or_constant(x64):
    scale = np.float32(0.19145155)
    x = near_ties(scale, 120)
    exact = np.rint(x / scale)
    assert (np.rint(x * (1 / scale)) != exact).any()
    with jax.enable_x64(x64):
        assert_array_equal(jax.jit(quant.quantize)(x, scale, 0), exact)
        assert_array_equal(jax.jit(lambda x: quant.quantize(x, scale))(x), exact)
        assert_array_equal(jax.vmap(quant.quantize)(x, scale[None]), exact)
        assert_array_equal(quant.quantize(x, scale), exact)


@given(SCALES, st.integers(-2, 2))
def test_a_rough_quotient_is_mended(scale, off):
    scale, x = np.float32(scale), near_ties(scale, 300)
    rough = ((x / scale).view(np.int32) + off).view(np.float32)
    assert_array_equal(jax.jit(affine.refine_quotient)(rough, x, scale), x / scale)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators(platform):
    round_trip = jax.jit(lambda x, scale: quant.dequantize(quant.quantize(x, scale), scale))
    exported = jax.export.export(round_trip, platforms=[platform])(jnp.ones((3, 5)), 0.5)
    assert exported.out_avals[0].shape == (3, 5)


def test_ties_round_to_even_before_the_zero_point_is_added():
    assert quant.quantize([1, 3, 5, -1, -5], 2, 3).tolist() == [3, 5, 5, 3, 1]
    assert quant.quantize(np.float32(-4.116208), 0.19145155) == -21


@pytest.mark.parametrize("dtype", [*NARROW, "int32"])
@pytest.mark.parametrize("scale", [0.25, 2e-38])
def test_extremes_saturate_and_nan_gives_the_zero_point(dtype, scale):
    limits = np.iinfo(dtype)
    codes = quant.quantize([1e12, -1e12, np.inf, -np.inf, np.nan, 0], scale, 5, dtype=dtype)
    assert codes.tolist() == [limits.max, limits.min, limits.max, limits.min, 5, 5]


def test_the_largest_scale_works():
    assert quant.quantize([3e38, -3e38, np.inf, -np.inf], 3e38).tolist() == [1, -1, 127, -128]


def test_a_negative_axis_counts_from_the_end():
    assert quant.quantize([[2, 4], [6, 8]], [1, 2], axis=-1).tolist() == [[2, 2], [6, 4]]


def test_narrow_floats_are_widened_before_dividing():
    x = jnp.array([1000.0], jnp.bfloat16)
    assert quant.quantize(x, 0.3, dtype="int16").tolist() == [3333]


def test_large_arrays_keep_their_shape_and_order():
    x = np.random.default_rng(0).normal(size=(3, 300, 301)).astype(np.float32)
    codes = quant.quantize(jnp.asarray(x), 0.125)
    assert_array_equal(codes, np.rint(x * 8))
    assert_array_equal(quant.dequantize(codes, 0.125), np.rint(x * 8) / 8)


def test_a_channel_of_zeros_gets_a_usable_scale():
    weight = np.float32([[0, 0], [1, -2]])
    scale, zero = quant.qparams(weight.min(1), weight.max(1), symmetric=True)
    assert scale[0] == 1
    assert quant.quantize(weight, scale, zero, axis=0).tolist() == [[0, 0], [64, -127]]


def test_a_range_is_widened_to_hold_zero():
    assert quant.qparams(102, 510) == (2, -128)
    assert quant.qparams(-510, -102, dtype="uint8") == (2, 255)
    assert quant.qparams(-254, 1, dtype="uint8", symmetric=True) == (2, 128)


@pytest.mark.parametrize("dtype", [*NARROW, "int32"])
@pytest.mark.parametrize("symmetric", [False, True])
@given(bounds=st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=2, max_size=2))
def test_a_range_survives_a_round_trip(dtype, symmetric, bounds):
    x = np.float32([min(bounds), max(bounds), 0])
    scale, zero = quant.qparams(x[0], x[1], dtype=dtype, symmetric=symmetric)
    back = quant.dequantize(quant.quantize(x, scale, zero, dtype=dtype), scale, zero)
    assert back[2] == 0
    assert np.abs(np.float64(back) - x).max() <= 1.001 * scale + 1e-6 * np.abs(x).max()


def test_qparams_agrees_under_jit():
    low, high = np.float32([-1, 0, 102, -3e38]), np.float32([3, 0, 510, 1e38])
    (scale, zero), expected = jax.jit(quant.qparams)(low, high), quant.qparams(low, high)
    np.testing.assert_allclose(scale, expected[0], rtol=1e-6)
    assert_array_equal(zero, expected[1], strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[
            (lambda bad=bad: quant.quantize([1.0], bad), "positive and finite")
            for bad in (0, -1.0, np.nan, np.inf, 1e-50, 1e50, jnp.zeros(1))
        ],
        (lambda: quant.dequantize(np.int8([1]), 0.0), "positive and finite"),
        (lambda: quant.quantize([1.0], 1, 128), "from -128 to 127"),
        (lambda: quant.quantize([1.0], 1, -1, dtype="uint8"), "from 0 to 255"),
        (lambda: quant.quantize([1.0], 1, 0.5), "whole number"),
        (lambda: quant.dequantize(np.int8([1]), 1, 200), "from -128 to 127"),
        (lambda: quant.dequantize([2**40], 1), "whole number"),
        (lambda: quant.dequantize([1.5], 1), "integer codes"),
        (lambda: quant.quantize([1.0], 1, dtype="int3"), "dtype must be one of"),
        (lambda: quant.quantize([1.0, 2.0], [1, 2]), "pass axis="),
        (lambda: quant.quantize([[1.0, 2.0]], [1, 2], axis=0), "or 1 for axis 0"),
        (lambda: quant.quantize([1.0], 1, axis=1), "no axis 1"),
        (lambda: quant.quantize([1j], 1), "real numbers"),
        (lambda: quant.qparams(2, 1), "low <= high"),
        (lambda: quant.qparams(0, np.inf), "finite"),
    ],
)
def test_bad_arguments_say_what_fits(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

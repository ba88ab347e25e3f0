"""The 4-bit and float8 formats, and blocks, against ONNX's reference implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from onnx.reference import ReferenceEvaluator

from metrix import quant
from metrix.quant._kernels.formats import FORMATS

NARROW = [name for name, each in FORMATS.items() if each.bits <= 8]


def reference(operator, x, scale, zero_point, **attributes):
    arrays = {"x": np.asarray(x), "scale": np.asarray(scale), "zero": np.asarray(zero_point)}
    node = onnx.helper.make_node(operator, list(arrays), ["y"], **attributes)
    return ReferenceEvaluator(node, opsets={"": 21}).run(None, arrays)[0]


def every_code(name):
    return np.arange(2 ** FORMATS[name].bits, dtype=np.uint8).view(name)


def assert_same(got, expected):
    """The type, each value and the sign of each zero are the same."""
    assert got.dtype == expected.dtype
    got, expected = np.float32(got), np.float32(expected)
    assert_array_equal(got, expected)
    assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("name", NARROW)
@given(scale=st.floats(2.0**-30, 2.0**30, width=32) | st.just(1.0), zero=st.integers(0, 7))
def test_every_code_and_every_tie_equals_onnx(name, scale, zero):
    codes, scale = every_code(name), np.float32(scale)
    zero = np.array(zero * FORMATS[name].is_integer).astype(name)
    values = reference("DequantizeLinear", codes, scale, zero)
    assert_same(quant.dequantize(codes, scale, zero), values)

    values = np.sort(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    near = ties[ties != 0, None].view(np.int32) + np.arange(-2, 3, dtype=np.int32)
    x = np.concatenate([values, near.view(np.float32).ravel(), 3 * values])
    expected = reference("QuantizeLinear", x, scale, zero)
    assert_same(quant.quantize(x, scale, zero, dtype=name), expected)


@settings(max_examples=12)
@given(st.sampled_from(NARROW), st.integers(-3, 2), st.integers(1, 7))
def test_blocks_equal_onnx(name, axis, block_size):
    rng = np.random.default_rng(block_size)
    x, shape = rng.normal(0, 9, (3, 7, 4)).astype(np.float32), [3, 7, 4]
    block_size = min(block_size, shape[axis] - 1)
    shape[axis] = -(-shape[axis] // block_size)
    scale = rng.uniform(0.1, 3, shape).astype(np.float32)
    zero = (rng.integers(0, 7, shape) * FORMATS[name].is_integer).astype(name)
    blocks = {"axis": axis, "block_size": block_size}
    codes = quant.quantize(x, scale, zero, dtype=name, **blocks)
    assert_same(codes, reference("QuantizeLinear", x, scale, zero, **blocks))
    expected = reference("DequantizeLinear", codes, scale, zero, **blocks)
    assert_same(quant.dequantize(codes, scale, zero, **blocks), expected)


def test_the_last_block_may_be_short():
    def quantize(x):
        return quant.quantize(x, [1, 2], dtype=jnp.int4, block_size=4)

    x = np.float32([7, -2.5, 1.5, 0.4, -14, 5, 3])
    assert quantize(x).tolist() == jax.jit(quantize)(x).tolist() == [7, -2, 2, 0, -7, 2, 2]


def test_float8_saturates_and_keeps_nan():
    codes = quant.quantize([300, 460, 470, -9000, np.inf, np.nan], 1, dtype="float8_e4m3fn")
    assert_array_equal(np.float32(codes), [288, 448, 448, -448, 448, np.nan])


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_packing_is_onnx_s_and_is_undone(name, array):
    format, codes = FORMATS[name], every_code(name)[::-1][:15].reshape(3, 5)
    tensor = onnx.numpy_helper.from_array(codes)
    packed = format.pack(array(codes))
    assert np.asarray(packed).tobytes() == tensor.raw_data
    assert_array_equal(np.float32(format.unpack(packed, (3, 5))), np.float32(codes))


@pytest.mark.parametrize(
    ("name", "scale", "zero"),
    [("int4", 448 / 15, -8), ("uint4", 448 / 15, 0), ("float8_e4m3fn", 1, 0)],
)
def test_qparams_spans_the_format(name, scale, zero):
    found = quant.qparams(0, 448, dtype=name)
    assert (found[0], float(found[1]), found[1].dtype) == (np.float32(scale), zero, name)
    assert float(quant.quantize(448, *found, dtype=name)) == FORMATS[name].limits[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": [1, 2], "block_size": 2}, r"or \(3,\), for block_size=2 along axis 0 of \(6,\)"),
        ({"scale": [1], "block_size": 2}, r"scale has shape \(1,\)"),
        ({"scale": 1, "block_size": 0}, "block_size must be at least 1"),
        ({"scale": 1, "block_size": 2.0}, "block_size must be an integer"),
        ({"scale": 1, "zero_point": 8, "dtype": "int4"}, "from -8 to 7"),
        ({"scale": 1, "zero_point": 1, "dtype": "float8_e5m2"}, "must be 0 for float8_e5m2"),
    ],
)
def test_bad_arguments_say_what_fits(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quant.quantize(np.ones(6), **options)

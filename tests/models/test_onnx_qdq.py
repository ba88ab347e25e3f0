import itertools
import logging
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from metrix._models import as_model
from metrix._models.onnx import file, saturation
from metrix.quant._backends import as_quantizable
from tests.models.onnx_graphs import (
    Builder,
    decibels,
    images,
    kernels,
    linear_net,
    residual_net,
    run_plainly,
)

LAYERS = ("stem", "a", "b", "head")


def extremes(model, inputs, ignore=()):
    return {
        key: (float(each.channels.minimum.min()), float(each.channels.maximum.max()))
        for key, each in model.observe(inputs)[1].items()
        if key not in ignore
    }


def quantize(path, inputs, ignore=()):
    model = as_quantizable(path)
    model.quantized(extremes(model, inputs, ignore)).save(target := path.with_stem("int8"))
    onnx.checker.check_model(target, full_check=True)
    return target


def test_the_file_is_standard_and_runs_wholly_in_8_bits(tmp_path):
    path = residual_net(tmp_path / "net.onnx")
    int8 = quantize(path, images(4))
    assert [each.domain for each in onnx.load(int8).opset_import] == [""]
    used = kernels(int8)
    assert (used["QLinearConv"], used["QLinearAdd"], used["QGemm"]) == (3, 1, 1)
    assert (used["QuantizeLinear"], used["DequantizeLinear"], used["Relu"]) == (1, 0, 0)
    assert 25 < decibels(*(run_plainly(each, image=images(4))[0] for each in (path, int8))) < 70


def test_exactly_the_chosen_layers_run_in_int8(tmp_path):
    model = as_quantizable(residual_net(tmp_path / "net.onnx"))
    ranges, expected = extremes(model, images(4)), model(images(4))
    for flags in itertools.product([True, False], repeat=4):
        ignored = set(itertools.compress(LAYERS, flags))
        int8 = model.quantized({key: pair for key, pair in ranges.items() if key not in ignored})
        int8.save(tmp_path / "int8.onnx")
        used = kernels(tmp_path / "int8.onnx")
        assert (used["QLinearConv"], used["QGemm"]) == (3 - sum(flags[:3]), 1 - flags[3]), ignored
        assert decibels(expected, int8(images(4))) > 25


@pytest.mark.parametrize("top", [64, 127])
def test_a_product_matches_a_numpy_simulation_with_our_range(tmp_path, monkeypatch, top):
    monkeypatch.setattr(saturation, "kernels_saturate", lambda: top == 64)
    rng = np.random.default_rng(0)
    # Small enough weights beside the largest that no CPU's 16-bit pair sums saturate.
    weight = np.vstack([[127, 254, 63.5], np.zeros(3), rng.uniform(-30, 30, (4, 3))])
    x = rng.uniform(-2, 6, (8, 6)).astype(np.float32)
    int8 = as_quantizable(linear_net(tmp_path / "net.onnx", weight)).quantized(
        {"dense": (-1.0, 4.1)}
    )
    codes = np.clip(np.rint(x / 0.02) + 50, 0, 255)
    steps = np.array([1, 2, 0.5]) * 127 / top
    expected = (codes - 50) * 0.02 @ (np.rint(weight / steps) * steps)
    np.testing.assert_allclose(int8(x), expected, rtol=1e-4, atol=1e-3)


def test_the_largest_products_do_not_overflow_on_this_processor(tmp_path):
    x = np.ones((8, 64), np.float32)
    int8 = quantize(linear_net(tmp_path / "net.onnx", np.ones((64, 16))), x)
    np.testing.assert_allclose(run_plainly(int8, x=x)[0], 64, rtol=1e-5)


def test_a_file_from_another_processor_warns_exactly_where_it_overflows(tmp_path, monkeypatch):
    x = np.ones((8, 64), np.float32)
    with monkeypatch.context() as patch:
        patch.setattr(saturation, "kernels_saturate", lambda: False)
        int8 = quantize(linear_net(tmp_path / "net.onnx", np.ones((64, 16))), x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_wrong = not np.allclose(as_model(int8)(x), 64)
    assert ["can overflow" in str(each.message) for each in caught] == [True] * is_wrong

    options = onnxruntime.SessionOptions()  # The remedy that the manual gives.
    options.add_session_config_entry("session.x64quantprecision", "1")
    (y,) = onnxruntime.InferenceSession(int8, options).run(None, {"x": x})
    np.testing.assert_allclose(y, 64, rtol=1e-5)


def test_float_readers_of_a_layers_input_and_weight_are_exact(tmp_path):
    net = Builder(x=["N", 4])
    weight, x = net.weight(net.random(4, 4)), net.add("Tanh", "hidden", "x")
    outputs = [
        net.add("MatMul", "rounded", x, weight),
        net.add("Gemm", "turned", x, weight, net.random(1, 4), transB=1),
        net.add("MatMul", "kept", net.add("Neg", "minus", x), weight),
        x,
    ]
    path, x = net.save(tmp_path / "net.onnx", *outputs), net.random(8, 4)
    before, after = run_plainly(path, x=x), run_plainly(quantize(path, x, ["kept"]), x=x)
    rounded, turned, *exact = map(decibels, before, after)
    assert 20 < min(rounded, turned) <= max(rounded, turned) < 70
    assert min(exact) > 120


@pytest.mark.parametrize("bounds", [(0, 0.5), (0.25, 0.5), (-0.25, 0.5)])
def test_a_clip_holds_even_if_the_range_is_wider(tmp_path, bounds):
    net = Builder(image=["N", 3, 8, 8])
    net.add("Clip", "y", net.conv("conv", "image", 3), *map(np.float32, bounds))
    model = as_quantizable(net.save(tmp_path / "net.onnx", "y"))
    y = model.quantized(dict.fromkeys(extremes(model, images(4)), (-4.0, 4.0)))(images(4))
    np.testing.assert_allclose([y.min(), y.max()], bounds, atol=1e-6)


_STEPS = ["Conv", "Conv", "Relu", "MaxPool", "Add", "Mul", "Sigmoid", "Tanh", "Transpose", "Concat"]


@given(st.data())
def test_any_wiring_stays_close_to_float(tmp_path_factory, data):
    net = Builder(image=["N", 3, 8, 8])
    tensors = [net.conv("first", "image", 3)]
    for index, op_type in enumerate(data.draw(st.lists(st.sampled_from(_STEPS), max_size=6))):
        name, x, other = f"n{index}", tensors[-1], data.draw(st.sampled_from(tensors))
        if op_type == "Concat":
            net.conv(name, net.add("Concat", f"{name}c", x, other, axis=1), 8)
        elif op_type == "Conv":
            net.conv(name, x)
        else:
            options = {"MaxPool": {"kernel_shape": [3, 3], "pads": [1] * 4}}
            options["Transpose"] = {"perm": [0, 1, 3, 2]}
            inputs = [x, other] if op_type in ("Add", "Mul") else [x]
            net.add(op_type, name, *inputs, **options.get(op_type, {}))
        tensors.append(name)
    outputs = sorted({tensors[-1], data.draw(st.sampled_from(tensors))})
    path = net.save(tmp_path_factory.mktemp("wiring") / "net.onnx", *outputs)
    layers = [layer.name for layer in as_quantizable(path).layers()]
    ignore = data.draw(st.sets(st.sampled_from(layers)))
    int8 = quantize(path, images(4), ignore)
    assert kernels(int8)["QLinearConv"] == len(layers) - len(ignore)
    assert min(map(decibels, *(run_plainly(each, image=images(4)) for each in (path, int8)))) > 12


def test_what_stays_in_float_is_listed(tmp_path):
    net = Builder(x=[4, 4])
    x = net.add(
        "MatMul", "left", net.random(4, 4), net.add("MatMul", "dense", "x", net.random(4, 4))
    )
    x = net.add("Gemm", "scaled", net.add("MatMul", "square", x, x), net.random(4, 4), alpha=2.0)
    body = helper.make_graph(
        [helper.make_node("MatMul", ["dense", "w0"], ["inner"])],
        "body",
        [],
        [helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, [4, 4])],
    )
    flag = net.add("Cast", "flag", net.add("ReduceMax", "top", "x"), to=onnx.TensorProto.BOOL)
    net.add("If", "choice", flag, then_branch=body, else_branch=body)
    path = net.save(tmp_path / "net.onnx", x, "choice")
    model = as_quantizable(path)
    assert {layer.name: layer.obstacle for layer in model.layers()} == {
        "dense": None,
        "left": "its weight is on the left",
        "scaled": "its alpha or beta is not 1",
    }
    assert sorted(text for text in model.remarks() if "stay in float" in text) == [
        "MatMul nodes inside If stay in float (2)",
        "MatMul nodes without a constant weight stay in float (1)",
    ]
    x = net.random(4, 4)
    assert min(map(decibels, run_plainly(path, x=x), run_plainly(quantize(path, x), x=x))) > 20


def test_an_old_export_with_weights_among_its_inputs(tmp_path):
    model = onnx.load(residual_net(tmp_path / "old.onnx", opset=9))
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    onnx.save(model, tmp_path / "old.onnx")
    assert kernels(quantize(tmp_path / "old.onnx", images(4)))["QLinearConv"] == 3


def test_a_model_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "MAX_INLINE_BYTES", 0)
    weight, x = images(16).reshape(48, 64), images(1).reshape(4, 48)
    int8 = quantize(linear_net(tmp_path / "net.onnx", weight), x)
    assert [each.stat().st_size for each in tmp_path.glob("int8.onnx.*.data")] == [weight.size]
    assert decibels(x @ weight, run_plainly(int8, x=x)[0]) > 20


def test_a_saved_file_is_not_quantized_again(tmp_path):
    model = as_quantizable(linear_net(tmp_path / "net.onnx", np.eye(64)))
    model.quantized({"dense": (-1.0, 2.0)}).save(tmp_path / "int8.onnx")
    int8 = as_model(tmp_path / "int8.onnx")
    assert int8.weight_bytes() < as_model(model).weight_bytes() / 3.5
    with pytest.raises(ValueError, match="already quantized"):
        as_quantizable(int8).layers()


def test_only_the_int8_model_warns_of_nan(tmp_path):
    path, x = linear_net(tmp_path / "net.onnx", np.eye(2)), np.float32([[0, 1], [np.nan, 1]])
    int8 = as_model(quantize(path, x[:1]))
    with warnings.catch_warnings(action="error"):
        as_model(path)(x)
        int8(x[:1])
    with pytest.warns(RuntimeWarning, match=r"int8\.onnx was given NaN"):
        int8(x)


def test_the_float_file_is_never_overwritten(tmp_path):
    path = linear_net(tmp_path / "net.onnx", np.eye(2))
    content = path.read_bytes()
    (tmp_path / "link.onnx").symlink_to(path)
    with pytest.raises(FileExistsError, match="another name"):
        as_quantizable(path).quantized({"dense": (0.0, 1.0)}).save(tmp_path / "link.onnx")
    assert path.read_bytes() == content


def test_a_calibrated_model_has_no_dynamic_layers(tmp_path):
    with pytest.raises(ValueError, match="collect_statistics"):
        as_quantizable(linear_net(tmp_path / "net.onnx", np.eye(2))).quantized({"dense": None})


def test_the_root_logger_is_left_unconfigured(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    quantize(residual_net(tmp_path / "net.onnx"), images(4))
    assert logging.root.handlers == []

"""ONNX models with dynamic ranges, narrow weights, quantized tables and symmetric codes."""

import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import quantize_dynamic

import metrix
from metrix import quant
from metrix._models.onnx import saturation
from tests.models.onnx_graphs import (
    Builder,
    decibels,
    images,
    kernels,
    linear_net,
    residual_net,
    run_plainly,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
IDS = RNG.integers(0, 300, 40)
X, WEIGHT = RNG.normal(size=(20, 72)).astype("f4"), RNG.normal(size=(72, 5)).astype("f4")
INT4 = {"weights": "int4", "activations": None, "block_size": 32}
DYNAMIC = {"activations": "int8", "embeddings": None, "method": "dynamic"}


def text_net(path, *, tied=False):
    """Its layers are a table, two products that share a weight, and a head with a bias."""
    net = Builder()
    net.inputs = [helper.make_tensor_value_info("ids", TensorProto.INT64, ["N"])]
    table, shared = net.weight(net.random(300, 64)), net.weight(net.random(64, 64))
    x = net.add(
        "Tanh", "tanh", net.add("MatMul", "first", net.add("Gather", "embed", table, "ids"), shared)
    )
    # This operator changed in later operator sets, so it breaks if the model's is merely raised.
    x = net.add("Sub", "centred", x, net.add("ReduceMean", "mean", x, axes=[1]))
    x, head = net.add("MatMul", "second", x, shared), table if tied else net.random(300, 64)
    return net.save(path, net.add("Gemm", "head", x, head, net.random(300) / 9, transB=1))


def saved(model, folder):
    model.save(path := folder / "quantized.onnx")
    onnx.checker.check_model(path, full_check=True)
    return path


@pytest.mark.parametrize(
    ("options", "operators", "least_db", "shrinks"),
    [
        (DYNAMIC, {"DynamicQuantizeMatMul": 3, "Gather": 1}, 30, 1.6),
        (DYNAMIC | {"embeddings": "int8"}, {"DynamicQuantizeMatMul": 3, "Gather": 2}, 30, 3.4),
        ({"activations": None}, {"Gather": 2, "Cast": 1}, 35, 3.4),
        ({"activations": None, "block_size": 32}, {"Gather": 2, "Cast": 1}, 35, 3.3),
        (INT4, {"MatMulNBits": 3, "GatherBlockQuantized": 1}, 13, 6),
        (INT4 | {"weights": "uint4", "embeddings": "int8"}, {"MatMulNBits": 3}, 15, 4.4),
    ],
)
def test_no_calibration_is_needed(tmp_path, options, operators, least_db, shrinks):
    path, handlers = text_net(tmp_path / "net.onnx"), list(logging.root.handlers)
    model = quant.quantize_model(path, **options)
    file = saved(model, tmp_path)
    (expected,), (found,) = run_plainly(path, ids=IDS), run_plainly(file, ids=IDS)
    assert least_db < decibels(expected, found) < least_db + 12
    assert operators.items() <= kernels(file).items()
    report = metrix.compare(path, model, [IDS])
    assert report.weight_bytes.baseline / report.weight_bytes.candidate > shrinks
    assert "<td>head</td>" in report.to_html()
    model.plan.save(tmp_path / "plan.json")
    assert (quant.quantize_model(path, plan=tmp_path / "plan.json")(IDS) == found).all()
    assert logging.root.handlers == handlers


def test_dynamic_int8_is_onnxruntimes_with_a_scale_for_each_channel(tmp_path):
    path, theirs = linear_net(tmp_path / "net.onnx", WEIGHT), tmp_path / "theirs.onnx"
    quantize_dynamic(path, theirs, per_channel=True, reduce_range=saturation.kernels_saturate())
    assert (quant.quantize_model(path, **DYNAMIC)(X) == run_plainly(theirs, x=X)[0]).all()


def test_int8_weights_are_rounded_by_channel(tmp_path):
    model = quant.quantize_model(linear_net(tmp_path / "net.onnx", WEIGHT), activations=None)
    scale = np.abs(WEIGHT).max(axis=0) / 127
    np.testing.assert_allclose(model(X), X @ (np.rint(WEIGHT / scale) * scale), atol=1e-4)


def test_each_int4_weight_is_within_a_step_of_its_own_block(tmp_path):
    weight = WEIGHT * np.repeat([1, 100, 0.01], 32)[:72, None]  # The last block is short.
    found = quant.quantize_model(linear_net(tmp_path / "net.onnx", weight), **INT4)(np.eye(72))
    for block in np.s_[:32, 32:64, 64:]:
        step = np.abs(weight[block]).max(axis=0) / 8
        assert (np.abs(found[block] - weight[block]) <= 1.001 * step).all()
        assert max(len(set(column)) for column in found[block].T) <= 16


@pytest.mark.parametrize("options", [DYNAMIC, {"activations": None}, INT4])
def test_ignored_layers_stay_exact(tmp_path, options):
    net = Builder(x=[72, "N"])
    weight, bias = net.weight(WEIGHT.T), net.random(5)
    outputs = [
        net.add("Gemm", name, "x", weight, bias * n, transA=1, transB=1)
        for n, name in enumerate("ab")
    ]
    path = net.save(tmp_path / "net.onnx", *outputs)
    found = quant.quantize_model(path, ignore="b", **options)(X.T)
    assert 15 < decibels(X @ WEIGHT, found["a"]) < 60
    assert decibels(X @ WEIGHT + bias, found["b"]) > 100


@pytest.mark.parametrize("options", [DYNAMIC, {"activations": None}, INT4])
def test_a_float16_model_keeps_its_types_and_a_shared_weight_its_values(tmp_path, options):
    net = Builder()
    net.inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT16, ["N", 72])]
    weight = net.weight(WEIGHT.astype("f2"))
    outputs = [
        net.add("MatMul", "a", "x", weight),
        net.add("MatMul", "b", net.add("Neg", "n", "x"), weight),
    ]
    onnx.save(net.model(*outputs, dtype=TensorProto.FLOAT16), path := tmp_path / "net.onnx")
    found = quant.quantize_model(path, ignore="b", **options)(X)
    assert found["a"].dtype == np.float16
    assert 15 < decibels(X @ WEIGHT, found["a"]) < 55 < decibels(-X @ WEIGHT, found["b"])


@pytest.mark.parametrize("activations", ["dynamic", "calibrated", None])
@pytest.mark.parametrize(("embeddings", "bytes_for_each"), [(None, 4), ("int8", 1)])
def test_a_tied_table_is_held_once(tmp_path, activations, embeddings, bytes_for_each):
    path = text_net(tmp_path / "net.onnx", tied=True)
    stats = quant.collect_statistics(path, [IDS]) if activations == "calibrated" else None
    model = quant.quantize_model(
        path, stats, activations=activations and "int8", embeddings=embeddings
    )
    stored = onnx.load(saved(model, tmp_path)).graph.initializer
    tables = [numpy_helper.to_array(it) for it in stored if sorted(it.dims) == [64, 300]]
    assert [each.itemsize for each in tables] == [bytes_for_each]
    assert decibels(run_plainly(path, ids=IDS)[0], model(IDS)) > 27


def test_the_symmetric_form_keeps_tensorrts_rules(tmp_path):
    path, x = residual_net(tmp_path / "net.onnx"), images(32)
    stats = quant.collect_statistics(path, [x])
    model = quant.quantize_model(path, stats, symmetric=True, method="minmax")
    proto = onnx.load(saved(model, tmp_path))
    constants = {it.name: numpy_helper.to_array(it) for it in proto.graph.initializer}
    makers = {node.output[0]: node.op_type for node in proto.graph.node}
    for node in proto.graph.node:
        assert node.domain == ""
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert (zero_point.dtype, zero_point.any(), (scale > 0).all()) == (np.int8, False, True)
            assert scale.ndim == (node.input[0] in constants)
        elif node.op_type in ("Conv", "Gemm"):
            assert [makers[name] for name in node.input[:2]] == ["DequantizeLinear"] * 2
            assert constants[node.input[2]].dtype == np.float32
    reference = ReferenceEvaluator(onnx.version_converter.convert_version(proto, 21))
    assert decibels(reference.run(None, {"image": x})[0], model(x)) > 40
    assert 30 < decibels(run_plainly(path, image=x)[0], model(x)) < 60


@pytest.mark.parametrize(
    ("options", "count"), [(DYNAMIC, 3), (INT4, 3), ({"activations": None}, 0)]
)
def test_convolutions_stay_in_float_where_onnxruntime_lacks_them(tmp_path, options, count):
    path = residual_net(tmp_path / "net.onnx")
    model = quant.quantize_model(path, **options)
    assert ["convolution" in reason for reason in model.float_layers.values()] == [True] * count
    assert 15 < decibels(run_plainly(path, image=images(4))[0], model(images(4))) < 70


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "float8_e4m3fn"}, "can be int8, int4, uint4, but not float8_e4m3fn"),
        ({"activations": "float8_e5m2"}, "int8 or stay in float"),
        (INT4 | {"activations": "int8"}, "add activations=None"),
        (INT4 | {"block_size": None}, "such as block_size=32"),
        (INT4 | {"block_size": 48}, "one of 16, 32, 64, 128, 256"),
        ({"symmetric": True, "method": "dynamic"}, "calibrate the model"),
    ],
)
def test_what_onnxruntime_cannot_run_is_refused(tmp_path, options, message):
    path = linear_net(tmp_path / "net.onnx", WEIGHT)
    with pytest.raises(ValueError, match=message):
        quant.quantize_model(path, quant.collect_statistics(path, [X]), **options)

"""ONNX models whose layers each have their own scheme, with SmoothQuant and GPTQ."""

import dataclasses
import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import matmul_nbits_quantizer

from metrix import quant
from metrix._models import as_model
from metrix.quant._backends import as_quantizable
from metrix.quant._onnx import observer, weights
from metrix.quant._onnx.watcher import GraphWatcher
from metrix.quant._quantizable import Calibration
from metrix.quant._scheme import Scheme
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
WEIGHT = RNG.normal(size=(72, 9)).astype("f4")
# The channels are correlated, which GPTQ needs, and a few are loud, which smoothing is for.
X = RNG.normal(size=(200, 12)) @ RNG.normal(size=(12, 72)) + RNG.normal(size=(200, 72)) / 3
X = X.astype("f4")
LOUD = X * np.where(np.arange(72) % 24, 1, 50).astype("f4")
IDS = np.arange(100)
INT8 = {"weights": "int8", "activations": None, "rounding": "nearest"}
INT4 = INT8 | {"weights": "int4", "block_size": 32}
FIXED = INT8 | {"activations": "int8", "embeddings": "int8"}
SCHEMES = {
    "int8": Scheme.of(**INT8),
    "int8 in blocks": Scheme.of(**INT8, block_size=16),
    "int4": Scheme.of(**INT4),
    "uint4 by GPTQ": Scheme.of(**INT4 | {"weights": "uint4", "rounding": "gptq"}),
    "fixed": Scheme.of(**FIXED),
    "fixed by GPTQ": Scheme.of(**FIXED | {"rounding": "gptq"}),
    "dynamic": dataclasses.replace(Scheme.of(**FIXED), dynamic=True),
}


def tied_net(path, head="copy"):
    """The head has the table's transpose as a copy, as PyTorch exports it, or reads it itself."""
    net = Builder()
    net.inputs = [helper.make_tensor_value_info("ids", TensorProto.INT64, ["N"])]
    table = net.weight(values := net.random(100, 72))
    x = net.add("Gather", "embed", table, "ids")
    x = net.add("Tanh", "tanh", net.add("MatMul", "first", x, net.random(72, 72)))
    x = net.add("Gemm", "second", x, net.random(72, 72), net.random(72) / 9, transB=1)
    if head == "gemm":
        return net.save(path, net.add("Gemm", "head", x, table, transB=1))
    if head == "copy":
        return net.save(path, net.add("MatMul", "head", x, values.T))
    x = net.add("MatMul", "widen", x, net.random(72, 100))
    return net.save(path, net.add("MatMul", "head", x, table))


def from_file(model, folder, **feeds):
    model.save(path := folder / "quantized.onnx")
    onnx.checker.check_model(path, full_check=True)
    return run_plainly(path, **feeds)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "group": 2},
        {"dilations": [2, 1], "group": 4},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 1], "auto_pad": "SAME_LOWER"},
    ],
)
def test_rows_times_matrices_are_a_convolutions_outputs(tmp_path, options):
    net, groups = Builder(x=["N", 4, 8, 7]), options.get("group", 1)
    net.add("Conv", "conv", "x", net.random(8, 4 // groups, 3, 2), **options)
    path, x = net.save(tmp_path / "net.onnx", "conv"), net.random(2, 4, 8, 7)
    model = as_quantizable(path)
    rows, (matrices, channels, _) = model.sample_rows(x, None, 99)["conv"], model.weight("conv")
    expected = np.moveaxis(run_plainly(path, x=x)[0], 1, -1).reshape(-1, 8)
    found = np.concatenate(rows @ matrices, axis=1)[: len(expected)]
    assert_allclose(np.sort(found, axis=0), np.sort(expected, axis=0), atol=1e-5)
    assert not rows[:, len(expected) :].any()
    marked = model.sample_rows(0 * x + np.arange(1, 5)[:, None, None], None, 99)["conv"]
    assert_array_equal(marked.max(axis=1), channels + 1)


def test_rows_come_from_the_whole_batch_but_not_its_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(observer, "MAX_INNER_BYTES", 1)
    net = Builder(x=["N", 6, 2])
    path = net.save(tmp_path / "net.onnx", net.add("MatMul", "y", "x", net.random(2, 2)))
    x = np.arange(1.0, 61).reshape(10, 6, 1).repeat(2, axis=2)
    found = as_quantizable(path).sample_rows(x, x[..., 0] % 2 == 1, 12)["y"][0, :, 0]
    assert (len(set(found)), set(found % 2)) == (12, {1})
    assert np.ptp(found) > 35


@given(st.data())
def test_any_mix_of_schemes_adds_up_layer_by_layer(tmp_path_factory, data):
    folder, names = tmp_path_factory.mktemp("mix"), ("embed", "first", "second", "head")
    path = tied_net(folder / "net.onnx", data.draw(st.sampled_from(["copy", "gemm"])))
    chosen = data.draw(st.dictionaries(st.sampled_from(names), st.sampled_from([*SCHEMES])))
    smoothed = data.draw(st.sets(st.sampled_from(names[1:])))
    scheme = Scheme(exceptions={name: SCHEMES[it] for name, it in chosen.items()})
    factors = dict.fromkeys(smoothed, tuple(np.linspace(0.8, 1.25, 72)))
    model = as_quantizable(path).with_scheme(scheme, Calibration(factors, [(IDS, None)]))
    ranges = {name: (-0.7, 0.7) if "fixed" in it else None for name, it in chosen.items()}
    found = from_file(model.quantized(ranges), folder, ids=IDS)
    narrow = sum("4" in it for it in chosen.values())
    least, most = (12, 35) if narrow else (28, 60) if chosen else (100, np.inf)
    assert least < decibels(run_plainly(path, ids=IDS)[0], found) < most
    used, products = kernels(folder / "quantized.onnx"), [chosen.get(it, "") for it in names[1:]]
    assert used["MatMulNBits"] == sum("4" in it for it in products)
    in_float = used["MatMul"] + used["Gemm"] + used["FusedGemm"] + used["FusedMatMul"]
    assert in_float == sum(it in ("", "int8", "int8 in blocks") for it in products)


def test_convolutions_follow_their_own_schemes(tmp_path):
    path, x = residual_net(tmp_path / "net.onnx"), images(32)
    stats = quant.collect_statistics(path, [x])
    ranges = quant.quantize_model(path, stats, **FIXED | {"embeddings": None}).plan._recipe.ranges
    exceptions = {"a": SCHEMES["int8"], "b": SCHEMES["int4"], "head": SCHEMES["dynamic"]}
    model = as_quantizable(path).with_scheme(Scheme(exceptions=exceptions))
    assert [it.name for it in model.layers() if it.obstacle] == ["b"]
    found = from_file(model.quantized(ranges), tmp_path, image=x)
    assert 28 < decibels(run_plainly(path, image=x)[0], found) < 60
    used = kernels(tmp_path / "quantized.onnx")
    assert (used["QLinearConv"], used["DynamicQuantizeMatMul"]) == (1, 1)


def test_a_scheme_is_checked_for_the_layer_that_has_it(tmp_path):
    model = as_quantizable(tied_net(tmp_path / "net.onnx"))
    odd = Scheme.of(**FIXED | {"weights": "int4", "embeddings": "int4"}, block_size=32)
    assert "embed" in [
        it.name for it in model.with_scheme(Scheme(exceptions={"embed": odd})).layers()
    ]
    with pytest.raises(ValueError, match="for 'first', onnxruntime runs 4-bit weights"):
        model.with_scheme(Scheme(exceptions={"first": odd}))
    with pytest.raises(ValueError, match="all be symmetric, or none"):
        model.with_scheme(Scheme(exceptions={"first": Scheme(symmetric=True)}))


@pytest.mark.parametrize(("format", "bits"), [("int4", 4), ("uint4", 4), ("int8", 8)])
def test_blocks_hold_what_onnxruntimes_quantizer_gives(tmp_path, format, bits):
    path = linear_net(tmp_path / "net.onnx", WEIGHT)
    config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(32, format[0] == "i", bits=bits)
    theirs = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(path), algo_config=config)
    theirs.process()
    (expected,) = run_plainly(theirs.model.model.SerializeToString(), x=np.eye(72, dtype="f4"))
    ours = quant.quantize_model(path, **INT4 | {"weights": format})
    assert_allclose(ours(np.eye(72)), expected, atol=1e-6)


@pytest.mark.parametrize("format", ["int4", "uint4"])
@pytest.mark.parametrize("smooth", [None, 0.5])
@pytest.mark.parametrize(("rounding", "x"), [("gptq", X), ("bias_corrected", X + 10)])
def test_a_rounding_gives_what_it_gives_in_jax(tmp_path, format, smooth, rounding, x):
    path, options = linear_net(tmp_path / "net.onnx", WEIGHT), INT4 | {"weights": format}

    def outputs(model, rounding):
        stats = quant.collect_statistics(model, [x[:100], x[100:]])
        chosen = options | {"rounding": rounding, "smooth": smooth}
        return quant.quantize_model(model, stats, check=False, **chosen)(x)

    found = outputs(path, rounding)
    assert decibels(np.asarray(outputs(lambda x: jnp.dot(x, WEIGHT), rounding)), found) > 80
    assert decibels(x @ WEIGHT, found) > decibels(x @ WEIGHT, outputs(path, "nearest")) + 4


@pytest.mark.parametrize("method", ["minmax", "dynamic"])
@pytest.mark.parametrize("layout", ["MatMul", "Gemm", "Conv"])
def test_smoothing_rescues_the_quiet_channels(tmp_path, method, layout):
    weight = WEIGHT * np.where(np.arange(72) % 24, 1, 1 / 50).astype("f4")[:, None]
    x = {"MatMul": LOUD, "Gemm": LOUD.T, "Conv": LOUD[..., None]}[layout]
    if layout == "Conv":
        weight, method = weight.T[..., None], "minmax"
    net = Builder(x=[n if n != 200 else "N" for n in x.shape])
    net.add(layout, "y", "x", weight, **{"transA": 1} if layout == "Gemm" else {})
    path, options = net.save(tmp_path / "net.onnx", "y"), FIXED | {"embeddings": None}
    stats, (expected,) = quant.collect_statistics(path, [x]), run_plainly(path, x=x)
    make = functools.partial(
        quant.quantize_model, path, stats, method=method, check=False, **options
    )
    plain, smoothed = make(smooth=None), make(smooth=0.5)
    found = from_file(smoothed, tmp_path, x=x)
    assert decibels(expected, found) > 32 > decibels(expected, plain(x)) + 10
    assert_array_equal(quant.quantize_model(path, plan=smoothed.plan)(x), found)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("better", "offset"), [("gptq", 0), ("bias_corrected", 10)])
def test_a_rounding_improves_a_convolution_with_fixed_ranges(tmp_path, symmetric, better, offset):
    net, x = Builder(x=["N", 8, 9]), X.reshape(-1, 8, 9) + offset
    weight = net.random(6, 4, 5)
    path = net.save(tmp_path / "net.onnx", net.add("Conv", "y", "x", weight, group=2))
    stats, found = quant.collect_statistics(path, [x]), {}
    for rounding in ("nearest", better):
        options = FIXED | {"embeddings": None, "rounding": rounding, "symmetric": symmetric}
        from_file(quant.quantize_model(path, stats, **options), tmp_path, x=x)
        graph = onnx.load(tmp_path / "quantized.onnx").graph
        stored = {it.name: numpy_helper.to_array(it) for it in graph.initializer}
        (node,) = (it for it in graph.node if np.ndim(stored.get(it.input[0])) == 3)
        error = stored[node.input[0]] * stored[node.input[1]][:, None, None] - weight
        windows = np.lib.stride_tricks.sliding_window_view(x.reshape(-1, 2, 4, 9), 5, axis=3)
        found[rounding] = np.linalg.norm(
            np.einsum("ngcpk,gock->ngop", windows, error.reshape(2, 3, 4, 5))
        )
    assert found[better] < 0.95 * found["nearest"]


@pytest.mark.parametrize(("room", "passes"), [(2**26, 1), (0, 2)])
def test_a_search_reads_the_examples_once_if_the_grams_fit(tmp_path, monkeypatch, room, passes):
    calls, grams = [], GraphWatcher.grams
    monkeypatch.setattr(GraphWatcher, "grams", lambda *given: calls.append(1) or grams(*given))
    monkeypatch.setattr(weights, "MIN_GRAM_BYTES", room)
    net = Builder(x=["N", 72])
    x = net.add("Tanh", "tanh", "x")
    outputs = [
        net.add("MatMul", name, it, net.random(72, 9))
        for name, it in zip("abc", ["x", "x", x], strict=True)
    ]
    model = as_quantizable(net.save(tmp_path / "net.onnx", *outputs))

    def run(examples):
        chosen = model.with_scheme(SCHEMES["uint4 by GPTQ"], Calibration({}, [(examples, None)]))
        return chosen.quantized(dict.fromkeys("abc"))(X)["c"]

    assert_array_equal(first := run(X), run(X))
    assert len(calls) == passes
    assert not np.array_equal(run(LOUD), first)


@pytest.mark.parametrize("head", ["copy", "gemm"])
@pytest.mark.parametrize(
    ("options", "least_db", "size"),
    [
        (INT8, 35, 7200),
        (INT8 | {"rounding": "gptq", "smooth": 0.5}, 35, 7200),
        (INT4, 12, 4800),
        (INT4 | {"weights": "uint4", "rounding": "gptq", "smooth": 0.5}, 12, 4800),
        (INT4 | {"embeddings": "int8"}, 15, 7200),
        (INT8 | {"rounding": "bias_corrected"}, 35, 7200),
        (FIXED | {"rounding": "gptq", "smooth": 0.5}, 28, 7200),
    ],
)
def test_a_tied_table_is_held_once(tmp_path, head, options, least_db, size):
    path = tied_net(tmp_path / "net.onnx", head)
    model = quant.quantize_model(path, quant.collect_statistics(path, [IDS]), **options)
    assert decibels(run_plainly(path, ids=IDS)[0], from_file(model, tmp_path, ids=IDS)) > least_db
    stored = onnx.load(tmp_path / "quantized.onnx").graph.initializer
    assert [len(it.raw_data) for it in stored if 100 in it.dims and len(it.raw_data) > 2000] == [
        size
    ]


def test_a_copy_of_a_table_is_tied_and_counts_once(tmp_path):
    path = tied_net(tmp_path / "net.onnx")
    model = as_quantizable(path).with_scheme(SCHEMES["int8"])
    assert [it.name for it in model.layers() if it.is_tied] == ["head"]
    assert model.weight("head").sharers == ("embed", "head")
    assert_array_equal(model.weight("head").matrices, model.weight("embed").matrices)
    assert as_model(path).weight_bytes() == 4 * 72 * (100 + 72 + 72 + 1)


@pytest.mark.parametrize(("options", "least_db"), [(INT4, 12), (INT8, 33)])
def test_a_table_that_a_product_reads_the_other_way(tmp_path, options, least_db):
    path = tied_net(tmp_path / "net.onnx", "upright")
    found = from_file(quant.quantize_model(path, **options), tmp_path, ids=IDS)
    assert least_db < decibels(run_plainly(path, ids=IDS)[0], found) < 60


def test_a_released_plan_keeps_a_tied_layers_own_format(tmp_path):
    """Release 0.2 made the plan and the outputs, with an int4 head beside its int8 table."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    model = quant.quantize_model(
        tied_net(tmp_path / "net.onnx"), plan=fixtures / "plan_v2_tied.json"
    )
    assert (model.precisions["embed"], model.precisions["head"]) == ("int8", "int4")
    assert_allclose(model(IDS[:4]), np.load(fixtures / "plan_v2_tied_outputs.npy"), atol=1e-6)


def test_inputs_that_the_weights_rule_out_are_not_said_to_be_noisy(tmp_path):
    path, x = residual_net(tmp_path / "net.onnx"), np.ones((16, 3, 8, 8), "f4")
    int8 = quant.quantize_model(path, quant.collect_statistics(path, [x]), block_size=16)
    assert "since int8 can't go with these weights" in str(int8)

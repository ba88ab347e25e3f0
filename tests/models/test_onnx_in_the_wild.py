"""ONNX files as exporters and hubs leave them, and the providers that run them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

import metrix
from metrix import quant
from metrix._cli import main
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

pytestmark = pytest.mark.usefixtures("quick_compiles")


def quantized_file(path, x, **options):
    stats = quant.collect_statistics(path, [x])
    quant.quantize_model(path, stats, method="minmax", **options).save(path.with_stem("int8"))
    onnx.checker.check_model(path.with_stem("int8"), full_check=True)
    return path.with_stem("int8")


@pytest.mark.parametrize("op_type", ["Gemm", "MatMul", "Conv"])
@pytest.mark.parametrize(
    ("weight", "bias", "top"),
    [
        ([[0.01, 0]], [0, 0.4], 255),
        ([[1e-5, 0.01]] * 32, [3, 1], 1),
        ([[-1e-5, 1e-42]] * 32, [-3, -1], 1),
        ([[0, 0.01]] * 32, [0, 1], 1e-20),
        ([[1e-5, 1e-5]] * 70_000, [3, 1], 1),
    ],
    ids=["pruned", "tiny", "negative", "tiny inputs", "long sum"],
)
def test_pruned_and_tiny_channels_keep_their_bias(tmp_path, op_type, weight, bias, top):
    weight, bias = np.float32(weight), np.float32(bias)
    x = np.float32([[0], [top]]).repeat(len(weight), axis=1)
    expected, space = np.float64(x) @ weight + bias, (1, 1) * (op_type == "Conv")
    net = Builder(x=["N", len(weight), *space])
    if op_type == "MatMul":
        net.add("Add", "y", net.add("MatMul", "dense", "x", weight), bias)
    else:
        net.add(op_type, "y", "x", weight.T[..., None, None] if space else weight, bias)
    path, x = net.save(tmp_path / "net.onnx", "y"), x.reshape(x.shape + space)
    ranges = {"y": (0, top), "dense": (0, top), "tensor:y": (expected.min(), expected.max())}
    # A convolution's outputs are 8-bit codes, and are only right to one of their steps.
    tolerance = abs(expected).max() / 255 if space else 1e-4
    assert_allclose(
        as_quantizable(path).quantized(ranges)(x).reshape(2, 2), expected, 0.01, tolerance
    )


def test_a_pruned_batch_norm_channel_costs_no_accuracy(tmp_path):
    net, ones = Builder(image=["N", 3, 8, 8]), np.ones(4, np.float32)
    x = net.conv("conv", "image", 3)
    net.add("BatchNormalization", "y", x, np.float32([1, 0, 1e-9, 1]), ones / 3, 0 * ones, ones)
    path, x = net.save(tmp_path / "net.onnx", "y"), 100 * images(4)
    before, after = (run_plainly(each, image=x)[0] for each in (path, quantized_file(path, x)))
    assert decibels(before, after) > 30
    assert abs(after[:, 1:3] - 1 / 3).max() <= np.ptp(before) / 510


def test_a_shared_weight_suits_the_bias_of_each_layer(tmp_path):
    net = Builder(x=["N", 32])
    weight = net.weight(np.full((32, 2), 1e-5, np.float32))
    outputs = [net.add("Gemm", f"y{n}", "x", weight, np.float32([n, 0])) for n in (30, 0)]
    model, x = as_quantizable(net.save(tmp_path / "net.onnx", *outputs)), np.ones((1, 32))
    found = model.quantized(dict.fromkeys(outputs, (0, 1)))(x)
    assert_allclose([found["y30"], found["y0"]], [[[30.00032, 32e-5]], [[32e-5] * 2]], atol=1e-4)


def test_a_float16_file_is_quantized_and_keeps_its_types(tmp_path):
    net = Builder(x=["N", 64], ids=["N"])
    net.inputs[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    net.inputs[1].type.tensor_type.elem_type = TensorProto.INT64
    table, weight, bias = (np.float16(net.random(*it)) for it in [(256, 64), (64, 64), (64,)])
    x = net.add("Add", "sum", "x", net.add("Gather", "rows", table, "ids"))
    x = net.add("Tanh", "tanh", net.add("Cast", "wide", x, to=TensorProto.FLOAT))
    net.add("Gemm", "y", net.add("Cast", "narrow", x, to=TensorProto.FLOAT16), weight, bias)
    onnx.save(net.model("y", dtype=TensorProto.FLOAT16), path := tmp_path / "net.onnx")
    feeds = {"x": np.float16(net.random(8, 64)), "ids": np.arange(8)}
    int8 = quantized_file(path, feeds)
    (y,) = run_plainly(int8, **feeds)
    assert (y.dtype, kernels(int8)["QGemm"]) == (np.float16, 1)
    assert decibels(np.tanh(np.float64(feeds["x"]) + table[:8]) @ weight + bias, y) > 30
    assert int8.stat().st_size < path.stat().st_size


@pytest.mark.parametrize("ignore", [(), "head"])
@pytest.mark.parametrize("op_type", ["MatMul", "Gemm"])
def test_a_tied_weight_is_stored_once(tmp_path, op_type, ignore):
    net = Builder(ids=["N"])
    net.inputs[0].type.tensor_type.elem_type = TensorProto.INT64
    table = net.weight(net.random(1000, 64))
    x = net.add("MatMul", "mix", net.add("Gather", "rows", table, "ids"), net.random(64, 64))
    if op_type == "Gemm":
        net.add("Gemm", "head", x, table, transB=1)
    else:
        net.add("MatMul", "head", x, net.add("Transpose", "turned", table))
    path, ids = net.save(tmp_path / "net.onnx", "head"), np.arange(8)
    int8 = quantized_file(path, ids, ignore=ignore)
    assert as_model(int8).weight_bytes() <= as_model(path).weight_bytes() == 272_384
    assert decibels(*(run_plainly(each, ids=ids)[0] for each in (path, int8))) > 30
    used = kernels(int8)
    assert used["MatMul"] + used["Gemm"] == bool(ignore)
    assert (used["QuantizeLinear"], used["Transpose"]) == (1, 0)


def split_net(folder):
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "net.onnx_data"}
    return residual_net(folder / "net.onnx", **options)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
@pytest.mark.parametrize("linked", [["net.onnx_data"], ["net.onnx", "net.onnx_data"]])
def test_weights_behind_links(tmp_path, link, linked):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    path = split_net(tmp_path / "snapshot")
    (expected,) = run_plainly(path, image=images(4))
    for index, name in enumerate(linked):
        blob = path.with_name(name).rename(tmp_path / "blobs" / f"{index:08x}")
        getattr(path.with_name(name), link)(blob)
    assert_array_equal(as_model(path)(images(4)), expected)
    assert decibels(expected, run_plainly(quantized_file(path, images(4)), image=images(4))[0]) > 25


def test_weights_that_are_cut_short_or_outside_the_folder_are_refused(tmp_path):
    path = split_net(tmp_path)
    (tmp_path / "net.onnx_data").write_bytes(b"short")
    with pytest.raises(ValueError, match="cut short"):
        quant.collect_statistics(path, [images(1)])
    for location in ("../net.onnx_data", str(tmp_path / "net.onnx_data")):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "other.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="must lie in its own folder"):
            as_model(tmp_path / "other.onnx")


@pytest.mark.parametrize("blobs", ["hub/models--a--b/blobs", "hub/blobs/ab"])
def test_weights_in_either_store_of_hugging_face(tmp_path, blobs):
    for folder in (blobs, snapshot := "hub/models--a--b/snapshots/main/onnx"):
        (tmp_path / folder).mkdir(parents=True)
    path = split_net(tmp_path / snapshot)
    (expected,), weights = run_plainly(path, image=images(4)), path.with_name("net.onnx_data")
    weights.symlink_to(weights.rename(tmp_path / blobs / "ab12"))
    assert_array_equal(as_model(path)(images(4)), expected)


@pytest.mark.parametrize("route", ["file", "folder", "blobs", "sparse"])
def test_a_link_out_of_the_folder_and_its_cache_is_refused(tmp_path, route):
    (folder := tmp_path / "repository/snapshots/main").mkdir(parents=True)
    (private := tmp_path / "private").mkdir()
    path = split_net(folder)
    secret = (folder / "net.onnx_data").rename(private / "net.onnx_data")
    model = onnx.load(path, load_external_data=False)
    if route == "folder":
        (folder / "data").symlink_to(private)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = "data/net.onnx_data"
    elif route == "blobs":
        (blobs := tmp_path / "repository/blobs").symlink_to(private)
        (folder / secret.name).symlink_to(blobs / secret.name)
    else:
        (folder / secret.name).symlink_to(secret)
    while route == "sparse" and model.graph.initializer:
        model.graph.sparse_initializer.add(values=model.graph.initializer.pop())
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match=r"is a link to .*private"):
        quant.quantize_model(path)


def test_saving_again_leaves_one_weights_file_as_readable_as_the_model(tmp_path, monkeypatch):
    x, path = images(1).reshape(3, 64), tmp_path / "int8.onnx"
    int8 = quant.quantize_model(linear_net(tmp_path / "net.onnx", np.eye(64)))
    with monkeypatch.context() as patch:
        patch.setattr(file, "MAX_INLINE_BYTES", 0)
        int8.save(path)
        moved = path.rename(tmp_path / "moved.onnx")
        (kept,) = tmp_path.glob("*.data")
        assert kept.stat().st_mode == moved.stat().st_mode
        for _ in range(3):
            int8.save(path)
            path.chmod(0o640)
    (weights,) = set(tmp_path.glob("*.data")) - {kept}
    assert weights.stat().st_mode == path.stat().st_mode
    assert_array_equal(run_plainly(path, x=x), run_plainly(moved, x=x))
    int8.save(path)
    assert list(tmp_path.glob("*.data")) == [kept]


@pytest.mark.parametrize("batch", ["N", 2])
def test_an_input_with_a_default_takes_what_it_is_fed(tmp_path, monkeypatch, batch):
    net = Builder(x=[batch, 4], w0=[batch, 4])
    scaled = net.add("Mul", "scaled", "x", np.ones((1 if batch == "N" else 2, 4), "f4"))
    path = net.save(tmp_path / "net.onnx", net.add("MatMul", "y", scaled, np.eye(4, dtype="f4")))
    x = np.eye(4, dtype="f4")
    feeds = {"x": x, "w0": -x}
    stats = quant.collect_statistics(path, [feeds, x])
    assert stats.range("y", "minmax") == (-1, 1)
    for model in (as_model(path), quant.quantize_model(path, stats)):
        assert_allclose([model(feeds), model((x, -x)), model(x)], [-x, -x, x], atol=0.01)

    monkeypatch.chdir(tmp_path)
    np.savez("val.npz", y=np.arange(4), **feeds)
    assert main(["calibrate", "net.onnx", "--data", "val.npz"]) == 0
    assert quant.Statistics.load("net_statistics.json").metrics == {"accuracy": 0}


def test_a_tuple_holds_an_attention_mask_where_the_graph_has_one(tmp_path):
    net = Builder(x=["N", 3, 2], attention_mask=["N", 3])
    path = net.save(tmp_path / "net.onnx", net.add("MatMul", "y", "x", np.eye(2, dtype="f4")))
    mask = np.array([[0, 1, 1], [1, 0, 0]])
    batches = [((np.eye(2)[mask], mask), np.ones((2, 3), int))]
    stats = quant.collect_statistics(path, batches)
    assert (stats.counts("y").total, stats.metrics) == (6, {"accuracy": 1})
    report = metrix.compare(path, quant.quantize_model(path, stats), batches)
    assert report.metrics["accuracy"].baseline == 1


@pytest.mark.parametrize(("kind", "size"), [("INT2", 251), ("UINT4", 501), ("FLOAT4E2M1", 501)])
def test_narrow_weights_count_as_packed(tmp_path, kind, size):
    if not hasattr(TensorProto, kind):
        pytest.skip("this onnx is older than the type")
    net = Builder(x=["N"])
    net.add("Identity", "y", "x")
    model = net.model("y")
    code = getattr(TensorProto, kind)
    model.graph.initializer.add(name="w", data_type=code, dims=[1001], raw_data=bytes(size))
    onnx.save(model, tmp_path / "net.onnx")
    assert as_model(tmp_path / "net.onnx").weight_bytes() == size


@pytest.mark.parametrize("place", ["inside", "external", "constant"])
def test_a_report_says_where_weights_can_overflow(tmp_path, monkeypatch, place):
    monkeypatch.setattr(saturation, "kernels_saturate", lambda: True)
    net, codes = Builder(x=["N", 4]), np.full((4, 4), 127, np.int8)
    if place == "constant":
        codes = net.add("Constant", "codes", value=onnx.numpy_helper.from_array(codes))
    product = net.add("MatMulInteger", "sums", net.add("Cast", "u8", "x", to=2), codes)
    options = {"save_as_external_data": place == "external", "size_threshold": 0}
    path = net.save(tmp_path / "net.onnx", net.add("Cast", "y", product, to=1), **options)
    with pytest.warns(RuntimeWarning, match="can overflow"):
        results = metrix.score(path, [np.eye(4)]), metrix.compare(abs, {"a": path}, [np.eye(4)])
    assert all("can overflow" in str(result) for result in results)


def test_a_ruined_layer_is_named(tmp_path):
    net, offset = Builder(x=["N", 4]), np.float32([5000, 0, 0, 0])
    x = net.add("Tanh", "tanh", net.add("MatMul", "first", "x", net.random(4, 4)))
    x = net.add("MatMul", "fragile", net.add("Sub", "moved", x, offset), np.eye(4, dtype="f4"))
    net.add("MatMul", "last", net.add("Sub", "back", x, -offset), net.random(4, 4))
    path, x = net.save(tmp_path / "net.onnx", "last"), net.random(16, 4)
    with pytest.warns(RuntimeWarning, match=r"int8 ruins 'fragile'\. On 16 calibration examples"):
        quantized_file(path, x)
    quantized_file(path, x, ignore="fragile")


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for onnxruntime-gpu, and lists the provider of each run of a model."""

    class Session(onnxruntime.InferenceSession):
        starts, runs = True, []

        def __init__(self, model, options, providers, **more):
            super().__init__(model, options, ["CPUExecutionProvider"], **more)
            self.providers = [*providers[: self.starts], "CPUExecutionProvider"]

        def get_providers(self):
            return self.providers

        def run(self, *arguments):
            self.runs.append(self.providers[0])
            return super().run(*arguments)

    saturation.kernels_saturate()  # It is cached, and always runs on the CPU.
    available = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    return Session


@pytest.mark.parametrize("provider", ["cuda", "CUDAExecutionProvider"])
def test_every_run_is_on_the_named_provider(tmp_path, cuda, provider):
    path, x = linear_net(tmp_path / "net.onnx", np.eye(4)), images(1).reshape(-1, 4)
    batches = [(x, x.argmax(axis=1))]
    stats = quant.collect_statistics(path, batches, provider=provider)
    quant.quantize_model(path, stats, provider=provider)(x)
    metrix.score(path, batches, provider=provider)
    quant.tune(path, stats, batches, max_drop=0.9, progress=False, provider=provider)
    assert set(cuda.runs) == {"CUDAExecutionProvider"}

    on_cpu = quant.quantize_model(path, stats)
    cuda.runs.clear()
    metrix.compare(path, on_cpu, batches, provider=provider)
    metrix.compare(lambda x: x, path, batches, provider=provider)
    assert set(cuda.runs) == {"CUDAExecutionProvider"}
    on_cpu(x)
    assert cuda.runs[-1] == "CPUExecutionProvider"


def test_a_provider_that_cannot_run_the_model_is_an_error(tmp_path, cuda):
    path, batches = linear_net(tmp_path / "net.onnx", np.eye(2)), [np.eye(2)]
    with pytest.raises(ValueError, match="not available: this onnxruntime has CUDAExec"):
        metrix.score(path, batches, provider="tensorrt")
    with pytest.raises(ValueError, match="is for ONNX files"):
        metrix.score(lambda x: x, batches, provider="cuda")
    cuda.starts = False
    with pytest.raises(ValueError, match="on CUDAExecutionProvider: it did not start"):
        metrix.score(path, batches, provider="cuda")
    assert cuda.runs == []


@pytest.mark.parametrize("command", ["score", "calibrate", "quantize", "compare net.onnx"])
def test_each_command_takes_a_provider(tmp_path, monkeypatch, cuda, command):
    monkeypatch.chdir(tmp_path)
    linear_net("net.onnx", np.eye(4))
    np.savez("val.npz", x=np.eye(4), y=np.arange(4))
    line = f"{command} net.onnx --data val.npz --provider".split()
    assert main([*line, "cuda"]) == 0
    assert set(cuda.runs) == {"CUDAExecutionProvider"}
    assert main([*line, "tensorrt"]) == 2

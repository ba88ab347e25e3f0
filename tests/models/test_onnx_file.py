import json
import sys

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metrix._models import as_model
from metrix.quant._backends import as_quantizable
from metrix.quant._calibration.activations import ZEROS
from metrix.quant._files import noted_plan
from metrix.quant._onnx import observer
from tests.models.onnx_graphs import Builder, images, linear_net, residual_net, run_plainly


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return residual_net(tmp_path_factory.mktemp("onnx") / "net.onnx")


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.float64, np.asfortranarray])
def test_gives_what_onnxruntime_gives(net, convert):
    (expected,) = run_plainly(net, image=images(4))
    np.testing.assert_array_equal(as_model(net)(convert(images(4))), expected)


def test_layers_keep_the_files_names_and_order(net):
    layers = as_quantizable(net).layers()
    assert [(layer.name, layer.kind, layer.shape) for layer in layers] == [
        ("stem", "conv", (4, 3, 3, 3)),
        ("a", "conv", (4, 4, 3, 3)),
        ("b", "conv", (4, 4, 3, 3)),
        ("head", "linear", (6, 4)),
    ]


def test_unnamed_nodes_go_by_their_outputs(net, tmp_path):
    model = onnx.load(net)
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, tmp_path / "unnamed.onnx")
    assert as_quantizable(tmp_path / "unnamed.onnx").layers() == as_quantizable(net).layers()


def test_several_inputs_and_outputs(tmp_path):
    net = Builder(a=["N", 2], b=["N", 2])
    outputs = net.add("Sub", "minus", "a", "b"), net.add("Add", "both", "a", "b")
    model = as_quantizable(net.save(tmp_path / "two.onnx", *outputs))
    a, b = np.full((3, 2), 5), np.ones((3, 2))
    for inputs in [(a, b), [a, b], {"b": b, "token_type_ids": a, "a": a}]:
        assert [(name, value[0, 0]) for name, value in model(inputs).items()] == [
            ("minus", 4),
            ("both", 6),
        ]
    with pytest.raises(ValueError, match=r"takes 'a' \(float32, any x 2\), 'b' .* but got 1 array"):
        model(a)
    with pytest.raises(ValueError, match="but got the names 'a', 'c'"):
        model({"a": a, "c": b})
    with pytest.raises(ValueError, match="leave out 'c'"):
        model({"a": a, "b": b, "c": b})


def test_a_wrong_shape_names_both(net):
    with pytest.raises(ValueError, match=r"any x 3 x 8 x 8.*shape \(4, 8, 8, 3\)"):
        as_model(net)(images(4).transpose(0, 2, 3, 1))


def test_integer_inputs_are_never_rounded_or_wrapped(tmp_path):
    net = Builder(ids=["N"])
    net.inputs[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    net.add("Gather", "rows", np.eye(3, dtype=np.float32), "ids")
    model = as_quantizable(net.save(tmp_path / "ids.onnx", "rows"))
    np.testing.assert_array_equal(model(np.array([2.0])), [[0, 0, 1]])
    for bad in ([0.5], [2**32 + 1], [np.nan]):
        with pytest.raises(ValueError, match="values that int32 can't hold"):
            model(np.array(bad))
    with pytest.raises(ValueError, match=r"ids\.onnx failed on a batch"):
        model(np.array([7]))


@pytest.mark.parametrize("size", [1, 3, 4, 8])
def test_a_fixed_batch_size_changes_neither_outputs_nor_statistics(net, tmp_path, size):
    fixed = as_quantizable(residual_net(tmp_path / "fixed.onnx", batch=size))
    expected, free = as_quantizable(net).observe(images(4))
    outputs, found = fixed.observe(images(4))
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    np.testing.assert_allclose(fixed(images(4)), expected, atol=1e-5)
    assert list(found) == list(free)
    for key, summary in found.items():
        assert summary.counts.sum() == free[key].counts.sum()
        np.testing.assert_allclose(summary.channels.high, free[key].channels.high, atol=1e-5)


def test_a_large_batch_is_watched_in_slices(net, monkeypatch):
    expected, whole = as_quantizable(net).observe(images(8))
    monkeypatch.setattr(observer, "MAX_INNER_BYTES", 10_000)
    sizes, run = [], onnxruntime.InferenceSession.run

    def watched(session, names, feeds):
        sizes.append(len(feeds["image"]))
        return run(session, names, feeds)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    outputs, found = as_quantizable(net).observe(images(8))
    assert max(sizes) == 4
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    for key, summary in whole.items():
        assert found[key].counts.sum() == summary.counts.sum()
        np.testing.assert_allclose(found[key].channels.low, summary.channels.low, atol=1e-5)


def test_a_batch_stays_whole_if_the_output_is_not_by_row(tmp_path, monkeypatch):
    monkeypatch.setattr(observer, "MAX_INNER_BYTES", 1)
    net = Builder(x=["N", 4])
    net.add("ReduceMax", "y", net.add("MatMul", "dense", "x", np.eye(4, dtype="f4")), keepdims=0)
    x = net.random(4, 4)
    assert as_quantizable(net.save(tmp_path / "max.onnx", "y")).observe(x)[0] == x.max()


def test_padding_is_found_when_examples_are_not_on_the_first_axis(tmp_path):
    net = Builder(x=[2, 4, 3])
    x = net.add("Transpose", "by_time", "x", perm=[1, 0, 2])
    net.add("Transpose", "y", net.add("MatMul", "dense", x, net.random(3, 3)), perm=[1, 0, 2])
    x = net.random(3, 4, 3)
    _, found = as_quantizable(net.save(tmp_path / "time.onnx", "y")).observe(x)
    assert found["dense"].counts.sum() == x.size
    np.testing.assert_array_equal(found["dense"].channels.high, x.max(axis=(0, 1)))


def test_statistics_are_those_of_the_inner_tensors(net, tmp_path):
    model = onnx.load(net)
    model.graph.output.add(name="r1")
    onnx.save(model, tmp_path / "open.onnx")
    _, inner = run_plainly(tmp_path / "open.onnx", image=images(4))
    found = as_quantizable(net).observe(images(4))[1]["b"]
    np.testing.assert_allclose(found.channels.maximum, inner.max(axis=(0, 2, 3)), rtol=1e-5)
    assert (found.counts.sum(), found.counts[ZEROS]) == (inner.size, np.sum(inner == 0))


def test_masked_tokens_are_left_out(tmp_path):
    net = Builder(x=[2, 3, 4])
    net.add("Add", "y", net.add("MatMul", "dense", "x", net.random(4, 4)), net.random(4))
    x, mask = net.random(2, 3, 4), np.array([[1, 1, 0], [1, 0, 0]])
    x[mask == 0] = 1e6
    _, found = as_quantizable(net.save(tmp_path / "tokens.onnx", "y")).observe(x, mask)
    np.testing.assert_array_equal(found["dense"].channels.high, x[mask == 1].max(axis=0))


def test_external_weights(net, tmp_path):
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
    model = as_quantizable(residual_net(tmp_path / "split.onnx", **options))
    np.testing.assert_array_equal(model(images(4)), as_model(net)(images(4)))
    assert model.layers() == as_quantizable(net).layers()
    assert as_model(model).weight_bytes() == (tmp_path / "weights.bin").stat().st_size
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"keeps its weights in .*weights\.bin"):
        as_model(tmp_path / "split.onnx")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x08\x07\x3a\xff"])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=r"bad\.onnx can't be read as an ONNX model"):
        as_model(tmp_path / "bad.onnx")


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    path = linear_net(tmp_path / "net.onnx", np.eye(2))
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[onnx\]"'):
        as_model(path)


_JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["", "a", "12"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["", "a", "12"]), inner)
    ),
)


@given(_JSON)
def test_a_damaged_note_of_ranges_counts_as_none(value):
    noted = noted_plan({"metrix.ranges.v1": json.dumps(value)})
    for low, high in noted[1].values() if noted else ():
        assert -np.inf < low <= high < np.inf

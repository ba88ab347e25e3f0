"""Batches and outputs in the forms that loaders and models give."""

from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import metrix
from metrix import quant

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(100, 8)).astype("f4"), RNG.normal(size=(8, 6)).astype("f4")
Y = (X @ W).argmax(1)


def batches(inputs, labels=lambda y: y):
    return [(inputs(X[i : i + 50]), labels(Y[i : i + 50])) for i in (0, 50)]


def test_dicts_keep_their_order():
    def model(parts):
        scores = jnp.hstack(list(parts.values())) @ W
        return {"scores": scores, "aux": -scores}, parts

    given = batches(lambda x: {"user": x[:, :4], "item": x[:, 4:]})
    assert metrix.score(model, given, "acc", max_examples=49).metrics == {"accuracy": 1}
    stats = quant.collect_statistics(model, given, "acc")
    assert stats.metrics == {"accuracy": 1}
    accuracy = metrix.compare(model, quant.quantize_model(model, stats), given, "acc").metrics
    assert accuracy["accuracy"].baseline == 1
    assert accuracy["accuracy"].candidate > 0.9


def test_a_padded_dict_keeps_its_order():
    padded, _ = metrix.pad_batch({"user": X[:3], "item": Y[:3]}, 4)
    assert [(name, len(x)) for name, x in padded.items()] == [("user", 4), ("item", 4)]


def test_an_input_that_rows_share_does_not_count_them():
    given = batches(lambda x: UserDict(temperature=np.ones(1), x=x), lambda y: tuple(y.tolist()))
    result = metrix.score(lambda d: d["x"] @ W / d["temperature"], given, "acc", max_examples=70)
    assert (result.num_examples, result.metrics) == (70, {"accuracy": 1})


def test_flat_token_labels_are_cut_with_their_rows():
    given = batches(lambda x: x.reshape(10, 5, 8))
    result = metrix.score(lambda x: x.reshape(-1, 8) @ W, given, "acc", max_examples=15)
    assert (result.num_examples, result.metrics) == (15, {"accuracy": 1})


def test_one_array_of_labels_with_named_outputs():
    history = metrix.callbacks.fit(lambda b: (b[1], {"logits": b[0] @ W}), batches(np.array), "acc")
    assert history[0]["train"] == {"accuracy": 1}


def test_a_pytorch_model_is_sent_to_onnx():
    with pytest.raises(TypeError, match="pass an ONNX file"):
        quant.collect_statistics(torch.nn.Linear(8, 6), batches(torch.from_numpy))


def test_bfloat16_tensors_reach_a_jax_model():
    def model(x):
        return x.astype("f4") @ W

    given = batches(lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True))
    assert quant.collect_statistics(model, given).metrics["accuracy"] > 0.95
    assert metrix.score(model, given, devices=1).metrics["accuracy"] > 0.95


def test_groups_and_weights_that_nothing_reads_are_refused():
    def model(x):
        return x @ W

    grouped, weighted = [metrix.Batch(X, Y, group=Y % 2)], [metrix.Batch(X, weight=Y)]
    for call in (
        lambda: metrix.score(model, grouped),
        lambda: metrix.compare(np.sin, np.sin, [metrix.Batch(X[:, 0], group=Y % 2)]),
        lambda: quant.collect_statistics(model, grouped, "acc"),
        lambda: metrix.score(model, weighted),
        lambda: quant.collect_statistics(model, weighted),
    ):
        with pytest.raises(TypeError, match=r"no metric reads the batch's (group|weight)="):
            call()
    # The two metrics are fed apart, since only one names an output.
    metrics = [metrix.PerGroup("acc", 2, name="each"), metrix.Accuracy(output_names=["b"])]
    found = metrix.score(lambda x: {"a": x @ W, "b": -x @ W}, grouped, metrics).metrics
    assert (found["each_by_group"].tolist(), found["accuracy"]) == ([1, 1], 0)


def test_batches_on_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Explicit,))
    x, y = jax.device_put((X, Y), jax.NamedSharding(mesh, jax.P("rows")))
    keep = np.arange(100) % 3 > 0

    def model(x):
        return jnp.matmul(x, W, out_sharding=jax.NamedSharding(mesh, jax.P("rows")))

    result = metrix.score(model, [(x, y)], "acc", max_examples=33)
    assert (result.num_examples, result.metrics) == (33, {"accuracy": 1})
    on_mesh, on_host = (
        quant.collect_statistics(each, [metrix.Batch(*it, mask=keep), it], max_examples=99)
        for each, it in ((model, (x, y)), (lambda x: x @ W, (X, Y)))
    )
    assert (on_mesh.to_json(), on_mesh.metrics) == (on_host.to_json(), on_host.metrics)
    assert on_mesh.counts("W").total == 99 * 8
    with jax.set_mesh(mesh):
        int8 = quant.quantize_model(model, quant.collect_statistics(model, [x]))
        assert metrix.compare(model, int8, [(x, y)], max_examples=51).agreement > 0.9
        stats = quant.collect_statistics(model, [x])
        _, tuned = quant.tune(model, stats, [(x, y)], max_drop=0.5, progress=False)
        scale = np.full((100, 2), 0.1)
        codes = quant.quantize(x, scale, block_size=4)
    np.testing.assert_array_equal(codes, quant.quantize(X, scale, block_size=4))
    _, expected = quant.tune(lambda x: x @ W, stats, [(X, Y)], max_drop=0.5, progress=False)
    assert (tuned.num_examples, tuned.agreement) == (expected.num_examples, expected.agreement)


def test_labels_inside_a_dict_are_mentioned():
    def model(batch):
        return batch["x"] @ W

    batch = {"x": X, "labels": Y}
    for result in (metrix.score(model, [batch] * 2), metrix.compare(model, model, [batch] * 2)):
        assert str(result).count("pass each batch as (batch, batch['labels'])") == 1
    assert metrix.score(model, [(batch, batch["labels"])], "acc").notes == ()

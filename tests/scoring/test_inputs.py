"""Batches and outputs in the forms that loaders and models give."""

from collections import UserDict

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


def test_padding_that_counts_as_data_is_mentioned():
    mask, labels = np.arange(5) < np.arange(1, 21)[:, None], Y.reshape(20, 5)
    inputs = {"x": (X @ W).reshape(20, 5, 6), "attention_mask": torch.tensor(mask)}

    def notes(batch, model=lambda x: x["x"], metrics="acc"):
        results = (
            metrix.score(model, [batch], metrics),
            metrix.compare(model, model, [batch], metrics),
        )
        return ["attention_mask is 0 count as data" in str(result) for result in results]

    assert notes((inputs, labels)) == [True, True]
    assert notes(metrix.Batch(inputs, labels, mask=mask)) == [False, False]
    assert notes((inputs | {"attention_mask": mask | True}, labels)) == [False, False]
    assert notes((inputs, labels[:, 0]), lambda x: x["x"][:, 0]) == [False, False]
    assert notes((inputs, labels), metrics=metrix.Accuracy(ignore_label=-100)) == [False, True]


def test_labels_inside_a_dict_are_mentioned():
    def model(batch):
        return batch["x"] @ W

    batch = {"x": X, "labels": Y}
    for result in (metrix.score(model, [batch] * 2), metrix.compare(model, model, [batch] * 2)):
        assert str(result).count("pass each batch as (batch, batch['labels'])") == 1
    assert metrix.score(model, [(batch, batch["labels"])], "acc").notes == ()

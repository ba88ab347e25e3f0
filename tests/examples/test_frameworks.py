"""Runs each framework's example, and checks its values against scikit-learn's."""

import importlib
import logging

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, log_loss, top_k_accuracy_score

pytestmark = pytest.mark.usefixtures("quick_compiles")

PICTURES, LABELS = load_digits(return_X_y=True)
PICTURES = (PICTURES / 16).astype(np.float32)


def example(name):
    return importlib.import_module(f"examples.{name}")


def check(values, labels, logits):
    scores = softmax(np.asarray(logits, np.float64), axis=1)
    reference = {
        "accuracy": accuracy_score(labels, scores.argmax(1)),
        "top_k_accuracy_3": top_k_accuracy_score(labels, scores, k=3),
        "cross-entropy": log_loss(labels, scores),
        "loss": log_loss(labels, scores),
        "perplexity": np.exp(log_loss(labels, scores)),
    }
    assert len(values) >= 2
    assert values == pytest.approx({name: reference[name] for name in values}, rel=1e-5)


@pytest.mark.usefixtures("needs_nnx")
def test_flax_nnx(caplog):
    caplog.set_level(logging.INFO, "metrix")
    _, metric = example("flax_nnx").train()
    assert metric.get_global()[1][0] > 0.85
    assert caplog.messages[-1].startswith("Epoch[2] Batch [10-20]")


@pytest.mark.usefixtures("needs_nnx")
def test_flax_nnx_scores_each_row_once_over_all_devices():
    model, metric = example("flax_nnx").train(learning_rate=0.0)
    assert len(model.layers[0].kernel[...].sharding.device_set) == jax.device_count()
    assert metric.get_metric(0).global_num_inst == len(LABELS)
    values = metric.result()
    assert values.pop("grad_norm") > 0
    check(values, LABELS, model(PICTURES))


def test_equinox_scan():
    model, values = example("equinox_scan").main()
    assert values["accuracy"] > 0.85
    check(values, LABELS[1200:], jax.vmap(model)(PICTURES[1200:]))


def test_pytorch_loop():
    import torch

    model, history = example("pytorch_loop").main()
    values = history[-1]["validation"]
    assert values.pop("worst_loss") > np.log(values["perplexity"])
    assert values["accuracy"] > 0.85
    check(values, LABELS[1200:], model(torch.tensor(PICTURES[1200:])).detach().numpy())


def test_keras_fit():
    model, history = example("keras_fit").main()
    names = ["accuracy", "top_k_accuracy_3", "perplexity"]
    assert history["val_accuracy"][-1] > 0.85
    check({n: history[f"val_{n}"][-1] for n in names}, LABELS[1200:], model(PICTURES[1200:]))
    np.testing.assert_allclose(np.log(history["perplexity"]), history["loss"], rtol=1e-4)

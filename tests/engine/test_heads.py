"""`LinearHead` gives the values of its logits, which never exist whole."""

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from scipy.special import log_softmax
from sklearn import metrics as sk

import metrix
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


def make():
    return metrix.Collection(
        top3=metrix.TopKAccuracy(3, ignore_label=-100),
        nll=metrix.CrossEntropy(from_logits=True, ignore_label=-100),
        f1=metrix.F1(num_classes=11, ignore_label=-100).on(mask=None),
        loss="mean",
    )


@pytest.fixture
def case(rng):
    hidden, kernel, bias = (rng.normal(size=s).astype("f4") for s in [(2, 151, 6), (6, 11), 11])
    labels, mask = rng.integers(11, size=(2, 151)), rng.random((2, 151)) < 0.8
    labels[:, :9] = -100
    logits, real = 5 * np.tanh((hidden.astype("f8") @ kernel + bias) / 5), labels >= 0
    kept, ids = logits[real & mask], labels[real & mask]
    wanted = {
        "top3": sk.top_k_accuracy_score(ids, kept, k=3),
        "nll": -log_softmax(kept, 1)[np.arange(len(ids)), ids].mean(),
        "f1": sk.f1_score(labels[real], logits[real].argmax(1), average="macro"),
        "loss": 2,
    }
    return labels, (hidden, kernel, bias), mask, wanted


def test_update(case):
    (labels, arrays, mask, wanted), metrics = case, make()
    for convert in (np.asarray, torch.tensor, jax.device_put):
        head = metrix.LinearHead(*map(convert, arrays), soft_cap=5)
        metrics.update(labels, head, mask=mask, loss=2.0)
    assert_close(metrics.result(), wanted)


def test_inside_shard_map(case):
    (labels, (hidden, *layer), mask, wanted), metrics = case, make()
    start = metrics.init()

    def step(labels, hidden, mask):
        head = metrix.LinearHead(hidden, *layer, soft_cap=5)
        return metrics.all_reduce(metrics.accumulate(start, labels, head, mask, loss=2.0), "rows")

    mesh = Mesh(np.array(jax.devices("cpu")[:2]), "rows")
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=P("rows"), out_specs=P()))
    assert_close(metrics.compute(mapped(labels, hidden, mask)), wanted)


def test_the_logits_never_exist_whole():
    metric = metrix.create(["acc", "perplexity"], from_logits=True)
    shapes = [((8192,), "i4"), ((8192, 64), "f4"), ((64, 50_257), "f4")]

    def step(labels, hidden, kernel):
        return metric.accumulate(metric.init(), labels, metrix.LinearHead(hidden, kernel))

    compiled = jax.jit(step).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192 * 50_257 * 4 / 10


def test_what_does_not_fit():
    with pytest.raises(ValueError, match=r"pass kernel\.T"):
        metrix.LinearHead(np.ones((4, 3)), np.ones((7, 3)))
    head = metrix.LinearHead(np.ones((4, 3)), np.ones((3, 7)))
    with pytest.raises(ValueError, match="MAE: a LinearHead stands for class scores"):
        metrix.MAE().update(np.ones((4, 7)), head)
    with pytest.raises(TypeError, match="only compiled metrics of classes"):
        metrix.np(lambda labels, preds: 0).update(np.ones(4), head)


def test_tuples_are_arrays_too():
    head = metrix.LinearHead(np.eye(2), ((1, 0), (0, 1)), (0, 2))
    assert metrix.evaluate("accuracy", [1, 1], head) == 1

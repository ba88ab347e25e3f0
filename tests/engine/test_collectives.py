"""What crosses between devices in a step whose batch is sharded by rows."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.special import log_softmax
from scipy.stats import pearsonr
from sklearn import metrics as sk

import metrix

COLLECTIVE = r" (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def run_sharded(metric, kind, **batch):
    """The values, and how many collectives the step has."""
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), "rows", axis_types=(kind,))
    specs = {name: NamedSharding(mesh, P("rows") if x.ndim else P()) for name, x in batch.items()}
    operands = jax.device_put((metric.init(), batch), (NamedSharding(mesh, P()), specs))
    step = jax.jit(lambda state, batch: metric.accumulate(state, **batch))
    compiled = step.lower(*operands).compile()
    values = list(metric.compute(compiled(*operands)).values())
    return values, len(re.findall(COLLECTIVE, compiled.as_text()))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_six_members_take_two_collectives(rng, kind):
    labels, logits = rng.integers(10, size=64, dtype="i4"), rng.standard_normal((64, 10), "f4")
    loss, rate = rng.random(64, "f4"), np.float32(0.25)
    collection = metrix.Collection(
        accuracy=metrix.Accuracy(),
        top_5=metrix.TopKAccuracy(5),
        entropy=metrix.CrossEntropy(from_logits=True),
        f1=metrix.F1(num_classes=10),
        loss=metrix.Mean(),
        rate=metrix.Mean(),
    )
    values, count = run_sharded(collection, kind, labels=labels, preds=logits, loss=loss, rate=rate)
    expected = [
        sk.accuracy_score(labels, logits.argmax(1)),
        sk.top_k_accuracy_score(labels, logits, k=5, labels=range(10)),
        -log_softmax(logits.astype("f8"), axis=1)[np.arange(64), labels].mean(),
        sk.f1_score(labels, logits.argmax(1), average="macro"),
        loss.mean(dtype="f8"),
        0.25,
    ]
    assert values == pytest.approx(expected, rel=1e-6)
    assert 1 <= count <= 2


@pytest.mark.parametrize(("kind", "rows"), [(AxisType.Auto, 40_004), (AxisType.Explicit, 64)])
def test_regression_far_from_zero_takes_two_collectives(rng, kind, rows):
    labels, preds = (1e6 + rng.normal(size=rows) + rng.normal(size=(2, rows)) / 2).astype("f4")
    # The last device has no row that counts, and the first has an outlier that weighs little.
    mask, weight = np.arange(rows) < rows * 0.6, rng.integers(1, 4, rows).astype("f4")
    labels[~mask], labels[0], preds[0], weight[0] = np.nan, 0, 0, 1e-20
    metric = metrix.create(["mae", "mse", "r2", "pearsonr"])
    values, count = run_sharded(metric, kind, labels=labels, preds=preds, mask=mask, weight=weight)

    y, guess, repeats = (x[mask][1:].astype("f8") for x in (labels, preds, weight))
    y, guess = np.repeat([y, guess], repeats.astype(int), axis=1)
    scores = sk.mean_absolute_error, sk.mean_squared_error, sk.r2_score
    expected = [*(score(y, guess) for score in scores), pearsonr(y, guess).statistic]
    assert values == pytest.approx(expected, rel=1e-6)
    assert 1 <= count <= 2


def test_extremes_and_the_deviation_of_a_constant_are_exact():
    metric = metrix.Collection(low=metrix.Min(), high=metrix.Max(), spread=metrix.Std())
    x = np.float32([3, -1e-30, 7, 2, 5, 3e38, 1, 0])
    values, count = run_sharded(metric, AxisType.Auto, low=x, high=x, spread=np.full(8, 0.1, "f4"))
    assert values == [x.min(), x.max(), 0]
    assert 1 <= count <= 2

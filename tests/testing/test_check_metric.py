import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metrix
from metrix import testing
from metrix.accumulators import Accumulator, Average

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Errors(metrix.EvalMetric):
    def __init__(self):
        super().__init__("errors")

    def update(self, labels, preds):
        self.sum_metric += np.abs(labels - preds).sum()
        self.num_inst += len(labels)


class MeanOfMeans(Errors):
    def update(self, labels, preds):
        self.sum_metric += np.abs(labels - preds).mean()
        self.num_inst += 1


class NarrowCount(Errors):
    def update(self, labels, preds):
        self.sum_metric += np.abs(labels - preds).sum()
        self.num_inst += np.float32(len(labels))


class DeafToMasks(Errors):
    def update(self, labels, preds, mask=None):
        super().update(labels, preds)


class CompiledDeafToMasks(metrix.MAE):
    def summarize(self, rows):
        weights = dataclasses.replace(rows.weights, keep=jnp.ones_like(rows.weights.keep))
        return Average.of(abs(rows.errors), weights)


class Naive(Accumulator):
    total: Any
    count: Any

    def merge(self, other):
        return Naive(self.total + other.total, self.count + other.count)


class Float32Counter(metrix.Metric):
    inputs = metrix.inputs.Values()

    def empty(self):
        return Naive(np.zeros((), "f4"), np.zeros((), "f4"))

    def summarize(self, rows):
        weight = rows.weights.keep * (1 if rows.weights.weight is None else rows.weights.weight)
        weight = weight.astype("f4")
        return Naive(jnp.where(weight > 0, weight * rows.values, 0).sum(), weight.sum())

    def finalize(self, state):
        return np.float64(state.total) / state.count


@pytest.mark.parametrize(
    ("metric", "fault"),
    [
        (NarrowCount, "num_inst adds up in float32"),
        (Float32Counter, "float32 counter"),
        (DeafToMasks, "masked rows change the value"),
        (CompiledDeafToMasks, "reads .* in place of"),
    ],
)
def test_faults_are_caught(metric, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_metric(metric())


def test_a_counter_example_is_small():
    with pytest.raises(AssertionError, match="how the rows are batched") as caught:
        testing.check_metric(MeanOfMeans, testing.regression_batches(max_rows=5))
    batches = [line for line in str(caught.value).splitlines() if "preds=" in line]
    assert sum(line.split("preds=")[1].count(",") + 1 for line in batches) == 3


def test_a_sound_metric_passes_and_is_left_alone():
    metric = Errors()
    metric.update(np.zeros(1), np.ones(1))
    testing.check_metric(metric, reference=lambda y, p: np.abs(y - p).mean())
    assert metric.get() == ("errors", 1.0)
    with pytest.raises(AssertionError, match="differs from the reference"):
        testing.check_metric(metric, reference=lambda y, p: np.square(y - p).mean())


@given(st.data(), testing.class_batches(4))
def test_strategies_fit_each_other(data, batch):
    labels, probabilities = batch
    np.testing.assert_allclose(probabilities.sum(1), np.ones(len(labels)), rtol=1e-6)
    assert sorted(np.concatenate(data.draw(testing.splits(len(labels))))) == [*range(len(labels))]
    assert data.draw(testing.masks(len(labels))).shape == labels.shape
    assert data.draw(testing.weights(len(labels))).min() >= 0

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as sk

import metrix
from metrix.accumulators import Accumulator
from tests.metrics.feeding import assert_close, value

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(
    ("metric", "reference", "worst"),
    [
        (metrix.R2, sk.r2_score, min),
        (metrix.MAE, sk.mean_absolute_error, max),
        (metrix.AveragePrecision, sk.average_precision_score, min),
    ],
)
def test_each_group_the_worst_and_the_whole(rng, metric, reference, worst):
    labels, group = rng.integers(2, size=300), rng.choice([0, 1, 3], 300)
    preds, weight = np.round(labels + rng.normal(size=300), 1), rng.random(300)

    def over(rows):
        return reference(labels[rows], preds[rows], sample_weight=weight[rows])

    each = [over(group == g) for g in (0, 1, 3)]
    found = value(metrix.PerGroup(metric(), 4), labels, preds, group=group, weight=weight, parts=2)
    assert_close(found[0], [each[0], each[1], np.nan, each[2]])
    assert_close(found[1:], [worst(each), over(group >= 0)])


def test_one_group_id_for_each_sequence_and_bad_ids():
    metric = metrix.PerGroup("sum", 2)
    with pytest.raises(ValueError, match="pass group="):
        metric.update(None, [1.0])
    metric.update(None, [[1, 2], [3, 4], [5, 6]], group=[1, 1, 2])
    with pytest.raises(metrix.InvalidInputError, match="2 rows had a group id"):
        metric.get()
    metric.on_invalid = "skip"
    assert_close(dict(metric.get_name_value()), {"sum_by_group": [0, 10], "sum_all_groups": 10})


class Product(Accumulator):
    value: Any

    def merge(self, other):
        return Product(self.value * other.value)


class Multiply(metrix.Metric):
    inputs = metrix.inputs.Values()

    def empty(self):
        return Product(np.ones((), np.float32))

    def summarize(self, rows):
        return Product(jnp.where(rows.weights.keep, rows.values, 1).prod())

    def finalize(self, state):
        return state.value


def test_groups_of_a_users_own_accumulator():
    by_group, whole = value(metrix.PerGroup(Multiply(), 2), None, [2, 3, 5], group=[0, 1, 0])
    assert (by_group.tolist(), whole) == ([10, 3], 30)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: metrix.PerGroup(["acc", "ce"], 2), "wrap each member"),
        (lambda: metrix.PerGroup(metrix.PCC(), 2), "pass num_classes"),
        (lambda: metrix.PerGroup(metrix.Bootstrap("acc"), 2), "goes innermost"),
        (lambda: metrix.Bootstrap(metrix.AUROC(), 1000), "fewer replicates"),
        (lambda: metrix.Bootstrap("acc").interval(95), "such as 0.95"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_the_interval_covers_the_truth_95_times_in_100(rng):
    metric, covered = metrix.Bootstrap("accuracy", 100), []
    for _ in range(400):
        metric.reset()
        metric.update([np.ones(300, bool)], [jax.device_put(rng.random(300) < 0.7)])
        low, high = metric.interval(0.95)
        covered.append(low <= 0.7 <= high)
    assert 0.92 <= np.mean(covered) <= 0.98  # Three standard errors either way.


def test_equal_windows_draw_different_weights():
    metric = metrix.Bootstrap("mean", 400)
    for _ in range(100):
        metric.update(None, [jnp.arange(2.0)])
        metric.reset_local()
    low, high = metric.interval()
    assert high - low == pytest.approx(2 * 1.96 * 0.5 / 200**0.5, rel=0.2)


def test_states_that_start_side_by_side_draw_different_weights(rng):
    metric, values = metrix.Bootstrap("mean", 400), rng.normal(size=(100, 2)).astype("f4")
    states = jax.vmap(lambda batch: metric.accumulate(metric.init(), None, batch))(values)
    states = jax.device_get(states)
    for i in range(100):
        metric.merge_state(jax.tree.map(lambda x, i=i: x[i], states))
    low, high = metric.interval()
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 200**0.5, rel=0.2)


def test_intervals_for_groups(rng):
    metric = metrix.Bootstrap(metrix.PerGroup("mean", 2), name="m")
    group = np.arange(2000) % 2
    by_group, whole = value(metric, None, rng.normal(size=2000) + 5 * group, group=group)
    low, high = metric.interval()
    assert metric.get()[0] == ["m_by_group", "m_all_groups"]
    assert (low[0] < by_group).all()
    assert low[1] < whole < high[1]
    np.testing.assert_allclose(high[0] - low[0], 2 * 1.96 / 1000**0.5, rtol=0.25)


def test_a_report_by_group_keeps_the_names_of_its_classes():
    metric = metrix.PerGroup(metrix.ClassificationReport(class_names=["cat", "dog"]), 2)
    metric.update(["cat", "dog"], ["cat", "cat"], group=[0, 1])
    assert metric.result()["report/precision_all_groups/cat"] == 0.5

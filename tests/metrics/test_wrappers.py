from typing import Any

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
        (lambda: metrix.PerGroup(["acc", "ce"], 2, name="both"), "keep their own names"),
        (lambda: metrix.PerGroup("acc", ["en", "en"]), "groups"),
        (lambda: metrix.PerGroup(metrix.PCC(), 2).init(), "pass num_classes"),
        (lambda: metrix.PerGroup(metrix.Bootstrap("acc"), 2), "goes innermost"),
        (lambda: metrix.PerGroup(metrix.PerGroup(["acc"], 2), 3), "goes innermost"),
        (lambda: metrix.Bootstrap(metrix.Bootstrap(["acc"]), seed=1), "already a Bootstrap"),
        (lambda: metrix.Rolling(metrix.Rolling(["acc"], 2), 3), "goes outermost"),
        (lambda: metrix.PerGroup("acc", 2).update([1], [1], group=["en"]), "PerGroup the names"),
        (
            lambda: metrix.PerGroup(metrix.Collection(acc="acc", loss="mean"), 2).update(
                [1, 0], [1, 1], loss=0.5, group=[0, 1]
            ),
            "loss= is a scalar",
        ),
        (lambda: metrix.Bootstrap("acc").interval(95), "such as 0.95"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("outer", [metrix.Bootstrap, metrix.Rolling])
def test_a_member_that_is_added_gets_the_wrappers_that_it_lacks(outer):
    metrics = outer(metrix.PerGroup(metrix.Collection(mae="mae"), 2))
    for member in ("mse", metrix.PerGroup("rmse", 2), outer(metrix.PerGroup("mape", 2))):
        metrics.add(member)
    metrics.update([1, 1], [1, 3], group=[0, 1])
    found = metrics.result()
    assert [found[f"{name}_by_group/1"] for name in ("mae", "mse", "rmse", "mape")] == [2, 4, 2, 2]
    assert {type(member) for member in metrics.metrics} == {outer}


def test_named_groups_around_a_collection_with_a_derived_value(rng):
    root = metrix.derived(lambda mse: mse**0.5, higher_is_better=False)
    metrics = metrix.PerGroup(metrix.Collection(mse=metrix.MSE(), root=root), ["en", "de"])
    errors, group = rng.normal(size=50), rng.choice(["de", "en"], 50)
    metrics.update(labels=np.zeros(50), preds=errors, group=group)
    each = {name: np.mean(errors[group == name] ** 2) for name in ("en", "de")}
    found = metrics.result()
    assert_close([found[f"mse_by_group/{name}"] for name in each], list(each.values()))
    assert_close(found["root_worst_group"], max(each.values()) ** 0.5)
    assert_close(found["root_all_groups"], np.mean(errors**2) ** 0.5)
    metrics.update(labels=[0.0], preds=[1.0], group=["fr"])
    with pytest.raises(metrix.InvalidInputError, match=r"a group that is none of \['en', 'de'\]"):
        metrics.result()


def test_a_report_by_group_keeps_the_names_of_its_classes():
    metric = metrix.PerGroup(metrix.ClassificationReport(class_names=["cat", "dog"]), 2)
    metric.update(["cat", "dog"], ["cat", "cat"], group=[0, 1])
    assert metric.result()["report/precision_all_groups/cat"] == 0.5

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import metrix
from tests.metrics.feeding import value

pytestmark = pytest.mark.usefixtures("quick_compiles")


def width(interval):
    return np.subtract(interval[1], interval[0])


def student(values):
    return stats.ttest_1samp(values, 0).confidence_interval()


def coverage(metric, draw, truth, runs=200):
    covered = []
    for _ in range(runs):
        metric.reset()
        metric.update(**draw())
        low, high = metric.interval()
        covered.append(low <= truth <= high)
    return np.mean(covered)


@pytest.mark.parametrize(("right", "rows"), [(20, 20), (0, 12), (98, 100), (210, 300)])
def test_a_share_has_about_clopper_and_pearsons_interval(right, rows):
    metric = metrix.Bootstrap("accuracy")
    metric.update(np.ones(rows, int), np.int32(np.arange(rows) < right))
    exact = stats.binomtest(right, rows).proportion_ci()
    assert metric.interval() == pytest.approx(exact, abs=0.2 * width(exact))


def test_an_accuracy_near_one_is_covered(rng):
    def draw():
        return {"labels": np.ones(100, int), "preds": np.int32(rng.random(100) < 0.98)}

    assert coverage(metrix.Bootstrap("accuracy"), draw, 0.98) >= 0.95


@pytest.mark.parametrize("is_flat", [False, True])
def test_the_samples_of_a_question_stay_together(rng, is_flat):
    def draw():
        right = np.int32(rng.random((40, 16)) < rng.beta(0.3, 0.3, (40, 1)))
        if not is_flat:
            return {"labels": np.ones_like(right), "preds": right}
        order = rng.permutation(right.size)
        return {"labels": np.ones(640, int), "preds": right.ravel()[order], "cluster": order // 16}

    assert 0.93 <= coverage(metrix.Bootstrap("accuracy"), draw, 0.5) < 1


def test_well_behaved_examples_get_nearly_students_interval(rng):
    metric, ratios = metrix.Bootstrap("mean"), []
    for values in rng.normal(size=(30, 256)):
        metric.reset()
        metric.update(None, values)
        ratios.append(width(metric.interval()) / width(student(values)))
    assert 1 < np.median(ratios) < 1.3


def test_clusters_span_batches_devices_and_merges_in_any_order(rng):
    ids = rng.integers(30, size=240)
    values = np.float32(rng.normal(size=30)[ids] + rng.normal(scale=0.1, size=240))
    whole, shuffled, merged, pure = (metrix.Bootstrap("mean") for _ in range(4))
    whole.update(None, values, cluster=ids)
    for rows in np.split(rng.permutation(240), 6):
        shuffled.update(None, values[rows], cluster=ids[rows].tolist())
    for rows in (slice(100), slice(100, None)):
        merged.merge_state(merged.accumulate(merged.init(), None, values[rows], cluster=ids[rows]))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
    step = jax.jit(lambda state, x, ids: pure.accumulate(state, None, x, cluster=ids))
    pure.merge_state(step(pure.init(), *jax.device_put((values, ids), sharding)))
    for other in (shuffled, merged, pure):
        assert other.interval() == pytest.approx(whole.interval(), abs=1e-5)
    means = np.bincount(ids, values) / np.bincount(ids)
    assert 1 < width(whole.interval()) / width(student(means)) < 2


def test_clusters_may_be_strings():
    metric = metrix.Bootstrap("mean")
    metric.update(None, [1.0, 2.0], cluster=["a", "a"])
    metric.update(None, [3.0], cluster=np.array(["a"]))
    assert np.isnan(metric.interval()).all()
    metric.update(None, [4.0], cluster=["b"])
    assert np.isfinite(metric.interval()).all()


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ([0.5, 1.0], "integers or strings"),
        (["a", None], "an id of its own"),
        ([np.nan, 1.0], "integers or strings"),
        ([1, 2, 3], "cluster"),
    ],
)
def test_bad_cluster_ids_change_nothing(cluster, message):
    metric = metrix.Bootstrap("mean")
    with pytest.raises(ValueError, match=message):
        metric.update(None, [1.0, 2.0], cluster=cluster)
    assert metric.num_inst == 0


def test_clusters_that_nothing_reads_are_refused():
    with pytest.raises(TypeError, match=r"use metrix\.Bootstrap"):
        metrix.Mean().update(None, [1.0], cluster=[0])


def test_sorted_data_gets_the_interval_of_shuffled_data(rng):
    values = rng.normal(size=4000)
    for order in (values, np.sort(values), np.sort(values).reshape(200, -1).T.ravel()):
        metric = metrix.Bootstrap("mean")
        metric.update(None, order)
        assert width(metric.interval()) == pytest.approx(width(student(values)), rel=0.2)


def test_equal_windows_are_different_examples():
    metric = metrix.Bootstrap("mean")
    for _ in range(100):
        metric.update(None, [jnp.arange(2.0)])
        metric.reset_local()
    assert width(metric.interval()) == pytest.approx(width(student([0, 1] * 100)), rel=0.3)


def test_equal_states_that_start_side_by_side_are_different_examples():
    metric, values = metrix.Bootstrap("mean"), np.float32([[0], [1]] * 50)
    states = jax.vmap(lambda batch: metric.accumulate(metric.init(), None, batch))(values)
    states = jax.device_get(states)
    for i in range(100):
        metric.merge_state(jax.tree.map(lambda x, i=i: x[i], states))
    assert metric.interval() == pytest.approx((0.4, 0.6), abs=0.03)


def test_a_rare_class_gets_the_interval_that_its_rows_support():
    labels = np.int32(np.arange(2000) < 5)
    metric = metrix.Bootstrap(metrix.Recall(num_classes=2, average=None))
    metric.update(labels, labels)
    common, rare = metric.intervals().values()
    assert common[0] > 0.99
    assert rare == pytest.approx(stats.binomtest(5, 5).proportion_ci(), abs=0.12)


def test_a_biased_value_lies_in_its_interval(rng):
    labels = rng.integers(1000, size=5000)
    preds = np.where(rng.random(5000) < 0.8, labels, rng.integers(1000, size=5000))
    cases = [
        (metrix.F1(num_classes=1000, average="macro"), labels, preds),
        (metrix.FrechetDistance(num_features=32), *rng.normal(size=(2, 500, 32))),
        (metrix.AUROC(num_classes=3), labels % 3, rng.dirichlet([1, 1, 1], 5000)),
    ]
    for inner, *data in cases:
        found = value(metric := metrix.Bootstrap(inner), *data)
        low, high = metric.interval()
        assert low < found < high < low + found


def test_no_sample_bounds_a_maximum():
    metric = metrix.Bootstrap("max")
    metric.update(None, np.arange(100.0))
    assert metric.interval()[1] == np.inf


def test_the_items_of_a_query_stay_together(rng):
    relevant, scores = rng.random((60, 10)) < 0.3, rng.normal(size=(60, 10))
    relevant[:, 0] = True
    metric = metrix.Bootstrap("mrr")
    metric.update(relevant, scores)
    ranks = 1 + np.take_along_axis(relevant, np.argsort(-scores), 1).argmax(1)
    assert 1 < width(metric.interval()) / width(student(1 / ranks)) < 1.4


def test_a_collection_has_intervals_under_the_names_of_its_result(rng):
    metrics = metrix.Collection(
        accuracy="accuracy",
        f1=metrix.F1(class_names=["cat", "dog"], average=None),
        loss="mean",
        error=metrix.derived(lambda accuracy: 1 - accuracy),
    )
    metrics = metrix.Bootstrap(metrics)
    labels, preds = rng.integers(2, size=(2, 400))
    metrics.update(labels=labels, preds=preds, loss=rng.normal(size=400), cluster=np.r_[:400] // 2)
    found, intervals = metrics.result(prefix="val/"), metrics.intervals(prefix="val/")
    assert list(intervals) == list(found)
    assert all(low < found[name] < high for name, (low, high) in intervals.items())
    mirrored = 1 - np.array(intervals["val/accuracy"])[::-1]
    assert intervals["val/error"] == pytest.approx(mirrored, abs=0.01)


def test_a_derived_value_pairs_its_sources_across_windows(rng):
    metrics = metrix.Bootstrap(
        metrix.Collection(
            a=metrix.Mean(),
            b=metrix.Mean().on(weight="double"),
            both=metrix.derived(lambda a, b: (a + b) / 2),
        )
    )
    for values in rng.normal(size=(20, 20)):
        metrics.update(a=values, b=values, double=np.full(20, 2.0))
        metrics.reset_local()
    found = metrics.intervals()
    assert found["both"] == pytest.approx(found["a"], abs=1e-4)


def test_intervals_for_groups(rng):
    metric = metrix.Bootstrap(metrix.PerGroup("mean", 2), name="m")
    group = np.arange(2000) % 2
    by_group, whole = value(metric, None, rng.normal(size=2000) + 5 * group, group=group)
    low, high = metric.interval()
    assert metric.get()[0] == ["m_by_group", "m_all_groups"]
    assert (low[0] < by_group).all()
    assert low[1] < whole < high[1]
    np.testing.assert_allclose(high[0] - low[0], 2 * 1.96 / 1000**0.5, rtol=0.25)


def test_a_small_group_may_be_the_worst_though_it_was_not():
    metric = metrix.Bootstrap(metrix.PerGroup(["accuracy"], ["large", "small"]))
    group = np.where(np.arange(2000) < 5, "small", "large")
    metric.update(np.ones(2000, int), np.int32(np.arange(2000) < 1800), group=group)
    low, high = metric.intervals()["accuracy_worst_group"]
    assert low < 0.6
    assert 0.9 < high < 0.93

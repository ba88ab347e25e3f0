import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cosine
from sklearn import metrics as sk

import metrix
from tests.metrics.feeding import assert_close, named, value

pytestmark = pytest.mark.usefixtures("each_route")


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("f8", 1e9)])
def test_regression_matches_scikit_learn(rng, dtype, offset):
    labels = (rng.normal(size=500) * 3 + offset).astype(dtype)
    preds, weight = (
        (labels + rng.normal(size=500)).astype(dtype),
        rng.uniform(0, 2, 500).astype("f4"),
    )
    args, kw = (labels.astype("f8"), preds.astype("f8")), {"sample_weight": weight.astype("f8")}
    covariance = np.cov(*args, aweights=weight)
    wanted = {
        "mae": sk.mean_absolute_error(*args, **kw),
        "mse": sk.mean_squared_error(*args, **kw),
        "rmse": sk.root_mean_squared_error(*args, **kw),
        "mape": sk.mean_absolute_percentage_error(*args, **kw),
        "r2": sk.r2_score(*args, **kw),
        "pearsonr": covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]),
        "mean": np.average(args[1], weights=weight),
        "sum": args[1] @ weight,
        "std": np.sqrt(np.cov(args[1], aweights=weight, ddof=0)),
        "min": preds.min(),
        "max": preds.max(),
    }
    members = {name: metrix.create(name) for name in wanted}
    for name, found in named(members, labels, preds, weight=weight, parts=7).items():
        assert found == pytest.approx(wanted[name], rel=1e-6, abs=0), name


def test_several_outputs(rng):
    labels = rng.normal(size=(100, 3)) * [1, 10, 100]
    preds = labels + rng.normal(size=labels.shape)
    assert_close(value(metrix.R2(num_outputs=3), labels, preds), sk.r2_score(labels, preds))
    wanted = np.mean([1 - cosine(a, b) for a, b in zip(labels, preds, strict=True)])
    assert_close(value(metrix.CosineSimilarity(), labels * 1e25, preds * 1e-25), wanted)
    with pytest.raises(ValueError, match="must have 2 outputs"):
        metrix.R2(num_outputs=2).update(labels, preds)


def test_narrow_and_wide_types():
    assert value(metrix.MSE(), np.float16([0, 0]), np.float16([300, 100])) == 50000
    labels = 1e9 + np.array([1.0, 2, 3])
    assert value(metrix.MAE(), labels, labels + 0.5) == 0.5
    assert value(metrix.MAE(), np.uint8([1, 200]), np.uint8([3, 0])) == 101
    assert value(metrix.MAE(), np.int64([2**60]), np.int64([2**60 + 3])) == 3


def test_moments_dont_cancel():
    labels = np.float32(1e6) + np.float32([1, 2, 3, 4])
    members = {"r2": metrix.R2(), "r": metrix.PearsonCorrelation()}
    found = named(members, labels, labels + np.float32([0.5, -0.5, 0.5, -0.5]))
    assert_close(found, {"r2": 0.8, "r": 0.8**0.5})


def test_batches_are_pooled():
    rmse, mae = metrix.RMSE(), metrix.MAE()
    for errors in ([1, 1, 1], [5]):
        rmse.update([0] * len(errors), errors)
    for errors in ([2, 4], [], [9]):
        mae.update([0] * len(errors), errors)
    assert (rmse.get()[1], mae.get()[1]) == (7**0.5, 5)


def test_a_sum_and_a_max_stay_apart():
    metric = metrix.create(["sum", "max"])
    assert_close(metric.get()[1], [0, np.nan])
    assert value(metric, None, [4, 3], parts=2) == [7, 4]


def test_constants():
    assert value(metrix.R2(), [2.1, 2.1], [2.1, 2.1]) == 1
    assert value(metrix.R2(), [2.1, 2.1], [2.1, 3.0]) == 0
    assert np.isnan(value(metrix.PearsonCorrelation(), [0.1] * 7, np.arange(7.0), parts=3))
    assert np.isnan(value(metrix.Std(ddof=1), None, [3.0]))
    assert_close(value(metrix.Std(ddof=1), None, [3.0, 5.0]), 2**0.5)


SHARES = [0, 0.1, 0.5, 0.75, 0.999, 1]


@given(st.lists(st.integers(-100, 100), min_size=1, max_size=40))
def test_quantiles_of_distinct_bins_are_exact(values):
    wanted = np.quantile(values, SHARES, method="averaged_inverted_cdf")
    assert_close(value(metrix.Quantile(q=SHARES), None, values), wanted)


def test_quantiles_keep_their_bound(rng):
    values, weight = rng.lognormal(0, 8, 50_000).astype("f4"), rng.random(50_000).astype("f4")
    wanted = np.quantile(values, SHARES, method="inverted_cdf", weights=weight)
    found = value(metrix.Quantile(q=SHARES), None, values, weight=weight, parts=2)
    np.testing.assert_allclose(found, wanted, rtol=2**-7)


@pytest.mark.parametrize("kind", ["equal", "sorted", "spiky", "infinite"])
def test_long_batches_keep_their_digits(rng, kind):
    size = 100_003
    preds = {
        "equal": np.full(size, 0.1),
        "sorted": np.sort(rng.normal(1e4, 1, size)),
        "spiky": np.where(np.arange(size) % 64, 5.9e-8, 1),
        "infinite": np.where(np.arange(size) == 7, np.inf, 1),
    }[kind].astype("f4")
    metric = metrix.create(["mae", "std"])
    metric.update(jnp.zeros(size), jnp.asarray(preds))
    with np.errstate(invalid="ignore"):
        wanted = [preds.astype("f8").mean(), preds.astype("f8").std()]
    np.testing.assert_allclose(metric.get()[1], wanted, rtol=1e-6, atol=1e-12)


def test_many_sums_of_a_long_batch(rng):
    labels, preds = rng.normal(1e3, 1, (2, 20_001)).astype("f4")
    found = value(metrix.create(["mae", "mse", "r2", "pearsonr"]), *jax.device_put((labels, preds)))
    errors, wide = np.float64(preds) - labels, np.float64([labels, preds])
    wanted = [abs(errors).mean(), np.mean(errors**2), sk.r2_score(*wide), np.corrcoef(wide)[0, 1]]
    assert_close(found, wanted)


@pytest.mark.parametrize("size", [51, 20_001])
@pytest.mark.parametrize("level", [0.1, 1e6 + 0.0625, -3e-10])
def test_the_spread_of_values_that_hardly_differ(size, level):
    values, metric = np.full(size, level, "f4"), metrix.Std()
    metric.update(None, jnp.asarray(values))
    assert metric.get()[1] == 0
    values[size // 2] = np.nextafter(values[0], np.float32(np.inf))
    metric.reset()
    metric.update(None, jnp.asarray(values))
    np.testing.assert_allclose(metric.get()[1], values.astype("f8").std(), rtol=1e-6, atol=1e-19)


@pytest.mark.parametrize("value", [1e30, -3e37])
def test_a_huge_constant_has_no_spread(value):
    assert metrix.evaluate("std", None, np.full(37, value, "f4")) == 0


def test_forecast_errors_for_each_output(rng):
    labels, weight = rng.gamma(1, [1, 1e6], (200, 2)), rng.random(200).astype("f4")
    preds = labels * rng.uniform(0.9, 1.2, labels.shape)
    each = {"sample_weight": weight, "multioutput": "raw_values"}
    errors = abs(preds - labels)
    wanted = {
        "rmse": sk.root_mean_squared_error(labels, preds, **each),
        "msle": sk.mean_squared_log_error(labels, preds, **each),
        "pinball_loss_0.9": sk.mean_pinball_loss(labels, preds, alpha=0.9, **each),
        "explained_variance": sk.explained_variance_score(labels, preds, **each).mean(),
        "smape": np.average(2 * errors / (labels + preds), 0, weight),
        "wape": weight @ errors / (weight @ labels),
    }
    metrics = {name: metrix.create(name, num_outputs=2) for name in wanted}
    assert_close(named(metrics, labels, preds, weight=weight, parts=2), wanted)


def test_forecast_errors_at_their_edges():
    assert_close(metrix.evaluate("smape", [0, 4, -2, 0], [0, 6, 2, 3]), 1.1)
    assert_close(metrix.evaluate("pinball_loss_0.9", [10, 4, 7], [6, 5, 7]), 3.7 / 3)
    with pytest.raises(metrix.InvalidInputError, match="a prediction of -1 or less"):
        metrix.evaluate("msle", [1], [-1])

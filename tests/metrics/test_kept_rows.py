"""The metrics that keep their rows, and what the engine does for them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from sklearn import metrics as sk

import metrix
from tests.metrics.feeding import assert_close, named, value

pytestmark = pytest.mark.usefixtures("quick_compiles", "each_route")


def spearman(x, y):
    return scipy.stats.spearmanr(x, y).statistic


@pytest.fixture
def pairs(rng):
    x = rng.integers(20, size=400).astype("f4")
    return x, x + rng.integers(30, size=400).astype("f4")


def test_spearman_with_ties_and_every_digit(pairs):
    x, y = pairs[0].astype("f8") * 1e-3 + 1e9, pairs[1].astype("i8") + 2**40
    assert_close(value(metrix.SpearmanCorrelation(), x, y, parts=3), spearman(x, y), 1e-12)
    found = metrix.evaluate("spearmanr", [0, 0, 0, 2, 5, 5], [3, 1, 2, 2, 9, 4])
    assert_close(found, 0.751469)


@pytest.mark.parametrize(
    "y", [[1e-90, 1e-70, 1e-50, 1e-3], [1e40, 1e50, 1e60, 1e300], 2**60 + np.arange(4)]
)
def test_numbers_beyond_float32_keep_their_order(y):
    assert metrix.evaluate("spearmanr", [1, 2, 3, 4], y) == 1
    assert metrix.evaluate("spearmanr", y, [4, 3, 2, 1]) == -1
    assert value(metrix.Quantile(exact=True), None, y[:3]) == float(y[1])


def test_many_groups_are_split_at_once(rng):
    values, group = rng.normal(size=3000), rng.integers(999, size=3000)
    found = value(metrix.PerGroup(metrix.Quantile(exact=True), 1000), None, values, group=group)[0]
    assert_close(
        found, [np.median(values[group == g]) if g in group else np.nan for g in range(1000)]
    )


def test_exact_quantiles(rng):
    values, shares = 1e9 + rng.normal(size=1000), [0, 0.25, 0.333, 1]
    found = value(metrix.Quantile(q=shares, exact=True), None, values, parts=2)
    assert found.tolist() == np.quantile(values, shares, method="averaged_inverted_cdf").tolist()


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
def test_exact_rankings_match_scikit_learn(rng, kind):
    labels, weight = rng.integers(3, size=300), rng.random(300).astype("f4")
    table = rng.integers(2, size=(300, 3)) if kind == "multilabel" else np.eye(3)[labels]
    scores = (0.3 + (rng.normal(table) * 1e-6)).astype("f4")  # They would all share one bin.
    options = {"num_classes": 3, "multilabel": kind == "multilabel", "average": "weighted"}
    if kind == "binary":
        table, scores, options = table[:, 0], scores[:, 0], {}
    references = {"auroc": sk.roc_auc_score, "average_precision": sk.average_precision_score}
    wanted = {
        n: f(table, scores, average="weighted", sample_weight=weight) for n, f in references.items()
    }
    metrics = {name: metrix.create(name, exact=True, **options) for name in wanted}
    given = labels if kind == "multiclass" else table
    assert_close(named(metrics, given, scores, weight=weight, parts=2), wanted)
    assert metrics["auroc"].error_bound() == 0


@pytest.mark.parametrize("exact", [False, True])
def test_the_best_threshold_gives_the_best_f_score(rng, exact):
    labels = rng.integers(2, size=200)
    logits = rng.normal(labels - 1).round(1)
    metric = metrix.AveragePrecision(exact=exact, from_logits=True)
    metric.update(labels, logits)
    options = {"threshold": metric.best_threshold(beta=2), "from_logits": True}
    best = max(sk.fbeta_score(labels, logits >= cut, beta=2) for cut in np.unique(logits))
    assert_close(metrix.evaluate("fbeta_2", labels, logits, **options), best)


def test_windows_devices_and_checkpoints(pairs, tmp_path):
    (x, y), metric = pairs, metrix.create(["spearmanr", "mae"])
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    metric.update(x[:100], y[:100])
    metric.update(*jax.device_put((x[100:300], y[100:300]), jax.NamedSharding(mesh, jax.P("data"))))
    metric.reset_local()
    metric.update(*jax.device_put((x[300:], y[300:]), jax.devices()[3]))
    metrix.save(metric, tmp_path / "kept.metrix")
    restored = metric.clone()
    restored.load_state_dict(metric.state_dict())
    copies = metrix.load(tmp_path / "kept.metrix"), pickle.loads(pickle.dumps(metric)), restored
    for each in (metric, metrix.sync(metric), metrix.merge([metric, metric]), *copies):
        assert_close(each.get()[1][0], spearman(x[300:], y[300:]))
        assert_close(each.get_global()[1][0], spearman(x, y))
    with pytest.raises(TypeError, match="keeps its rows"):
        metric.init()


def test_groups_rolling_windows_and_intervals(pairs):
    (x, y), group = pairs, np.arange(400) % 2
    metric = metrix.Bootstrap(metrix.PerGroup("spearmanr", 3))
    by_group, _, whole = value(metric, x, y, group=group, parts=2)
    assert_close(by_group, [spearman(x[::2], y[::2]), spearman(x[1::2], y[1::2]), np.nan])
    assert_close(whole, spearman(x, y))
    wanted = scipy.stats.bootstrap(
        pairs, spearman, paired=True, n_resamples=300, method="percentile", random_state=0
    )
    assert_close([end[-1] for end in metric.interval()], wanted.confidence_interval, 0.06)
    low, high = metric.intervals()["spearmanr_by_group/0"]
    assert 1 < (high - low) / np.ptp(wanted.confidence_interval) < 2
    rolling = metrix.Rolling("spearmanr", last=2)
    assert_close(value(rolling, x, y, parts=4), spearman(x[200:], y[200:]))


def test_rows_lie_in_few_blocks_and_left_out_ones_take_no_room():
    metric, values = metrix.Quantile(exact=True), jnp.arange(20_000.0)
    for _ in range(100):
        metric.update(None, values, mask=values < 10)
    blocks = metric._read(local=True).totals["rows"].blocks
    assert len(blocks) <= 8
    assert sum(map(len, blocks)) == 1000

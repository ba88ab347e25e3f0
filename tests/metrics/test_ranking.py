import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics as sk

import metrix
from metrix._kernels import score_bins
from tests.metrics.feeding import assert_close, named, value

pytestmark = pytest.mark.usefixtures("quick_compiles", "each_route")

SHAPES = {
    "logits": lambda z: z,
    "huge logits": lambda z: z * 1e25,
    "near 0": lambda z: expit(z - 14),
    "near 1": lambda z: expit(z + 10),
    "near a half": lambda z: 0.5 + 0.0005 * z,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_million_scores(rng, shape):
    labels = rng.random(10**6) < (0.001 if shape == "near 0" else 0.3)
    scores = SHAPES[shape](rng.normal(size=len(labels)) + 1.5 * labels).astype("f4")
    auroc = metrix.AUROC()
    found = named({"auroc": auroc, "ap": metrix.AveragePrecision()}, labels, scores, parts=10)
    assert abs(found["auroc"] - sk.roc_auc_score(labels, scores)) < min(1e-4, auroc.error_bound())
    assert abs(found["ap"] - sk.average_precision_score(labels, scores)) < 1e-4


ANY_FLOAT = st.floats(width=32, allow_nan=False, allow_infinity=False)


@given(st.lists(st.tuples(st.booleans(), ANY_FLOAT | st.floats(1, 1.125, width=32)), max_size=30))
def test_the_error_bound_holds(rows):
    labels, scores = zip((True, 1.0), (False, 1.0625), *rows, strict=True)
    metric = metrix.AUROC(resolution=2)
    for _ in range(2**14 // (100 * len(labels)) + 1):  # Fewer rows would be kept.
        metric.update(np.tile(labels, 100), np.tile(np.float32(scores), 100))
    area = metric.finalize(metric._read(local=False).totals)  # Reading it might be refused.
    assert abs(area - sk.roc_auc_score(labels, scores)) <= metric.error_bound() + 1e-12


@pytest.mark.parametrize("bits", [2, 7, 14])
def test_bins_rise_with_the_score(rng, bits):
    crowded = [a + d * 2.0**-24 * np.arange(3000) for a in (0, 0.5, 1) for d in (-1, 1)]
    anywhere = rng.integers(2**32, size=50_000, dtype="u4").view("f4")
    scores = np.concatenate(
        [anywhere[~np.isnan(anywhere)], *crowded, [-np.inf, np.inf]], dtype="f4"
    )
    scores.sort()
    bins = np.asarray(jax.jit(score_bins.score_bin, static_argnums=1)(jnp.asarray(scores), bits))
    assert (np.diff(bins) >= 0).all()
    assert (bins[0], bins[-1]) == (0, score_bins.num_bins(bits) - 1)
    if bits < 14:
        assert (np.searchsorted(score_bins.lower_edges(bits), scores, "right") - 1 == bins).all()


@pytest.mark.parametrize("multilabel", [False, True])
def test_one_against_the_rest_with_weights(rng, multilabel):
    ids, weight = rng.integers(3, size=20_000), rng.uniform(0, 2, 20_000).astype("f4")
    hot = rng.integers(2, size=(20_000, 3)) if multilabel else np.eye(3, dtype=int)[ids]
    logits = (rng.normal(size=hot.shape) + hot).astype("f4") * 9
    scores = logits if multilabel else softmax(logits.astype(np.longdouble), axis=1)
    if not multilabel:  # Odds keep apart the probabilities that float64 would round to 1.
        scores = np.log(scores / (scores @ (1 - np.eye(3)))).astype("f8")
    members, wanted = {}, {}
    references = {
        metrix.AUROC: sk.roc_auc_score,
        metrix.AveragePrecision: sk.average_precision_score,
    }
    for cls, reference in references.items():
        for average in ("micro", "macro", "weighted", None):
            metric = cls(num_classes=3, average=average, multilabel=multilabel, from_logits=True)
            members[metric.name] = metric
            wanted[metric.name] = reference(hot, scores, average=average, sample_weight=weight)
    assert_close(named(members, hot if multilabel else ids, logits, weight=weight), wanted, 2e-4)


def test_ties_and_curves_are_scikit_learns(rng):
    labels = rng.integers(2, size=400)
    scores = np.round(rng.normal(size=400) + labels) / 8
    auroc, precision = metrix.AUROC(), metrix.AveragePrecision()
    assert_close(value(auroc, labels, scores), sk.roc_auc_score(labels, scores))
    assert_close(value(precision, labels, scores), sk.average_precision_score(labels, scores))
    assert_close(auroc.curve(), sk.roc_curve(labels, scores, drop_intermediate=False))
    precisions, recalls, _ = sk.precision_recall_curve(labels, scores)
    assert_close(precision.curve()[:2], [recalls[::-1], precisions[::-1]])


def test_nothing_is_guessed_from_a_batch():
    metric = metrix.AUROC()
    metric.update([0, 1], [-2, 1.2])
    metric.update([0, 1], [0.9, 0.95])
    assert metric.get() == ("auroc", 1.0)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(metric.init())) < 1.5e6


def test_one_class_alone_has_no_area():
    assert np.isnan(value(metrix.AUROC(), [1, 1, 1], [0.1, 0.2, 0.3]))
    assert np.isnan(value(metrix.AveragePrecision(), [0, 0, 0], [0.1, 0.2, 0.3]))
    assert value(metrix.AUROC(num_classes=3), [0, 1], [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]]) == 1


REFERENCES = {"auroc": sk.roc_auc_score, "average_precision": sk.average_precision_score}
CROWDED = {
    "near 100": lambda z: 100 + 0.1 * z,
    "near 5": lambda z: 5 + 0.1 * z,
    "timestamps": lambda z: 1.7e9 + z,
    "below float32": lambda z: 1e-60 * np.exp(z),
    "in clusters": lambda z: 1.5 ** (np.arange(len(z)) % 100) * (1.001 + 1e-4 * z),
}


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("crowd", CROWDED)
def test_crowded_scores_are_exact_or_refused(rng, name, crowd):
    labels = rng.integers(2, size=20_000)
    scores, metric = CROWDED[crowd](rng.normal(2 * labels)), metrix.create(name)
    assert_close(metrix.evaluate(metric, labels, scores), REFERENCES[name](labels, scores))
    few = labels[:10_000], scores[:10_000]
    assert_close(value(metric, *few), REFERENCES[name](*few))
    metric.update(labels[10_000:], scores[10_000:])
    if name == "average_precision" and crowd in ("near 5", "in clusters"):  # The top stays exact.
        assert abs(metric.get()[1] - REFERENCES[name](labels, scores)) < 1e-3
        return
    for read in (metric.get, metric.curve, getattr(metric, "best_threshold", metric.get)):
        with pytest.raises(metrix.InvalidInputError, match=r"may be off by .* exact=True"):
            read()


@pytest.mark.parametrize(
    ("size", "share", "gap"), [(20_000, 0.01, 2), (57_000, 0.0017, 4), (100_000, 0.0002, 3)]
)
def test_average_precision_of_rare_positives(rng, size, share, gap):
    for _ in range(10):
        labels = rng.random(size) < share
        scores = rng.normal(gap * labels)
        found = value(metrix.AveragePrecision(), labels, scores, parts=10)
        assert abs(found - sk.average_precision_score(labels, scores)) < 1e-5


@pytest.mark.parametrize("multilabel", [False, True])
def test_the_highest_scores_are_kept_on_any_route(rng, multilabel):
    ids, group = rng.choice(3, 12_000, p=[0.98, 0.01, 0.01]), rng.integers(2, size=12_000)
    hot, weight = np.eye(3, dtype=int)[ids], rng.integers(3, size=12_000).astype("f4")
    scores = softmax(rng.normal(2 * hot), axis=1).astype("f4")
    data = (hot if multilabel else ids, scores, weight > -1, weight, group)
    inner = metrix.AveragePrecision(num_classes=3, multilabel=multilabel, resolution=3)
    whole, rising, *shards = (metrix.PerGroup(inner, 2) for _ in range(5))
    whole.update(*data)
    state, accumulate = whole.init(), jax.jit(whole.accumulate)
    for number, rows in enumerate(np.split(scores[:, 1].argsort(), 12)):
        batch = [x[rows] for x in data]
        rising.update(*batch)
        shards[number % 3].update(*batch)
        state = whole.merge(state, accumulate(whole.init(), *batch))
    wanted = [
        sk.average_precision_score(hot[own], scores[own], sample_weight=weight[own])
        for own in (group == 0, group == 1)
    ]
    assert_close(whole.get()[1][0], wanted, 2e-3)
    for other in (rising, metrix.merge(shards)):
        assert_close(other.result(), whole.result(), 1e-12)
    assert_close(whole.compute(state), dict(whole.get_name_value()), 1e-12)


@pytest.mark.parametrize("axis", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_highest_scores_are_kept_across_devices(rng, axis):
    labels = (rng.random((3, 4096)) < 0.01).astype("i4")
    scores, mesh = rng.normal(2 * labels).astype("f4"), jax.make_mesh((4,), ("rows",), (axis,))
    metric, split = metrix.AveragePrecision(resolution=3), jax.P(None, "rows")
    batches = jax.device_put((labels, scores), jax.NamedSharding(mesh, split))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(split,), out_specs=jax.P())
    def in_one_call(batches):
        state = metric.init()
        for batch in zip(*batches, strict=True):
            state = metric.accumulate(state, *batch)
        return metric.all_reduce(state, "rows")

    metric.update(*batches)
    assert_close(metric.get()[1], sk.average_precision_score(labels.ravel(), scores.ravel()), 1e-3)
    assert_close(metric.compute(in_one_call(batches)), metric.result(), 1e-12)
    with jax.set_mesh(mesh):
        state = jax.jit(metric.accumulate)(metric.init(), *batches)
        assert_close(metric.compute(metric.merge(metric.init(), state)), metric.result(), 1e-12)


@pytest.mark.parametrize("resolution", range(score_bins.MIN_BITS, score_bins.MAX_BITS + 1))
def test_what_fitted_as_a_plain_histogram_still_fits(resolution):
    most = 256 * 2**20 // (24 * score_bins.num_bins(resolution))
    metric = metrix.AUROC(num_classes=most, multilabel=True, resolution=resolution)
    assert metric.resolution == resolution


def test_equal_scores_read_however_many_they_are(rng):
    labels = rng.integers(2, size=20_000)
    scores = 0.1 + (rng.random(20_000) < 0.3 + 0.4 * labels) * 100
    found = named({name: metrix.create(name) for name in REFERENCES}, labels, scores, parts=2)
    assert_close(found, {name: each(labels, scores) for name, each in REFERENCES.items()})


def test_each_group_is_exact_or_refused(rng):
    labels, group = rng.integers(2, size=40_000), np.arange(40_000) % 200 // 100
    scores, metric = (
        rng.normal(labels) * np.where(group, 0.1, 30) + 100,
        metrix.PerGroup("auroc", 2),
    )
    few = value(metric, labels[:9000], scores[:9000], group=group[:9000], parts=3)[0]
    own = [np.flatnonzero(group[:9000] == each) for each in (0, 1)]
    assert_close(few, [sk.roc_auc_score(labels[rows], scores[rows]) for rows in own])
    with pytest.raises(metrix.InvalidInputError, match="in one group"):
        value(metric, labels, scores, group=group)
    assert metrix.evaluate([metric], labels, scores, group=group)["auroc_worst_group"] > 0.7


@pytest.mark.parametrize("scores", [[1 - 2e-9, 1 - 1e-9], [2**60, 2**60 + 1], [-1e300, -1e299]])
def test_scores_keep_all_their_digits(scores):
    assert value(metrix.AUROC(exact=True), [0, 1], scores) == 1
    assert value(metrix.AUROC(), [0, 1], scores) == 1


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("from_logits", [False, True])
def test_class_0_is_ranked_by_all_digits_of_one_score(rng, exact, from_logits):
    labels = rng.integers(2, size=200)
    tiny = np.exp(rng.normal(2 * labels))
    for scores in (1 - 1e-12 / tiny, 1e-30 * tiny, np.float32(1e-10 * tiny)):
        for name, reference in REFERENCES.items():
            options = {"exact": exact, "from_logits": from_logits}
            metric = metrix.create(name, num_classes=2, average=None, **options)
            wanted = [reference(1 - labels, -scores), reference(labels, scores)]
            assert_close(value(metric, labels, scores), wanted)


@pytest.mark.parametrize("classes", [2, 3])
def test_logits_of_classes_must_be_declared(rng, classes):
    with pytest.raises(metrix.InvalidInputError, match="from_logits=True"):
        value(metrix.AUROC(num_classes=classes), [0, 1], rng.normal(size=(2, classes)))


def test_one_score_for_each_row_is_a_binary_problem():
    labels, scores = ["no", "yes", "no", "no"], [0.1, 0.4, 0.6, 0.2]
    metric = metrix.create(["average_precision", "auroc"], class_names=["no", "yes"])
    metric.add(metrix.F1(class_names=["no", "yes"], threshold=0.3))
    metric.update(labels, scores)
    assert_close(metric.result(), {"average_precision": 0.5, "auroc": 2 / 3, "f1": 2 / 3})


def test_a_nan_score_blanks_every_point_of_the_curve():
    metric = metrix.AveragePrecision()
    metric.update([0, 1, 1], [0.25, 0.75, np.nan])
    with pytest.warns(RuntimeWarning, match="reads NaN"):
        curve = metric.curve()
    np.testing.assert_array_equal([curve.recall, curve.precision], np.full((2, 3), np.nan))


@pytest.mark.parametrize(
    ("scores", "from_logits"),
    [([1, 0.75, 0.5, 0.5, 0.3, 0], False), ([20, 2, 1e-3, 0, -1, -30], True)],
)
def test_a_curves_thresholds_give_its_points(scores, from_logits):
    labels, scores = [1, 0, 1, 1, 0, 1], np.float32(scores)
    metric = metrix.AveragePrecision(from_logits=from_logits)
    metric.update(labels, scores)
    _, precisions, thresholds = (each[1:].tolist() for each in metric.curve())
    cuts = [{"threshold": t, "name": str(n)} for n, t in enumerate(thresholds)]
    at_each = metrix.create([metrix.Precision(from_logits=from_logits, **cut) for cut in cuts])
    at_each.update(labels, scores)
    assert at_each.get()[1] == precisions
    assert len(precisions) == len(set(scores))

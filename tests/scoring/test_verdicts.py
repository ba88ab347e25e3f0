"""A pass is evidence: where the true drop is over the limit, it comes in one run of twenty."""

import json

import numpy as np
import pytest
from scipy import stats

import metrix
from benchmarks import bench_intervals, harmed_models
from metrix import Batch
from tests.scoring.test_compare import A, B, Y, compare, flipped, width

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "harm", "size"),
    [
        ("token accuracy", "rare", 50),
        ("WER", "rare", 30),
        ("macro F1", "rare", 1000),
        ("KL", "skewed", 32),
        ("accuracy", "clustered", 100),
    ],
)
def test_harm_that_a_sample_may_miss_seldom_passes(name, harm, size):
    rng = np.random.default_rng(0)
    population = harmed_models.METRICS[name](rng, harmed_models.HARMS[harm](rng, 20_000))
    cluster_size = harmed_models.CLUSTER_SIZE if harm == "clustered" else 1
    coverage, false_passes, _ = bench_intervals.simulate(population, size, cluster_size, runs=300)
    assert coverage >= 0.94
    assert false_passes <= 0.05


def test_the_power_is_kept():
    assert bench_intervals.against_student(runs=200)[1] <= 1.3
    assert [flipped(0, 0, rows).verdict(0.01) for rows in (380, 381)] == ["inconclusive", "pass"]


@pytest.mark.parametrize(
    ("metric", "outputs"),
    [
        ("wer", np.array(["the cat sat", "on a mat"])),
        ("cer", np.array(["the cat sat", "on a mat"])),
        (metrix.HammingLoss(), np.eye(5, dtype=np.float32)),
        ("mae", np.float32([1, 2, 3])),
        ("mse", np.float32([1, 2, 3])),
    ],
)
def test_a_few_examples_without_a_fault_prove_nothing(metric, outputs):
    labels = outputs + 1 if metric == "mae" else outputs
    verdict = compare(outputs, outputs, labels, metric).verdict(0.001)
    assert verdict == "inconclusive"
    assert verdict.more_examples > 500


def test_five_rows_of_a_group_or_class_are_only_five_rows():
    labels = np.int32(np.arange(2000) < 5)
    metrics = [metrix.PerGroup("accuracy", 2), metrix.Recall(num_classes=2, average="macro")]
    same, lost = (
        compare(labels, preds, labels, metrics, extras={"group": labels})
        for preds in (labels, 0 * labels)
    )
    for name in ("accuracy_worst_group", "recall_macro"):
        assert same.verdict(0.01, name) == "inconclusive"
    assert same.verdict(0.01, "accuracy_all_groups") == "pass"
    low, high = lost.metrics["accuracy_worst_group"].interval
    assert -1 == low < high - 0.3


def test_the_samples_of_a_question_count_once(rng):
    questions = rng.permutation(20 * 16) // 16
    before, after = questions < 8, (questions < 6) | ((questions >= 8) & (questions < 13))
    found = compare(
        np.int32(before), np.int32(after), np.ones(320, int), extras={"cluster": questions}, size=50
    ).metrics["accuracy"]
    assert found.p_value == pytest.approx(stats.binomtest(2, 2 + 5).pvalue, abs=0.06)


def test_the_chunks_of_a_document_count_once(rng):
    documents = np.arange(64) % 8
    noise = rng.lognormal(0, 0.5, (8, 1, 1))[documents] * rng.normal(size=(64, 50, 6))
    a, b = np.zeros(noise.shape), 0.1 * noise
    names = np.array(list("abcdefgh"))[documents]
    named = compare(a, b, None, extras={"cluster": names}, size=20, from_logits=True)
    by_document = (x.reshape(8, 8, 50, 6).swapaxes(0, 1) for x in (a, b))
    whole, chunks = (compare(*pair, None, from_logits=True) for pair in (by_document, (a, b)))
    spans = [np.ptp(each.intervals["kl_divergence"]) for each in (named, whole, chunks)]
    assert spans[0] == pytest.approx(spans[1], rel=0.4)
    assert spans[0] > 2 * spans[2]


def test_clusters_reach_flattened_tokens_and_metrics_in_plain_python():
    def plain(labels, preds):
        return float(np.sum(preds.argmax(-1) == labels)), labels.size

    a, b, labels = (np.repeat(x[:240].reshape(40, 6, *x.shape[1:]), 5, axis=0) for x in (A, B, Y))
    batches = [Batch((a, b), labels, cluster=np.arange(200) // 5)]
    models = (lambda x, side=side: x[side].reshape(-1, 6) for side in (0, 1))
    flat = metrix.compare(*models, batches, "acc").metrics["accuracy"]
    once = compare(a[::5], b[::5], labels[::5], ["acc", metrix.np(plain)]).metrics
    copied = compare(a, b, labels, metrix.np(plain), extras={"cluster": np.arange(200) // 5})
    assert flat.interval == pytest.approx(once["accuracy"].interval, abs=1e-6)
    assert copied.metrics["plain"].interval == pytest.approx(once["plain"].interval, abs=1e-6)
    assert width(flat) > 0.05


def test_a_score_has_no_use_for_clusters():
    with pytest.raises(TypeError, match="only compare has"):
        metrix.score(np.asarray, [Batch(A, Y, cluster=Y)])


def test_only_a_pass_is_true():
    verdicts = [flipped(lost, 0, 2000).verdict(0.01) for lost in (0, 15, 100)]
    assert verdicts == ["pass", "inconclusive", "fail"]
    assert list(map(bool, verdicts)) == [True, False, False]


def test_a_budget_may_be_a_share_of_the_baseline():
    report = compare(A[:, 0] + 50, B[:, 0] + 50.4, None, "loss")
    assert [report.verdict(each) for each in ("1%", " 0.5 % ")] == ["pass", "fail"]
    found = json.loads(report.to_json(max_drop="1%"))["verdict"]
    assert found["max_drop"] == pytest.approx(0.01 * np.mean(A[:, 0] + 50))
    assert "(1%) allowed" in found["reason"]
    with pytest.raises(ValueError, match="kl_divergence is 0, so 1% of it allows nothing"):
        compare(A, B, None).verdict("1%", "kl_divergence")


def test_the_best_of_many_bad_candidates_seldom_passes():
    rows, candidates, limit = 2000, 20, 0.02

    def losing(count):
        return lambda x: np.int32(x >= count)

    models = {str(lost): losing(lost) for lost in range(16, 16 + candidates)}
    comparison = metrix.compare(losing(0), models, [(np.arange(rows), np.ones(rows, int))])
    found = json.loads(comparison.to_json(max_drop=limit))["candidates"]
    passing = [int(name) for name, each in found.items() if each["verdict"]["outcome"] == "pass"]
    alone = [int(name) for name, each in comparison.items() if each.verdict(limit)]
    assert int(comparison.best(limit, by="speed")) in passing

    def chance(most):
        """That any passes, if each truly loses as much as the limit."""
        return 1 - stats.binom.sf(most, rows, limit) ** candidates

    assert chance(max(passing)) < 0.05 < chance(max(alone))


def test_a_metric_that_counts_its_classes_as_they_come_has_an_interval():
    found, counted = (
        compare(A, B, Y, metrix.PCC(num_classes=count)).metrics["pcc"] for count in (None, 6)
    )
    assert found.delta == pytest.approx(counted.delta)
    assert width(found) == pytest.approx(width(counted), rel=0.5)


def test_a_share_of_a_baseline_that_is_high_by_luck_lets_nothing_pass(rng):
    losses = rng.lognormal(0, 1, 100).astype(np.float32)
    near, far = (
        compare(losses, losses + share * losses.mean(), None, "loss") for share in (0.048, 0.02)
    )
    assert near.verdict(0.05 * losses.mean()) == "pass"
    assert [near.verdict("5%"), far.verdict("5%")] == ["inconclusive", "pass"]


def test_a_report_shows_groups_by_name():
    metric, group = metrix.PerGroup("acc", ["en", "de"]), np.where(Y % 2, "en", "de")
    report = compare(A, B, Y, metric, extras={"group": group})
    assert "accuracy_by_group[de]" in str(report)


def test_a_value_whose_shape_depends_on_the_rows_has_no_interval():
    class Seen(metrix.Metric):
        inputs = metrix.inputs.Values()

        def empty(self):
            return metrix.accumulators.Histogram.empty(3)

        def summarize(self, rows):
            return metrix.accumulators.Histogram.of(rows.values.astype("i4"), rows.weights, 3)

        def finalize(self, state):
            return state.value[state.value > 0]

    values = np.float32([0, 0, 1, 1, 2])
    found = compare(values, values, None, Seen()).metrics["seen"]
    assert found.delta.tolist() == [0, 0, 0]
    assert np.isnan(found.interval).all()

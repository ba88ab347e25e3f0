import gc
import json
import math
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import f1_score

import metrix
from metrix import Batch
from metrix._scoring import stopwatch
from metrix._statistics.proportions import Flips

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
A = RNG.normal(size=(600, 6)).astype(np.float32)
B = A + RNG.normal(scale=0.4, size=A.shape).astype(np.float32)
Y = (A + RNG.normal(size=A.shape)).argmax(1)


def compare(a, b, labels, metrics=None, *, size=200, extras=None, **options):
    """The report on two models that give these outputs."""

    def batch(rows):
        given = {name: value[rows] for name, value in (extras or {}).items()}
        return Batch(
            {"a": a[rows], "b": b[rows]}, None if labels is None else labels[rows], **given
        )

    batches = (batch(slice(at, at + size)) for at in range(0, len(a), size))
    return metrix.compare(lambda x: x["a"], lambda x: x["b"], batches, metrics, **options)


def flipped(lost, won, rows):
    a, b = np.zeros((2, rows), np.int32)
    b[:lost], a[lost : lost + won] = 1, 1
    return compare(a, b, np.zeros(rows, np.int32), size=1000)


def losses(scores, labels=Y):
    return -special.log_softmax(np.float64(scores), axis=1)[np.arange(len(scores)), labels]


def width(difference):
    return difference.interval[1] - difference.interval[0]


def t_width(differences):
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    return high - low


def entropy():
    return metrix.CrossEntropy(from_logits=True)


def test_accuracy_has_flips_and_an_exact_test():
    report = compare(A, B, Y)
    before, after = A.argmax(1) == Y, B.argmax(1) == Y
    lost, won, found = np.sum(before & ~after), np.sum(after & ~before), report.metrics["accuracy"]
    assert (found.baseline, found.candidate) == (before.mean(), after.mean())
    assert (found.lost, found.won, report.num_examples) == (lost, won, 600)
    assert found.delta == pytest.approx((won - lost) / 600)
    assert found.p_value == pytest.approx(stats.binomtest(lost, lost + won).pvalue)
    assert width(found) == pytest.approx(t_width(1.0 * after - before), rel=0.03)


def test_agreement_divergence_and_noise_need_no_labels():
    report = compare(A, B, None)
    p, q = (special.softmax(np.float64(each), axis=1) for each in (A, B))
    divergence = stats.entropy(p, q, axis=1).mean()
    assert report.agreement == np.mean(A.argmax(1) == B.argmax(1))
    assert report.kl_divergence == pytest.approx(divergence)
    assert report.snr_db == pytest.approx(10 * np.log10(np.sum(A**2) / np.sum((A - B) ** 2)))
    assert compare(p, q, None, from_logits=False).kl_divergence == pytest.approx(divergence)
    assert compare(p, q, Y, "cross-entropy").kl_divergence == pytest.approx(divergence)
    with pytest.raises(ValueError, match="give the batches labels"):
        report.verdict()


def test_the_report_says_when_it_assumed_class_scores():
    assert "take the outputs for class scores" in str(compare(A, B, None))
    assert compare(A, B, Y).notes == ()
    assert compare(A, B, None, from_logits=True).notes == ()
    assert compare(A[:, 0], B[:, 0], None).notes == ()


def test_the_metrics_say_where_the_classes_are():
    a, b = (each.reshape(100, 6, 6).swapaxes(1, 2) for each in (A, B))
    report = compare(a, b, Y.reshape(100, 6), metrix.Accuracy(axis=1))
    assert report.agreement == np.mean(A.argmax(1) == B.argmax(1))
    binary = compare(A[:, 0], B[:, 0], Y % 2, metrix.Accuracy(threshold=0.5, from_logits=True))
    assert (binary.agreement, binary.kl_divergence) == (np.mean((A > 0) == (B > 0), 0)[0], None)
    assert compare(A, B, None, "loss").agreement is None


def test_a_mean_has_about_students_interval_whatever_the_batches():
    found, again = (compare(A, B, Y, entropy(), size=n).metrics["cross-entropy"] for n in (600, 37))
    assert found.delta == pytest.approx(np.mean(losses(B) - losses(A)), abs=1e-6)
    assert width(found) == pytest.approx(t_width(losses(B) - losses(A)), rel=0.25)
    assert again.interval == pytest.approx(found.interval, abs=1e-6)
    assert (found.p_value < 0.05) == (found.interval[0] > 0)
    assert found.lost is None


class PlainLoss(metrix.EvalMetric):
    higher_is_better = False

    def update(self, labels, preds):
        self.sum_metric += losses(preds, labels).sum()
        self.num_inst += len(labels)


def test_a_metric_written_in_numpy_gets_an_interval_too():
    report = compare(A, B, Y, [PlainLoss("plain"), entropy()], extras={"mask": Y > 0})
    plain, compiled = report.metrics.values()
    assert plain.delta == pytest.approx(compiled.delta, abs=1e-6)
    assert width(plain) == pytest.approx(t_width((losses(B) - losses(A))[Y > 0]), rel=0.5)


def test_masked_rows_are_dropped_rows():
    keep, metrics = np.arange(600) % 3 > 0, ["acc", entropy()]
    spoiled = np.where(keep[:, None], B, np.nan)
    masked = compare(A, spoiled, np.where(keep, Y, -7), metrics, extras={"mask": keep})
    dropped = compare(A[keep], B[keep], Y[keep], metrics)
    for name, difference in dropped.metrics.items():
        assert masked.metrics[name].interval == pytest.approx(difference.interval, abs=1e-6)
    for name in ("num_examples", "agreement", "kl_divergence", "snr_db"):
        assert getattr(masked, name) == pytest.approx(getattr(dropped, name))


def test_copies_of_a_token_add_no_certainty():
    once = compare(A, B, Y, "acc").metrics["accuracy"]
    a, b, labels = (np.stack([each] * 9, axis=1) for each in (A, B, Y))
    repeated = compare(a, b, labels, "acc").metrics["accuracy"]
    assert repeated.lost == 9 * once.lost
    assert width(repeated) == pytest.approx(width(once), rel=0.3)


def test_flattened_tokens_stay_with_their_example():
    a, b, labels = A.reshape(100, 6, 6), B.reshape(100, 6, 6), Y.reshape(100, 6)
    batches = [((a[at : at + 50], b[at : at + 50]), labels[at : at + 50]) for at in (0, 50)]
    models = (lambda x, side=side: x[side].reshape(-1, 6) for side in (0, 1))
    flat, nested = metrix.compare(*models, batches, "acc"), compare(a, b, labels, "acc")
    assert flat.metrics["accuracy"].interval == pytest.approx(nested.metrics["accuracy"].interval)


def test_one_loss_for_each_batch_makes_the_batches_the_sample():
    batches = np.split(A, 10)
    found = metrix.compare(np.std, np.var, batches, "loss").metrics["loss"]
    assert 1 < width(found) / t_width([x.var() - x.std() for x in batches]) < 4
    assert np.isnan(metrix.compare(np.std, np.var, [A], "loss").metrics["loss"].interval).all()


def test_memory_does_not_grow_with_the_stream():
    held = []

    def batches():
        for index in range(161):  # The buffers that rows wait in have all been made by then.
            if index in (60, 160):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
            yield A.copy()

    tracemalloc.start()
    try:
        metrix.compare(np.asarray, np.negative, batches(), "loss")
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 30 * A.nbytes


def test_metrics_with_several_values_and_groups():
    metrics = [metrix.F1(num_classes=6, average=None), metrix.PerGroup("acc", 2)]
    report = compare(A, B, Y, metrics, extras={"group": np.arange(600) % 2})
    f1, by_group = list(report.metrics.values())[:2]
    assert f1.candidate == pytest.approx(f1_score(Y, B.argmax(1), average=None))
    gains = 1.0 * (B.argmax(1) == Y) - (A.argmax(1) == Y)
    assert width(by_group) == pytest.approx([t_width(gains[::2]), t_width(gains[1::2])], rel=0.3)
    assert "accuracy_by_group[1]" in str(report)
    with pytest.raises(ValueError, match="has several values"):
        report.verdict()


def test_weights_count_in_the_interval():
    weight = np.where(np.arange(600) < 150, 1, 1e-6)
    weighted = compare(A, B, Y, "acc", extras={"weight": weight}).metrics["accuracy"]
    few = compare(A[:150], B[:150], Y[:150], "acc").metrics["accuracy"]
    assert weighted.delta == pytest.approx(few.delta, abs=1e-5)
    assert width(weighted) == pytest.approx(width(few), rel=0.3)


def test_tangos_interval_against_its_closed_forms():
    z = stats.norm.ppf(0.975)
    assert Flips(0, 0, 50).interval() == pytest.approx(np.array([-1, 1]) * z**2 / (50 + z**2))
    # If every row flips, the difference is a rescaled proportion, with Wilson's interval.
    wilson = stats.binomtest(12, 40).proportion_ci(method="wilson")
    assert Flips(28, 12, 40).interval() == pytest.approx(2 * np.array(wilson) - 1)


@pytest.mark.parametrize(("lose", "win"), [(0.003, 0), (0.01, 0.005), (0.1, 0.1)])
def test_intervals_of_shares_cover_the_truth(lose, win):
    counts = np.random.default_rng(1).multinomial(640, [lose, win, 1 - lose - win], 400)
    low, high = np.transpose([Flips(lost, won, 640).interval() for lost, won, _ in counts])
    assert 0.93 <= np.mean((low <= win - lose) & (win - lose <= high)) <= (0.98, 1)[lose < 0.1]


@pytest.mark.parametrize(
    ("counts", "outcome"),
    [
        ((0, 0, 2000), "pass"),
        ((5, 90, 2000), "pass"),
        ((60, 5, 2000), "fail"),
        ((25, 10, 2000), "inconclusive"),
        ((0, 0, 20), "inconclusive"),
    ],
)
def test_verdicts(counts, outcome):
    assert flipped(*counts).verdict(max_drop=0.01) == outcome


def test_the_rows_that_are_asked_for_settle_it():
    verdict = flipped(10, 5, 1000).verdict(max_drop=0.01)
    assert f"about {verdict.more_examples:,} more examples" in verdict.reason
    growth = math.ceil(1 + verdict.more_examples / 1000)
    assert flipped(10 * growth, 5 * growth, 1000 * growth).verdict(0.01) == "pass"
    growth -= 2
    assert flipped(10 * growth, 5 * growth, 1000 * growth).verdict(0.01) == "inconclusive"
    assert flipped(15, 5, 1000).verdict(0.01).more_examples is None


def test_a_loss_drops_by_rising():
    assert compare(A[:, 0], A[:, 0] + 0.5, None, "loss").verdict(0.1) == "fail"
    assert compare(A[:, 0] + 9, A[:, 0] + 8, None, "loss").verdict(0.1) == "pass"


def test_a_candidate_that_gives_nan_fails_and_its_json_is_strict():
    broken = np.where(np.arange(600)[:, None] == 7, np.nan, A)
    with pytest.warns(RuntimeWarning, match="reads NaN"):
        report = compare(A, broken, Y, "acc")
    assert report.verdict(max_drop=0.5) == "fail"
    assert report.agreement == 599 / 600
    found = json.loads(report.to_json(), parse_constant=pytest.fail)["metrics"]["accuracy"]
    assert (found["candidate"], found["interval"]) == (None, [None, None])


def test_one_example_has_no_interval():
    verdict = compare(A[:1], B[:1], Y[:1], entropy()).verdict(1)
    assert (verdict, verdict.more_examples) == ("inconclusive", None)


def test_the_models_take_turns_and_a_slower_one_is_called_slower(monkeypatch):
    clock, calls = types.SimpleNamespace(now=0.0), []
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds):
        def model(x):
            x = np.asarray(x)
            clock.now += seconds if seconds in calls else 60
            calls.append(seconds)
            return x

        return model

    report = metrix.compare(taking(1), taking(4), [(A, Y)] * 3)
    assert calls == [1, 4, 4, 1, 1, 4]
    assert (report.speedup, report.warm_up_seconds) == (0.25, (60, 60))
    assert "4.00x slower" in str(report)


@pytest.mark.parametrize(
    ("baseline", "candidate", "claim"),
    [
        ([1], [3], "no clear difference"),
        ([1, 1, 1, 1], [1, 1, 9, 1], "no clear difference"),
        ([1e-5] * 4, [3e-5] * 4, "no clear difference"),
        ([2, 4, 1, 3, 2, 9], [1, 3.1, 0.1, 1.9, 1, 8], "1.39x faster"),
    ],
)
def test_no_speed_is_claimed_that_noise_explains(monkeypatch, baseline, candidate, claim):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(times):
        def model(x):
            x = np.asarray(x)
            clock.now += times.pop(0)
            return x

        return model

    report = metrix.compare(
        taking([9, *baseline]), taking([9, *candidate]), [A] * (len(baseline) + 1)
    )
    assert f"candidate speed  {claim} (" in str(report)
    assert report.speedup_is_significant == claim.endswith("faster")


def test_logits_that_differ_by_a_constant_are_the_same_model():
    logits = np.where(np.arange(6) == 0, -np.inf, A)
    shifted, noisy = compare(logits, logits + 5, None), compare(A, B, None)
    assert (shifted.agreement, shifted.kl_divergence) == (1, pytest.approx(0, abs=1e-9))
    assert shifted.snr_db < noisy.snr_db < 100 < shifted.logit_snr_db
    assert f"signal to noise  {shifted.logit_snr_db:.1f} dB" in str(shifted)
    expected = 10 * np.log10(A.var(axis=1).sum() / (A - B).var(axis=1).sum())
    assert noisy.logit_snr_db == pytest.approx(expected)
    assert compare(np.exp(A), np.exp(B), None, from_logits=False).logit_snr_db is None


def test_a_model_that_spoils_its_inputs_does_not_spoil_the_others():
    def overwriting(x):
        x *= -1
        return -x

    assert metrix.compare(overwriting, overwriting, [(A, Y)] * 2).snr_db == math.inf
    donating = jax.jit(lambda x: x + 0, donate_argnums=0)
    assert metrix.compare(donating, donating, [(jnp.asarray(A), Y)] * 2).agreement == 1


def test_json_holds_what_the_report_does(tmp_path):
    report = compare(A, B, Y)
    report.to_json(tmp_path / "report.json", max_drop=0.2)
    found = json.loads((tmp_path / "report.json").read_text())
    assert (found["format"], found["version"]) == ("metrix.report", 1)
    assert found["verdict"]["outcome"] == "pass"
    assert found["metrics"]["accuracy"]["interval"] == list(report.metrics["accuracy"].interval)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"\(200, 6\) and the candidate's \(200, 5\)"):
        compare(A, B[:, :5], Y)
    with pytest.raises(ValueError, match="no examples"):
        compare(A[:0], B[:0], Y)
    report = flipped(1, 1, 20)
    for bad in (-0.1, math.nan, "0.01", "-1%", "one%"):
        with pytest.raises(ValueError, match="max_drop must be"):
            report.verdict(bad)
    with pytest.raises(ValueError, match="choose from 'accuracy'"):
        report.verdict(0.1, "f1")


def test_a_member_reads_a_mask_among_the_outputs_as_it_does_in_score():
    def model(x):
        return {"logits": x, "is_sure": x.max(axis=1) > 0.9}

    metrics = metrix.Collection(accuracy=metrix.Accuracy().on(mask="is_sure"))
    batches = [(np.array([[1, 0], [0.6, 0.4]]), np.array([0, 1]))]
    assert metrix.score(model, batches, metrics).metrics == {"accuracy": 1}
    assert metrix.compare(model, model, batches, metrics).metrics["accuracy"].baseline == 1

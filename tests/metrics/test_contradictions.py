"""Inputs that a default would misread give the right value or an error."""

import jax
import numpy as np
import pytest
from rouge_score import rouge_scorer
from scipy.special import softmax
from skimage.metrics import peak_signal_noise_ratio
from sklearn import metrics as sk

import metrix
from metrix.testing import check_metric
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("name", ["r2", "explained_variance"])
def test_several_outputs_are_not_pooled_unasked(name):
    labels, preds = [[-1, 99], [1, 101]], [[0, 100], [0, 100]]
    with pytest.raises(ValueError, match=r"num_outputs=2 .* pooled=True"):
        metrix.evaluate(name, labels, preds)
    assert metrix.evaluate(name, labels, preds, num_outputs=2) == 0
    pooled = sk.r2_score(np.ravel(labels), np.ravel(preds))
    assert_close(metrix.evaluate(name, labels, preds, pooled=True), pooled)


@pytest.mark.parametrize("text", ["今天天气很好", "私は猫が好きです。", "วันนี้อากาศดีมาก ฉันชอบ"])
def test_a_sentence_without_spaces_is_not_one_word(text):
    for name, remedy in (("wer", "use CER"), ("bleu", 'tokenizer="zh"')):
        with pytest.raises(metrix.InvalidInputError, match=remedy):
            metrix.evaluate(name, [text], [text])
    assert metrix.evaluate("bleu", [text], [text], tokenizer="char") == pytest.approx(1)
    assert metrix.evaluate("wer", [text], [text], segmented=True) == 0


def test_words_in_such_scripts_are_words():
    references = ["今天 天气 很 好", "we saw the 天安门广场 in the rain today", "안녕하세요"]
    assert (
        metrix.evaluate("wer", references, ["今天 天气 很 坏", references[1], "谢谢你的观看"])
        == 2 / 13
    )


def test_loading_bleu_makes_no_tokenizer(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise AssertionError("it would download a model")

    monkeypatch.setattr("sacrebleu.BLEU.__init__", refuse)
    metrix.save(metrix.BLEU(tokenizer="flores200"), tmp_path / "m")
    assert np.isnan(metrix.load(tmp_path / "m").get()[1])


def test_rouge_lsum_of_long_lines(rng):
    def text(words, lines=1):
        return "\n".join(" ".join(map(str, rng.integers(30, size=words))) for _ in range(lines))

    pair = text(90, 3), text(70, 4)
    wanted = rouge_scorer.RougeScorer(["rougeLsum"]).score(*pair)["rougeLsum"].fmeasure
    assert_close(metrix.evaluate("rouge_lsum", *zip(pair)), wanted)
    found = metrix.evaluate("rouge", [text(10_000)], [text(10_000)], variants=["L", "Lsum"])
    assert found["rouge/L"] == found["rouge/Lsum"]
    with pytest.raises(ValueError, match="score shorter pieces"):
        metrix.evaluate("rouge_lsum", ["a " * 40_000], ["a " * 40_000])


def test_pictures_beyond_the_data_range_are_refused(rng):
    pictures = rng.integers(256, size=(1, 11, 11, 1), dtype="u1")
    for pair in [
        (pictures, pictures // 2),
        (pictures / 255, pictures),
        (pictures / 127.5 - 1,) * 2,
    ]:
        with pytest.raises(metrix.InvalidInputError, match="wider than data_range=1;"):
            metrix.evaluate("psnr", *pair, data_range=1)
    assert metrix.evaluate("psnr", pictures / 255, pictures / 255 * 9, data_range=1) < 0


def test_weights_that_are_shares_give_no_sample_variance(rng):
    features, shares = rng.normal(size=(2, 10, 2)), np.full(10, 0.1)
    with pytest.raises(metrix.InvalidInputError, match="weights that add up to 1,"):
        metrix.evaluate("fid", *features, weight=shares, num_features=2)
    with pytest.raises(metrix.InvalidInputError, match="weights that add up to 1,"):
        metrix.evaluate("std", None, features[0, :, 0], weight=shares, ddof=1)
    assert np.isnan(metrix.evaluate("std", None, [1.0], ddof=1))
    assert_close(metrix.evaluate("std", None, [1, 4], weight=[1, 0.5], ddof=1), (3 / 0.5) ** 0.5)


def test_frechet_on_an_explicit_mesh_under_a_transfer_guard(rng):
    real, generated = rng.normal(size=(16, 2)).astype("f4"), rng.normal(size=(8, 2)).astype("f4")
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Explicit,))
    sharded = jax.device_put((real, generated), jax.NamedSharding(mesh, jax.P("data")))
    with jax.transfer_guard("disallow"):
        found = metrix.evaluate("fid", *sharded, num_features=2)
    assert_close(found, metrix.evaluate("fid", real, generated, num_features=2), 1e-5)


@pytest.mark.parametrize("name", ["mean", "max", "mae"])
def test_a_number_beyond_the_totals_range_is_refused(name):
    with pytest.raises(metrix.InvalidInputError, match="beyond 3e38"):
        metrix.evaluate(name, [0], [1e39])
    assert metrix.evaluate(name, [0], [np.inf]) == np.inf


@pytest.mark.parametrize("low", [0.5, -1e-70, 1.7e9, 2**60])
def test_class_scores_keep_all_their_digits(low):
    high = low + 1 if isinstance(low, int) else np.nextafter(low, np.inf)
    scores = [[low, high, low], [low, low, high], [low, low, low]]
    metric = metrix.create(["acc", "top_k_accuracy_2", metrix.Recall(num_classes=3)])
    assert list(metrix.evaluate(metric, [1, 2, 0], scores).values()) == [1, 1, 1]


def test_a_threshold_sees_all_digits():
    scores = np.array([0.3, np.nextafter(0.3, 1)])
    for given in (scores, np.column_stack([1 - scores, scores])):
        assert metrix.evaluate("acc", [0, 1], given, threshold=0.3) == 1


def test_classes_that_are_numbered_in_their_own_way():
    labels, preds = [1, 1, 2, 2], [1, 1, 2, 1]
    metric = metrix.Recall(class_names=[1, 2, 3], average=None, name="r")
    metric.update(labels, preds)
    assert metric.result() == {"r/1": 1, "r/2": 0.5, "r/3": 0}
    state = jax.jit(metric.accumulate)(metric.init(), np.array(labels), np.eye(3)[[0, 0, 1, 0]])
    assert metric.compute(state)["r"].tolist() == [1, 0.5, 0]
    with pytest.raises(metrix.InvalidInputError, match="none of class_names;"):
        metrix.evaluate(metric, [0], [1])
    signs = metrix.F1(class_names=[1, -1], classes=[-1])
    assert metrix.evaluate(metrix.create(signs.get_config()), [-1.0, 1.0], ["-1", "-1"]) == 2 / 3


def test_digits_as_strings_are_not_taken_for_ids():
    metric = metrix.Recall(class_names=["1", "2", "3"], average=None)
    for labels in ([1, 1, 2, 2], ["1", "1", "2", "2"]):
        with pytest.raises(ValueError, match="pass class_names as integers"):
            metric.update(labels, [1, 1, 2, 1])
    assert metrix.evaluate(metric, ["1", "2"], np.eye(2, 3)).tolist() == [1, 1, 0]
    assert metrix.evaluate("acc", [0, 1], [0, 1], class_names=["0", "1"]) == 1
    for preds in ([1.0, 2.0], np.float32([1, 2])):
        with pytest.raises(ValueError, match="pass class_names as integers"):
            metric.update(["1", "2"], preds)
    assert metrix.evaluate("auroc", ["1", "2"], [1.0, 2.0], class_names=["1", "2"]) == 1
    assert metrix.evaluate("acc", [0, 1], [0, 2], class_names=["cat", "747", "dog"]) == 0.5


@pytest.mark.parametrize("classes", [2, 3])
def test_logits_far_from_zero_keep_their_differences(rng, classes):
    labels = rng.integers(classes, size=60)
    logits = rng.normal(2 * np.eye(classes)[labels]) + rng.choice([1.7e9, -1e12], (60, 1))
    logits[0, (labels[0] + 1) % classes] = -np.inf
    shares, options = softmax(logits, axis=1), {"from_logits": True}
    ranking = metrix.AUROC(num_classes=classes, average="macro", **options)
    found = metrix.evaluate([metrix.CrossEntropy(**options), ranking], labels, logits)
    auroc = sk.roc_auc_score(np.eye(classes)[labels], shares)
    assert_close(list(found.values()), [sk.log_loss(labels, shares), auroc])
    assert_close(
        metrix.evaluate("calibration_error", labels, logits, **options),
        metrix.evaluate("calibration_error", labels, shares),
    )
    assert metrix.evaluate("ce", [0, 1], [[np.inf, 0], [-1e300, -1e299]], **options) == 0


@pytest.mark.parametrize("name", ["psnr", "ssim"])
def test_pictures_on_another_scale_are_refused(rng, name):
    shares, flat = rng.random((2, 11, 11, 1)), np.full((2, 11, 11, 1), 255, "u1")
    for labels, preds, data_range in [
        (shares, shares * 0.9, 255),
        (shares, shares * 255, 1),
        (flat, flat - 5, 1),
    ]:
        with pytest.raises(metrix.InvalidInputError, match=f"data_range={data_range};"):
            metrix.evaluate(name, labels, preds, data_range=data_range)


def test_check_metric_makes_pictures_of_the_metrics_range():
    check_metric(metrix.PSNR(data_range=255))


def test_a_dark_picture_among_others_counts(rng):
    labels = rng.random((2, 1, 11, 11, 1)) * np.reshape([1, 255], (2, 1, 1, 1, 1))
    wanted = [peak_signal_noise_ratio(x, x * 0.9, data_range=255) for x in labels]
    metric, lenient = (metrix.PSNR(data_range=255, on_invalid=x) for x in ("raise", "skip"))
    for each in labels:
        metric.update(each, each * 0.9)
    assert_close(metric.get()[1], np.mean(wanted))
    assert metric.invalid_counts() == {}
    assert_close(metrix.evaluate(lenient, labels[0], labels[0] * 0.9), wanted[0])


@pytest.mark.parametrize("name", ["r2", "explained_variance", "std", "pearsonr"])
def test_a_variance_is_right_or_refused_at_any_scale(rng, name):
    labels = rng.normal(size=50)
    preds = rng.normal(labels)
    wanted = {
        "r2": sk.r2_score(labels, preds),
        "explained_variance": sk.explained_variance_score(labels, preds),
        "std": preds.std(),
        "pearsonr": np.corrcoef(labels, preds)[0, 1],
    }
    for scale in (1e-14, 1e17):
        found = metrix.evaluate(name, labels * scale, preds * scale)
        assert_close(found / (scale if name == "std" else 1), wanted[name])
    for scale in (1e-25, 1e-19, 1e20):
        with pytest.raises(metrix.InvalidInputError, match=r"pass them in a \w+ unit"):
            metrix.evaluate(name, labels * scale, preds * scale)

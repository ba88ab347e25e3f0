import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

import metrix
from tests.metrics.feeding import assert_close, named, value

pytestmark = pytest.mark.usefixtures("quick_compiles")

SCORES = {
    metrix.Precision: sk.precision_score,
    metrix.Recall: sk.recall_score,
    metrix.F1: sk.f1_score,
    metrix.Jaccard: sk.jaccard_score,
}


@pytest.fixture
def weight(rng):
    return rng.uniform(0, 3, 600).astype("f4")


def feed(members, labels, preds, weight):
    return named(members, labels, preds, parts=3, **({} if weight is None else {"weight": weight}))


def classifier(rng, classes):
    labels = rng.integers(classes, size=600)
    return labels, (rng.normal(size=(600, classes)) + np.eye(classes)[labels]).astype("f4")


def test_multiclass_matches_scikit_learn(rng, weight):
    labels, logits = classifier(rng, 5)
    args, kw = (labels, logits.argmax(1)), {"sample_weight": weight}
    probabilities = softmax(logits.astype("f8"), axis=1)
    cases = {
        "accuracy": (metrix.Accuracy(), sk.accuracy_score(*args, **kw)),
        "top-3": (metrix.TopKAccuracy(3), sk.top_k_accuracy_score(labels, logits, k=3, **kw)),
        "ce": (metrix.CrossEntropy(from_logits=True), sk.log_loss(labels, probabilities, **kw)),
        "brier": (
            metrix.BrierScore(from_logits=True),
            sk.brier_score_loss(labels, probabilities, **kw),
        ),
        "mcc": (metrix.MCC(num_classes=5), sk.matthews_corrcoef(*args, **kw)),
        "pcc": (metrix.PCC(), sk.matthews_corrcoef(*args, **kw)),
        "balanced": (
            metrix.BalancedAccuracy(num_classes=5),
            sk.balanced_accuracy_score(*args, **kw),
        ),
        "f2": (
            metrix.FBeta(beta=2, num_classes=5),
            sk.fbeta_score(*args, beta=2, average="macro", **kw),
        ),
    }
    for cls, reference in SCORES.items():
        for average in ("micro", "macro", "weighted", None):
            metric = cls(num_classes=5, average=average)
            cases[metric.name] = metric, reference(*args, average=average, **kw)
    for kind in (None, "linear", "quadratic"):
        metric = metrix.CohenKappa(num_classes=5, weights=kind)
        cases[metric.name] = metric, sk.cohen_kappa_score(*args, weights=kind, **kw)
    for kind in (None, "true", "pred", "all"):
        metric = metrix.ConfusionMatrix(num_classes=5, normalize=kind)
        cases[metric.name] = metric, sk.confusion_matrix(*args, normalize=kind, **kw)
    found = feed({name: case[0] for name, case in cases.items()}, labels, logits, weight)
    assert_close(found, {name: case[1] for name, case in cases.items()})


@pytest.mark.parametrize("form", ["ids", "two columns", "probability", "logit", "one-hot"])
def test_binary_predictions_in_every_form(rng, form):
    labels, logits = classifier(rng, 2)
    logit = logits[:, 1] - logits[:, 0]
    ids = (logit > 0).astype(int)
    given, preds, options = {
        "ids": (labels, ids, {}),
        "two columns": (labels, logits, {}),
        "probability": (labels, softmax(logits, axis=1)[:, 1], {"threshold": 0.5}),
        "logit": (labels, logit, {"threshold": 0.5, "from_logits": True}),
        "one-hot": (np.eye(2)[labels], logits, {"one_hot": True}),
    }[form]
    references = SCORES | {
        metrix.MCC: sk.matthews_corrcoef,
        metrix.BinaryAccuracy: sk.accuracy_score,
    }
    found = feed({cls.__name__: cls(**options) for cls in references}, given, preds, None)
    assert_close(found, {cls.__name__: f(labels, ids) for cls, f in references.items()})


def test_multilabel_matches_scikit_learn(rng, weight):
    labels = rng.integers(2, size=(600, 4))
    scores = np.clip(0.3 * labels + rng.uniform(0, 0.7, labels.shape), 0, 1).astype("f4")
    args, kw = (labels, scores > np.float32(0.4)), {"sample_weight": weight}
    options = {"num_classes": 4, "multilabel": True, "threshold": 0.4}
    members = {"matrix": metrix.ConfusionMatrix(**options)}
    wanted = {"matrix": sk.multilabel_confusion_matrix(*args, **kw)}
    for cls, reference in SCORES.items():
        for average in ("micro", "macro", "weighted", None):
            metric = cls(average=average, **options)
            members[metric.name], wanted[metric.name] = (
                metric,
                reference(*args, average=average, **kw),
            )
    assert_close(feed(members, labels, scores, weight), wanted)


def test_calibration_matches_scikit_learn(rng):
    labels, logits = classifier(rng, 4)
    probabilities = softmax(logits.astype("f8"), axis=1)
    top, hits = probabilities.max(1), logits.argmax(1) == labels
    for metric, given, preds in (
        (metrix.CalibrationError(num_bins=10, from_logits=True), labels, logits),
        (metrix.CalibrationError(num_bins=10), hits, top),
    ):
        error = value(metric, given, preds)
        true, claimed = calibration_curve(hits, top, n_bins=10, strategy="uniform")
        counts = np.histogram(top, 10, (0, 1))[0]
        assert_close(np.array(metric.curve()), [claimed, true, counts[counts > 0]])
        assert_close(error, np.average(abs(true - claimed), weights=counts[counts > 0]))


def test_binary_brier_score_is_the_same_from_one_column_or_two(rng):
    labels, logits = classifier(rng, 2)
    probabilities = softmax(logits, axis=1)
    wanted = sk.brier_score_loss(labels, probabilities[:, 1].astype("f8"))
    assert_close(value(metrix.BrierScore(), labels, probabilities), wanted)
    assert_close(value(metrix.BrierScore(), labels, probabilities[:, 1]), wanted)


def test_soft_labels_and_perplexity(rng):
    labels, logits = classifier(rng, 4)
    soft, logs = softmax(rng.normal(size=logits.shape), axis=1), log_softmax(logits.astype("f8"), 1)
    metric = metrix.CrossEntropy(soft_labels=True, from_logits=True)
    assert_close(value(metric, soft, logits), -(soft * logs).sum(1).mean())
    perplexity = value(metrix.Perplexity(ignore_label=0), labels, np.exp(logs))
    assert_close(np.log(perplexity), -logs[np.arange(600), labels][labels != 0].mean())


def test_f1_pools_batches():
    metric = metrix.F1()
    metric.update([1, 1], [1, 1])
    metric.update([1, 1, 0, 0], [0, 0, 1, 0])
    assert metric.get() == ("f1", 4 / 7)


def test_macro_covers_the_classes_seen_less_the_ignored_one():
    assert_close(value(metrix.F1(num_classes=5), [0, 0, 1, 1], [0, 1, 1, 1]), 11 / 15)
    assert_close(value(metrix.F1(num_classes=5, ignore_label=4), [0, 0, 4], [0, 4, 0]), 2 / 3)


def test_zero_denominators_give_zero():
    members = {cls.__name__: cls() for cls in (*SCORES, metrix.MCC)}
    assert named(members, [0, 0], [0, 0]) == dict.fromkeys(members, 0.0)


def test_many_classes_need_no_matrix(rng):
    metric = metrix.F1(num_classes=100_000)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(metric.init())) < 4e6
    labels = rng.integers(99_900, 100_000, size=500)
    ids = np.where(rng.random(500) < 0.5, labels, rng.permutation(labels))
    assert_close(value(metric, labels, ids, parts=2), sk.f1_score(labels, ids, average="macro"))
    with pytest.raises(ValueError, match=r"limit is 512 MB.*need no matrix"):
        metrix.ConfusionMatrix(num_classes=100_000)


def test_mxnet_averages():
    assert metrix.F1(average="micro").name == "f1"
    for cls in (metrix.F1, metrix.MCC, metrix.PearsonCorrelation):
        with pytest.raises(ValueError, match=r"(?s)(?=.*MXNet)(?=.*scikit-learn)"):
            cls(average="macro")


def test_pcc_without_a_class_count():
    metric = metrix.PCC()
    metric.update([0, 1], [[0.9, 0.1], [0.8, 0.2]])
    metric.update([2, 1], [[0.1, 0.2, 0.7], [0.1, 0.8, 0.1]])
    assert_close(metric.get()[1], sk.matthews_corrcoef([0, 1, 2, 1], [0, 0, 2, 1]))
    with pytest.raises(TypeError, match="pass num_classes"):
        metric.init()
    with pytest.raises(ValueError, match="num_classes=70000"):
        metric.update([0], np.zeros((1, 70_000)))


def test_a_binary_metric_names_the_way_to_more_classes():
    with pytest.raises(ValueError, match="pass num_classes=3"):
        metrix.F1().update([0], [[0.2, 0.3, 0.5]])
    with pytest.raises(metrix.InvalidInputError, match="threshold="):
        value(metrix.F1(), [0, 1], [0.2, 0.9])

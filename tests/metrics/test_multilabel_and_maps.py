import pytest
from scipy.special import expit
from sklearn import metrics as sk

import metrix
from tests.metrics.feeding import assert_close, named

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_multilabel_scores_match_scikit_learn(rng):
    labels, weight = rng.random((200, 4)) < 0.3, rng.random(200).astype("f4")
    logits = rng.normal(2 * labels - 1).astype("f4")
    pair, given = (labels, logits > 0), {"sample_weight": weight}
    samples = {"average": "samples", "zero_division": 0, **given}
    (tn, fp), _ = sk.multilabel_confusion_matrix(*pair, **given).transpose(1, 2, 0)
    wanted = {
        "f1": sk.f1_score(*pair, **samples),
        "precision": sk.precision_score(*pair, labels=[1, 3], **samples),
        "specificity": tn / (tn + fp),
        "subset": sk.accuracy_score(*pair, **given),
        "hamming": sk.hamming_loss(*pair, **given),
        "bce": sk.log_loss(
            labels.ravel(), expit(logits.astype("f8")).ravel(), sample_weight=weight.repeat(4)
        ),
    }
    cut = {"threshold": 0.5, "from_logits": True}
    several = {"num_classes": 4, "multilabel": True, **cut}
    metrics = {
        "f1": metrix.F1(average="samples", **several),
        "precision": metrix.Precision(average="samples", classes=[1, 3], **several),
        "specificity": metrix.Specificity(average=None, **several),
        "subset": metrix.SubsetAccuracy(num_classes=4, **cut),
        "hamming": metrix.HammingLoss(**cut),
        "bce": metrix.BinaryCrossEntropy(from_logits=True),
    }
    assert_close(named(metrics, labels, logits, weight=weight, parts=2), wanted)


def test_binary_cross_entropy_of_probabilities():
    labels, preds = [0, 1, 1], [1e-9, 1 - 1e-9, 1 - 3e-9]
    assert metrix.evaluate("bce", labels, preds) == pytest.approx(sk.log_loss(labels, preds), 1e-5)
    with pytest.raises(metrix.InvalidInputError, match="from_logits=True"):
        metrix.evaluate("bce", [0], [-3.0])


def test_the_report_and_chosen_classes_match_scikit_learn(rng):
    names = ["sky", "road", "car"]
    labels, preds = rng.choice(names, (2, 100))
    metrics = metrix.Collection(
        report=metrix.ClassificationReport(class_names=names),
        iou=metrix.create("iou", class_names=names, classes=["car", "road"], average=None),
        dice=metrix.create("dice", class_names=names, classes=[1, 2], average="micro"),
        specificity=metrix.Specificity(class_names=names, average=None),
    )
    metrics.update(labels, preds)
    found, wanted = metrics.result(), sk.classification_report(labels, preds, output_dict=True)
    for ours, theirs in {"precision": "precision", "recall": "recall", "f1": "f1-score"}.items():
        assert_close(found[f"report/{ours}/car"], wanted["car"][theirs])
        assert_close(found[f"report/{ours}_weighted"], wanted["weighted avg"][theirs])
    assert_close(found["iou/road"], sk.jaccard_score(labels == "road", preds == "road"))
    assert_close(found["dice"], sk.f1_score(labels, preds, labels=names[1:], average="micro"))
    assert_close(found["specificity/sky"], sk.recall_score(labels != "sky", preds != "sky"))
    with pytest.raises(ValueError, match="'bus', which is none of class_names"):
        metrix.Dice(class_names=names, classes=["bus"])


@pytest.mark.parametrize("shapes", [(1, 0), (0, 1), (1, 1)])
def test_binary_maps_with_or_without_a_channel(rng, shapes):
    labels, scores = rng.choice([0, 1, 255], (2, 5, 6)), rng.random((2, 5, 6))
    given = [x[:, None] if has else x for x, has in zip((labels, scores), shapes, strict=True)]
    wanted = sk.jaccard_score(labels[labels != 255], scores[labels != 255] > 0.5)
    assert_close(metrix.evaluate("iou", *given, threshold=0.5, ignore_label=255), wanted)


def test_cases_that_other_libraries_got_wrong():
    labels, ids = [0, 255, 1, 1, 255, 0], [0, 1, 1, 0, 2, 0]
    assert_close(metrix.evaluate("iou", labels, ids, num_classes=3, ignore_label=255), 7 / 12)
    assert_close(
        metrix.evaluate("dice", [0, 0, 0, 1, 1, 1], [0, 0, 2, 1, 1, 1], num_classes=3), 0.6
    )


def test_many_pixels_in_groups(rng):
    labels, preds = rng.integers(5, size=(2, 2, 128, 160))
    found = metrix.evaluate(
        metrix.PerGroup(metrix.Jaccard(num_classes=5), 2), labels, preds, group=[0, 1]
    )
    each = [
        sk.jaccard_score(y.ravel(), x.ravel(), average="macro")
        for y, x in zip(labels, preds, strict=True)
    ]
    assert_close(found["jaccard_macro_by_group"], each)

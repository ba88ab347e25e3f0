"""Models whose outputs are a string or a dict for each example."""

import jiwer
import numpy as np
import pytest
import torch

import metrix
from tests.metrics.coco import scenes

pytestmark = pytest.mark.usefixtures("quick_compiles")

TEXTS = ["open the gate", "turn left at the bridge", "stop", "mind the gap"] * 6


def misheard(texts):
    return [text.replace("the", "a") for text in texts]


def test_a_model_of_strings_gets_an_interval():
    batches = [metrix.Batch(TEXTS[:9], TEXTS[:9], mask=np.arange(9) > 0), (TEXTS[9:], TEXTS[9:])]
    report = metrix.compare(tuple, misheard, batches, "wer", max_examples=20)
    wer = report.metrics["wer"]
    assert wer.delta == pytest.approx(jiwer.wer(TEXTS[1:21], misheard(TEXTS[1:21])))
    assert 0 < wer.interval[0] < wer.delta < wer.interval[1] < 0.5
    assert (report.cosine, report.snr_db, report.verdict(0.01)) == (None, None, "fail")
    with pytest.raises(ValueError, match='Pass metrics=, such as "wer"'):
        metrix.score(misheard, batches)


def test_a_row_may_have_several_references_and_a_missing_text_is_no_word():
    references = [["a", "b"], ["c"], ["nan"], ["d", "e", "f"]]
    metric = metrix.ExactMatch(on_invalid="skip")
    batches = [([np.zeros(size) for size in (5, 6, 7, 8)], references)]
    report = metrix.compare(
        lambda _: list("bcxf"), lambda _: ["b", "x", np.nan, "x"], batches, metric
    )
    (found,) = report.metrics.values()
    assert (found.baseline, found.candidate, report.num_examples) == (3 / 4, 1 / 3, 4)


def test_classes_by_name():
    names = ["cat", "dog", "dog", "dog"]
    metric = metrix.Accuracy(class_names=["cat", "dog"])
    report = metrix.compare(list, lambda _: ["dog"] * 4, [(names, names)], metric)
    assert (report.metrics["accuracy"].lost, report.agreement) == (1, 0.75)


def test_a_detector_takes_a_list_of_pictures_and_returns_dicts_of_tensors(rng):
    truth, found = scenes(rng, 9, detections=8)
    pictures = [torch.full((3, 4 + at, 4), at) for at in range(9)]
    moved = [each | {"boxes": each["boxes"] + 2} for each in found]

    def detector(answers):
        return lambda pictures: [
            {key: torch.tensor(x) for key, x in answers[each[2, 0, 0]].items()} for each in pictures
        ]

    metric = metrix.DetectionAP(box_format="xywh")
    batches = [(pictures[at : at + 3], tuple(truth[at : at + 3])) for at in (0, 3, 6)]
    report = metrix.compare(detector(found), detector(moved), batches, metric, max_examples=8)
    wanted = [metrix.evaluate(metric, truth[:8], x[:8])["detection/ap"] for x in (found, moved)]
    ap = report.metrics["detection/ap"]
    assert [ap.baseline, ap.candidate, report.num_examples] == pytest.approx([*wanted, 8])
    assert ap.interval[0] < ap.delta < ap.interval[1]


def test_outputs_that_a_metric_reads_as_rankings_are_not_taken_for_embeddings():
    report = metrix.compare(np.abs, np.sqrt, [(np.eye(4), np.eye(4))], "mrr")
    assert (report.cosine, report.agreement) == (None, None)


class SameText(metrix.EvalMetric):
    def update(self, labels, preds):
        self.sum_metric += sum(a == b for a, b in zip(labels, preds, strict=True))
        self.num_inst += len(labels)


def test_texts_in_a_dict_of_labels_and_a_mask_for_a_plain_metric():
    batches = [metrix.Batch(TEXTS, {"text": TEXTS}, mask=np.arange(24) % 4 > 0)]
    metric = SameText("same", label_names=["text"])
    same = metrix.compare(list, misheard, batches, metric, max_examples=15).metrics["same"]
    assert same.interval[0] < same.delta == pytest.approx(-2 / 3)


def test_a_detector_returns_one_dict_of_padded_arrays():
    truth = {"boxes": np.tile([0, 0, 10, 10], (4, 1, 1)), "labels": np.ones((4, 1))}
    found = truth | {"scores": np.ones((4, 1))}
    fewer = found | {"mask": np.arange(4)[:, None] < 2}
    metric = metrix.Collection(coco=metrix.DetectionAP(box_format="xywh"))
    report = metrix.compare(lambda _: found, lambda _: fewer, [(np.ones(4), truth)], metric)
    recall = report.metrics["coco/ar1"]
    assert recall.interval[0] < recall.delta == -0.5

"""BLEU, WER, COCO's figures and exact AUROC beside the fastest library for each, all in Rust.

Words after the command pick races by their titles: `python -m benchmarks.bench_specialists WER`.
"""

import contextlib
import io
import sys

import bleuscore
import hotcoco
import numpy as np
import scors
import werx

import metrix
from benchmarks.corpora import coco_scenes, sentences
from benchmarks.harness import print_table, race
from benchmarks.streams import streaming
from tests.metrics.coco import as_coco


def bleu():
    references, hypotheses = sentences(10_000)
    listed = [[each] for each in references]
    return {
        "metrix": lambda: metrix.evaluate("bleu", references, hypotheses),
        "bleuscore": lambda: bleuscore.compute(listed, hypotheses, ref_len_method="closest")[
            "bleu"
        ],
    }


def wer():
    references, hypotheses = sentences(10_000)
    return {
        "metrix": lambda: metrix.evaluate("wer", references, hypotheses),
        "werx": lambda: werx.wer(references, hypotheses),
    }


def detection():
    batches, *whole = coco_scenes(5000)
    annotations, records = as_coco(*whole)
    annotations["categories"] = [x | {"name": str(x["id"])} for x in annotations["categories"]]
    table = np.array([[x["image_id"], *x["bbox"], x["score"], x["category_id"]] for x in records])

    def in_hotcoco(results):
        with contextlib.redirect_stdout(io.StringIO()):
            truth = hotcoco.COCO(annotations)
            run = hotcoco.COCOeval(truth, truth.load_res(results), "bbox")
            run.evaluate()
            run.accumulate()
            run.summarize()
        return run.stats

    return {
        "metrix": streaming(metrix.DetectionAP(box_format="xywh"), batches),
        "hotcoco, from COCO's records": lambda: in_hotcoco(records),
        "hotcoco, from one array": lambda: in_hotcoco(table),
    }


def auroc():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=1_000_000, dtype=np.uint8)
    scores = rng.standard_normal(len(labels), np.float32) + labels
    return {
        "metrix": lambda: metrix.evaluate("auroc", labels, scores),
        "scors": lambda: scors.roc_auc(labels, scores),
    }


WORK = {
    "BLEU: 10,000 sentences": bleu,
    "WER: 10,000 sentences": wer,
    "COCO's figures: 5,000 pictures of 100 detections": detection,
    "exact AUROC: a million rows": auroc,
}


def main(words):
    rows = []
    for title, make in WORK.items():
        if words and not any(word in title for word in words):
            continue
        timed = race(make(), rounds=7)
        for name, (seconds, values) in timed.items():
            np.testing.assert_allclose(values, timed["metrix"].result, rtol=1e-5)
            ratio = seconds / timed["metrix"].seconds
            rows.append([title, name, f"{seconds * 1e3:,.0f}", f"{ratio:.2f}"])
            title = ""
    print_table("Specialists", ["work", "library", "ms", "times metrix's"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])

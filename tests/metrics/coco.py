"""Made-up detections, and pycocotools' figures for them."""

import contextlib
import io

import numpy as np


def scenes(rng, count, *, classes=4, detections=30, most_boxes=12):
    """True boxes and detections for each picture, as "xywh" in whole pixels."""
    truth, found = [], []
    for _ in range(count):
        size = rng.integers(most_boxes)
        boxes = np.hstack([rng.integers(0, 200, (size, 2)), 2 ** rng.uniform(3, 8, (size, 2)) // 1])
        labels = rng.integers(classes, size=size)
        area, crowd = boxes[:, 2:].prod(1) * rng.choice([0.5, 1], size), rng.random(size) < 0.1
        truth.append({"boxes": boxes, "labels": labels, "iscrowd": crowd, "area": area})
        near = rng.integers(2 * size + 1, size=detections)
        guesses = np.vstack([boxes, rng.integers(8, 200, (size + 1, 4))])[near]
        jitter = rng.normal(0, 0.08, guesses.shape) * np.tile(guesses[:, 2:], 2)
        guessed = np.append(labels, rng.integers(classes, size=size + 1))[near]
        scores = (rng.random(detections) * np.where(near < size, 1, 0.6)).astype("f4")
        found.append({"boxes": abs(guesses + jitter) // 1, "scores": scores, "labels": guessed})
    return truth, found


def as_coco(truth, found):
    """The annotations and the results, as in COCO's files."""

    def records(pictures, **keys):
        return [
            {"image_id": number, **{new: each[old][at].tolist() for new, old in keys.items()}}
            for number, each in enumerate(pictures)
            for at in range(len(each["labels"]))
        ]

    shared = {"bbox": "boxes", "category_id": "labels"}
    boxes = records(truth, **shared, iscrowd="iscrowd", area="area")
    annotations = {
        "info": {},
        "images": [{"id": number} for number in range(len(truth))],
        "categories": [{"id": label} for label in {box["category_id"] for box in boxes}],
        "annotations": [box | {"id": number} for number, box in enumerate(boxes, 1)],
    }
    return annotations, records(found, **shared, score="scores")


def twelve_figures(annotations, results, dataset=None, evaluator=None, thresholds=None):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = (dataset or COCO)()
        truth.dataset = annotations
        truth.createIndex()
        run = (evaluator or COCOeval)(truth, truth.loadRes(results), "bbox")
        if thresholds is not None:
            run.params.iouThrs = np.array(thresholds)
        run.evaluate()
        run.accumulate()
        run.summarize()
    return np.where(run.stats[:12] < 0, np.nan, run.stats[:12])

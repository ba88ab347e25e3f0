"""Average precision and recall of a detector, over up to ten thresholds of overlap."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jax import Array

from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels.matching import BITS, SIZES, THRESHOLDS
from metrix._metrics.detection.boxes import (
    MAX_BOXES,
    SCORE_PARTS,
    DetectionRows,
    Detections,
)
from metrix._metrics.detection.ordering import best_first
from metrix._statistics.support import Support
from metrix._util import checks
from metrix._util.arrays import xp
from metrix._util.typing import Floats, HostArray, Value
from metrix.accumulators._kept import KeptRows

_MOST_CLASSES_APART = 2**12
_RECALLS = np.linspace(0, 1, 101)
_SIZE_NAMES = ("small", "medium", "large")
# A kept box has a class, a score in parts, a rank, and a number for each range of sizes. For a
# detection, that has a bit for each threshold at which it is a hit, and one for each at which it
# counts. A true box has the rank -1, and the number says whether it counts.
_LABEL, _SCORE, _RANK, _FLAGS = (
    0,
    slice(1, 1 + SCORE_PARTS),
    1 + SCORE_PARTS,
    slice(2 + SCORE_PARTS, None),
)
_ALWAYS_COUNTS = BITS[len(THRESHOLDS) :].sum()


@built_in("coco")
@declared(without=["ignore_label"])
class DetectionAP(Metric):
    """COCO's twelve figures of average precision and recall for boxes, as pycocotools gives them.

    `update` takes the true boxes and the detections, each in one of three forms:

    - A list with a dict for each picture. True boxes have "boxes" and "labels", and may have
      "iscrowd" and "area". Detections have "boxes", "scores" and "labels".
    - One such dict of padded arrays, with the pictures along the first axis and a "mask" that is
      zero for the padding.
    - A table shaped (pictures, boxes, columns), or a list with a table for each picture. After a
      box's four columns, a true one has its class, and may have "iscrowd" and "area". A detection
      has its score and its class. The class -1 marks padding.

    The values are "detection/ap", "ap50", "ap75", "ap_small", "ap_medium" and "ap_large", then
    "ar1", "ar10", "ar100" and the three sizes likewise. A size without true boxes reads NaN. Equal
    scores count as one threshold, so the order of pictures and boxes never matters. The metric
    keeps 48 bytes for each box, so it cannot be used inside `jit`.

    Where only some detections of equal score fit under a limit such as that of "ar1", the worse
    boxes are taken. Coordinates are rounded to float32, and a picture may have up to 4,096 boxes.
    Padded JAX arrays are matched on their devices, and lists on the host.

    >>> metric = DetectionAP(box_format="xyxy")
    >>> truth = [{"boxes": [[0, 0, 10, 10]], "labels": [3]}]
    >>> metric.update(truth, [{"boxes": [[0, 0, 10, 7]], "scores": [0.9], "labels": [3]}])
    >>> found = metric.result()
    >>> found["detection/ap"], found["detection/ap50"]
    (0.5, 1.0)

    Args:
        box_format: in pixels, "xyxy" for two corners, "xywh" for the top left corner and the size,
            as in COCO's files, or "cxcywh" for the centre and the size.
        num_classes: if given, class ids must lie below it, and "ap_by_class" has each one's AP.
        max_detections: how many of a picture's best detections of each class count.
        iou_thresholds: up to ten overlaps to average over, in place of COCO's 0.5 to 0.95. There is
            an "ap50" or an "ap75" only if its overlap is among them.
    """

    inputs = Detections("xyxy", None, 100)
    default_name = "detection"
    higher_is_better = True
    value_range = (0, 1)
    box_format: Literal["xyxy", "xywh", "cxcywh"] = setting()
    num_classes: int | None = setting(default=None, least=1, most=2**24)
    max_detections: int = setting(default=100, least=11, most=MAX_BOXES)
    iou_thresholds: float | Sequence[float] | None = setting(default=None)

    def _configure(self) -> None:
        if self.iou_thresholds is None:
            return
        given = np.ravel(self.iou_thresholds).tolist()
        found = {checks.number("each of iou_thresholds", x, least=0.001, most=1) for x in given}
        if not 0 < len(found) == len(given) <= len(THRESHOLDS):
            raise ValueError(f"iou_thresholds must be one to ten different overlaps; got {given}")
        self._arguments["iou_thresholds"] = sorted(found)
        self.iou_thresholds = tuple(sorted(found))
        self.inputs = dataclasses.replace(self.inputs, thresholds=self.iou_thresholds)

    def empty(self) -> KeptRows:
        return KeptRows.empty(_FLAGS.start + len(SIZES))

    def summarize(self, rows: DetectionRows) -> object:
        truth, found, scores = rows.truth, rows.found, rows.scores
        rank, *packed = rows.outcomes
        unranked, counts = xp.full_like(truth.label, -1), truth.has_size & ~rows.is_crowd[None]

        def table(*columns: Array) -> Array:
            return xp.stack([each.astype(np.float32) for each in columns], axis=-1)

        detections = table(
            xp.where(rank < self.max_detections, found.label, -1), *scores, rank, *packed
        )
        boxes = xp.concatenate([detections, table(truth.label, *[unranked] * _RANK, *counts)], 1)
        return KeptRows.of(boxes, rows.weights, present=boxes[..., _LABEL] >= 0)

    def finalize(self, state: KeptRows) -> dict[str, Value]:
        boxes, weights = state.read()
        is_true = boxes[:, _RANK] < 0
        labels, places = np.unique(boxes[is_true, _LABEL], return_inverse=True)
        sizes = boxes[is_true, _FLAGS].T * weights[is_true]
        wanted = np.array([np.bincount(places, each) for each in sizes], np.float64).T
        limits = 1, 10, self.max_detections
        precision = np.zeros((len(labels), len(SIZES), len(THRESHOLDS)))
        recall = np.zeros((len(labels), len(limits), len(SIZES), len(THRESHOLDS)))
        rows = np.flatnonzero(~is_true)
        classes, scores = boxes[:, _LABEL][rows], boxes[:, _SCORE]
        order = best_first(classes, scores[:, 0][rows], lambda at: list(-scores[rows[at], 1:].T))
        rows, classes = rows[order], classes[order]
        ends = (classes.searchsorted(labels, side) for side in ("left", "right"))
        for index, own in enumerate(rows[start:stop] for start, stop in zip(*ends, strict=True)):
            precision[index], recall[index] = _one_class(
                boxes[own], weights[own], wanted[index, :, None], limits
            )

        percents = np.round(np.multiply(self.inputs.thresholds, 100), 4).tolist()
        precision, recall = precision[..., : len(percents)], recall[..., : len(percents)]
        found = {"ap": precision[:, 0]}
        found |= {f"ap{x}": precision[:, 0, percents.index(x)] for x in (50, 75) if x in percents}
        found |= {f"ap_{name}": precision[:, at] for at, name in enumerate(_SIZE_NAMES, 1)}
        found |= {f"ar{limit}": recall[:, at, 0] for at, limit in enumerate(limits)}
        found |= {f"ar_{name}": recall[:, -1, at] for at, name in enumerate(_SIZE_NAMES, 1)}
        means: dict[str, Value] = {k: np.nansum(x) / np.sum(~np.isnan(x)) for k, x in found.items()}
        if self.inputs.num_classes:
            means["ap_by_class"] = by_class = np.full(self.inputs.num_classes, np.nan)
            by_class[labels.astype(np.intp)] = precision[:, 0].mean(axis=1)
        return means

    def _supports(self, state: KeptRows) -> dict[str, Support]:
        boxes, weights = state.read()
        truth = boxes[:, _RANK] < 0
        # Every state must have the same parts, and only the classes' ids are sure to be the same.
        parts = boxes[truth, _LABEL].astype(np.intp) % _MOST_CLASSES_APART
        counts = boxes[truth, _FLAGS].T * weights[truth]
        rows = [np.bincount(parts, each, _MOST_CLASSES_APART) for each in counts]
        whole = ("ap", "ap50", "ap75", "ar1", "ar10", f"ar{self.max_detections}")
        found = {f"/{name}": Support.of_mean(rows[0]) for name in whole}
        for at, size in enumerate(_SIZE_NAMES, 1):
            found |= dict.fromkeys((f"/ap_{size}", f"/ar_{size}"), Support.of_mean(rows[at]))
        by_class = rows[0][np.arange(self.inputs.num_classes or 0) % _MOST_CLASSES_APART]
        return found | {"/ap_by_class": Support.of_each(by_class)}


def _one_class(
    boxes: HostArray, weights: Floats, wanted: Floats, limits: tuple[int, ...]
) -> tuple[Floats, Floats]:
    """The average precision, and the recall within each limit, for each size and threshold.

    Args:
        boxes: the detections, best first.
        weights: theirs.
        wanted: the weight of the true boxes of each size, as a column.
        limits: how many of a picture's detections count.
    """
    columns = np.ascontiguousarray(boxes.T)
    flags, scores = columns[_FLAGS].astype(np.int32), columns[_SCORE]
    # Most detections fare alike at all thresholds, and are summed once for all of them.
    is_miss = flags == _ALWAYS_COUNTS
    varied = np.flatnonzero(np.any((flags != 0) & ~is_miss, axis=0))
    is_miss[:, varied] = False
    at_hits = np.flatnonzero(np.any(flags & ~_ALWAYS_COUNTS, axis=0))
    hits, counts = (
        (flags.take(at, axis=1)[:, None] & bits[:, None] != 0) * weights[at]
        for at, bits in zip((at_hits, varied), BITS.reshape(2, -1), strict=True)
    )

    # Only a hit can raise the precision, so the curve is read at the end of each tie that has one.
    ends = np.flatnonzero(np.append(np.any(scores[:, 1:] != scores[:, :-1], axis=0), True))
    points = ends[ends.searchsorted(at_hits)]
    found = hits.cumsum(axis=2).take(at_hits.searchsorted(points, "right") - 1, axis=2)
    counted = counts.cumsum(axis=2).take(varied.searchsorted(points, "right") - 1, axis=2)
    counted += (is_miss * weights).cumsum(axis=1)[:, None, points]
    precision = np.zeros((*hits.shape[:2], len(points) + 1))
    np.divide(found, counted, out=precision[..., :-1], where=found > 0)
    best_from_here = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
    reached = [[x.searchsorted(_RECALLS) for x in size] for size in found / wanted[..., None]]
    average = np.take_along_axis(best_from_here, np.array(reached), axis=2).mean(axis=2)

    recall = hits @ (columns[_RANK, at_hits, None] < limits) / wanted[..., None]
    return np.where(wanted > 0, average, np.nan), recall.transpose(2, 0, 1)

"""Detections and annotations in COCO's JSON, read as pycocotools reads them."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from metrix._cli.output import InputError
from metrix._cli.tables.table import Predictions
from metrix._core.base import EvalMetric
from metrix._data.batch import Batch
from metrix._scoring.saved.predictions import batch_of

_PICTURES_AT_ONCE = 256

T = TypeVar("T")


class _Entry(msgspec.Struct):
    id: int | str


class _Box(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]


class _Annotation(_Box):
    area: float = float("nan")
    iscrowd: int = 0


class _Detection(_Box):
    score: float


class _Annotations(msgspec.Struct):
    images: list[_Entry]
    annotations: list[_Annotation]


def open_results(paths: Sequence[Path], labels: Path, metrics: Sequence[EvalMetric]) -> Predictions:
    truth = _read(labels, _Annotations)
    pictures: list[Any] = sorted({each.id for each in truth.images})
    columns = [_by_picture(labels, pictures, truth.annotations, iscrowd="iscrowd", area="area")]
    for path in paths:
        # pycocotools orders equal scores by picture, and then as the file has them.
        found = sorted(_read(path, list[_Detection]), key=lambda x: (-x.score, x.image_id))
        for place, each in enumerate(found):
            each.score = len(found) - place
        columns.append(_by_picture(path, pictures, found, scores="score"))

    def read() -> Iterator[Batch]:
        for start in range(0, len(pictures), _PICTURES_AT_ONCE):
            boxes, *detections = (x[start : start + _PICTURES_AT_ONCE] for x in columns)
            yield batch_of(detections, boxes)

    return Predictions(list(map(str, paths)), metrics, read, f"annotated in {labels}")


def _by_picture(
    path: Path, pictures: Sequence[Any], boxes: Sequence[_Box], **keys: str
) -> np.ndarray:
    """A dict of arrays for each picture. `keys` give COCO's names for further ones of them."""
    own = collections.defaultdict(list)
    for box in boxes:
        own[box.image_id].append(box)
    if unknown := own.keys() - set(pictures):
        raise InputError(
            f"{path} has the picture {unknown.pop()!r}, which the annotations don't list"
        )
    names = {"boxes": "bbox", "labels": "category_id", **keys}
    each = (
        {name: np.array([getattr(x, key) for x in own[at]]) for name, key in names.items()}
        for at in pictures
    )
    return np.fromiter(each, object, len(pictures))


def _read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not in COCO's format for boxes: {error}") from None

"""A detector's inputs: each picture's true boxes and its detections, as padded tables."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._engine.convert import as_array
from metrix._engine.placement import call
from metrix._kernels import limbs
from metrix._kernels.matching import Boxes
from metrix._util.typing import AnyArray, ArrayLike, HostArray
from metrix.inputs._base import Encoder, Inputs, Rows, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout

MAX_BOXES = 2**12
_FEWEST_SLOTS = 32
_NO_BOX = -1
# A detection's six columns are followed by what a float32 rounds off its score, in three parts.
SCORE_PARTS = 4


class _Side(NamedTuple):
    """The keys of the columns that follow a box's four, and the defaults of the optional ones."""

    name: str
    keys: tuple[str, ...]
    defaults: Mapping[str, float]

    @property
    def width(self) -> int:
        return 4 + len(self.keys)

    @property
    def table_width(self) -> int:
        return self.width + (SCORE_PARTS - 1) * ("scores" in self.keys)

    @property
    def class_column(self) -> int:
        return 4 + self.keys.index("labels")


_TRUTH = _Side("the true boxes", ("labels", "iscrowd", "area"), {"iscrowd": 0, "area": np.nan})
_FOUND = _Side("the detections", ("scores", "labels"), {})


@dataclasses.dataclass(frozen=True)
class Detections(Inputs):
    """Each picture is a row. See `DetectionAP` for the forms that its boxes may have."""

    box_format: str
    num_classes: int | None

    @property
    def encoder(self) -> Encoder:
        return _encode

    def layout(self, arrays: Arrays) -> Layout:
        truth, found = arrays.labels.shape[0], arrays.preds.shape[0]
        if truth != found:
            raise ValueError(
                f"there are true boxes for {truth} pictures, and detections for {found}; pass an "
                "entry for each picture, with empty arrays if it has no boxes"
            )
        return Layout((truth,), (1, 2), (1, 2))

    def rows(self, batch: TracedBatch, layout: Layout) -> "DetectionRows":
        return DetectionRows(batch, layout, self)

    def explain(self, cause: Cause) -> str:
        if cause not in (Cause.BAD_LABEL, Cause.BAD_PREDICTION):
            return cause.explanation
        what = "a true box" if cause is Cause.BAD_LABEL else "a detection"
        return (
            f"{what} of a negative or infinite size, or of a class that is out of range or not "
            f'whole; check that the boxes are in box_format="{self.box_format}", and give padding '
            "the class -1"
        )


class DetectionRows(Rows):
    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Detections) -> None:
        super().__init__(batch, layout)
        self._inputs = inputs

    @functools.cached_property
    def truth(self) -> Boxes:
        table = self._batch.arrays.labels
        boxes, area = self._boxes(table, _TRUTH), table[..., 6]
        return boxes._replace(size=jnp.where(jnp.isnan(area), boxes.area, area))

    @property
    def is_crowd(self) -> Array:
        return jnp.not_equal(self._batch.arrays.labels[..., 5], 0)

    @functools.cached_property
    def found(self) -> Boxes:
        return self._boxes(self._batch.arrays.preds, _FOUND)

    @property
    def scores(self) -> tuple[Array, ...]:
        """Each score as a float32, and then the parts that break its ties."""
        table = self._batch.arrays.preds
        return table[..., 4], *jnp.unstack(table[..., _FOUND.width :], axis=-1)

    def _boxes(self, table: Array, side: _Side) -> Boxes:
        x, y, third, fourth = (table[..., column] for column in range(4))
        width, height = (
            (third - x, fourth - y) if self._inputs.box_format == "xyxy" else (third, fourth)
        )
        if self._inputs.box_format == "cxcywh":
            x, y = x - width / 2, y - height / 2
        return Boxes(x, y, width, height, table[..., side.class_column], width * height)

    def faults(self) -> dict[Cause, Array]:
        def any_box(boxes: Boxes, flags: Array) -> Array:
            return jnp.any((boxes.label != _NO_BOX) & flags, axis=1)

        def is_bad(boxes: Boxes) -> Array:
            is_class = (boxes.label >= 0) & (boxes.label < (self._inputs.num_classes or 2**24))
            has_size = (jnp.minimum(boxes.width, boxes.height) >= 0) & (boxes.size >= 0)
            is_finite = jnp.isfinite(boxes.x + boxes.y + boxes.area)
            return any_box(boxes, ~(is_class & (boxes.label % 1 == 0) & has_size & is_finite))

        return {
            Cause.BAD_LABEL: is_bad(self.truth),
            Cause.NAN_PREDICTION: any_box(
                self.found, jnp.isnan(self._batch.arrays.preds).any(axis=2)
            ),
            Cause.BAD_PREDICTION: is_bad(self.found),
        }


def _encode(truth: ArrayLike, found: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    return call(_batch, truth, _TRUTH), call(_batch, found, _FOUND)


def _batch(given: ArrayLike, side: _Side) -> ArrayLike:
    """A table shaped `(pictures, boxes, columns)`, or for a list of batches, a list of them."""
    if not (isinstance(given, list | tuple) or getattr(given, "dtype", None) is np.dtype(object)):
        table = _table(given, side, 3)
        return (
            _padded(table, side) if isinstance(table, np.ndarray) or not table.shape[1] else table
        )
    first = next(iter(given), None)
    first = first.get("boxes") if isinstance(first, Mapping) else first
    if getattr(first, "ndim", 0) == 3 or getattr(first, "dtype", None) is np.dtype(object):
        return [_batch(each, side) for each in given]
    return _padded([np.asarray(_table(picture, side, 2)) for picture in given], side)


def _table(given: ArrayLike, side: _Side, ndim: int) -> AnyArray:
    """One picture's boxes or a batch's, with all of their columns, in float32."""
    if isinstance(given, Mapping):
        columns = _named_columns(given, side, ndim)
    else:
        widths = range(side.width - len(side.defaults), side.width + 1)
        columns = [_shaped(given, side.name, ndim, widths)]
        missing = side.keys[columns[0].shape[-1] - 4 :]
        columns += [np.full((*columns[0].shape[:-1], 1), side.defaults[key]) for key in missing]
    if (count := columns[0].shape[-2]) > MAX_BOXES:
        raise ValueError(
            f"{side.name} of a picture are {count:,}, and the limit is {MAX_BOXES:,}; keep the best"
        )
    if side is _FOUND:
        columns += _rounded_off(columns[1] if columns[1:] else columns[0][..., 4:5])
    with np.errstate(over="ignore"):
        columns = [x.astype(np.float32) for x in columns]
    return limbs.namespace(*columns).concatenate(columns, axis=-1)


def _rounded_off(scores: AnyArray) -> list[AnyArray]:
    """How many float64 lie between each score and its float32, as three digits in base 2**21."""
    xp = limbs.namespace(scores)
    if scores.dtype.itemsize < 8:
        return [xp.zeros_like(scores)] * (SCORE_PARTS - 1)
    with np.errstate(over="ignore"):
        both = scores.astype(np.float64), scores.astype(np.float32).astype(np.float64)
    own, rounded = (abs(x).view(np.int64) for x in both)
    steps = xp.where(scores < 0, rounded - own, own - rounded)
    return [steps >> 42, steps >> 21 & 2**21 - 1, steps & 2**21 - 1]


def _named_columns(given: Mapping[str, ArrayLike], side: _Side, ndim: int) -> list[AnyArray]:
    if missing := [key for key in ("boxes", *side.keys) if key not in {**side.defaults, **given}]:
        raise ValueError(f"{side.name} have no {missing[0]!r}, but only {list(given)}; add it")
    boxes = _shaped(given["boxes"], f"{side.name}' 'boxes'", ndim, [4])

    def column(key: str) -> AnyArray:
        if key not in given:
            return np.full(boxes.shape[:-1], side.defaults[key])
        values = as_array(given[key], f"{side.name}' {key!r}")
        if values.shape != boxes.shape[:-1]:
            raise ValueError(
                f"{side.name} have 'boxes' of shape {boxes.shape}, so {key!r} must have the shape "
                f"{boxes.shape[:-1]}, not {values.shape}"
            )
        return values

    columns = {key: column(key) for key in side.keys}
    if "mask" in given:
        mask, labels = column("mask"), columns["labels"].astype(np.float32)
        columns["labels"] = limbs.namespace(mask, labels).where(mask != 0, labels, _NO_BOX)
    return [boxes, *(each[..., None] for each in columns.values())]


def _shaped(given: ArrayLike, name: str, ndim: int, widths: Sequence[int]) -> AnyArray:
    array = as_array([] if given is None else given, name)
    if array.shape == (0,) and ndim == 2:
        return array.reshape(0, widths[0])
    if array.ndim != ndim or array.shape[-1] not in widths:
        wanted = f"({'pictures, ' * (ndim - 2)}boxes, {' or '.join(map(str, widths))})"
        raise ValueError(
            f"{name} have shape {array.shape}, not {wanted}; pass a list with an entry for each "
            "picture, even if there is only one"
        )
    return array


def _padded(pictures: Sequence[HostArray] | HostArray, side: _Side) -> HostArray:
    """Padding to a power of two keeps the number of compiled programs small."""
    most = max((len(each) for each in pictures), default=0)
    slots = max(_FEWEST_SLOTS, 1 << (most - 1).bit_length())
    table = np.full((len(pictures), slots, side.table_width), _NO_BOX, np.float32)
    for row, picture in zip(table, pictures, strict=True):
        row[: len(picture)] = picture
    return table

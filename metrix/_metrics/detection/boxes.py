"""A detector's inputs: each picture's true boxes and its detections, as padded tables."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from metrix._engine.convert import as_array
from metrix._engine.placement import call
from metrix._kernels import matching, order
from metrix._kernels.matching import Boxes
from metrix._metrics.detection import host_matching
from metrix._util.arrays import is_on_host, xp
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
_IS_CROWD, _AREA = 5, 6
_SCORE_COLUMNS = [4, *range(_FOUND.width, _FOUND.table_width)]
_compiled_match = jax.jit(matching.match, static_argnums=(4, 5))


@dataclasses.dataclass(frozen=True)
class Detections(Inputs):
    """Each picture is a row. See `DetectionAP` for the forms that its boxes may have."""

    box_format: str
    num_classes: int | None
    max_detections: int
    thresholds: tuple[float, ...] = tuple(matching.THRESHOLDS.tolist())

    @property
    def encoder(self) -> Encoder:
        return self._encode

    def _encode(self, truth: ArrayLike, found: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        truth, found = call(_batch, truth, _TRUTH), call(_batch, found, _FOUND)
        return truth, self._matched_if_on_host(truth, found)

    def _matched_if_on_host(self, truth: ArrayLike, found: ArrayLike) -> ArrayLike:
        """The detections, which get further columns for their outcomes if NumPy can match them."""
        if type(truth) is not type(found) or len(truth) != len(found):
            return found
        if isinstance(found, list):
            return list(map(self._matched_if_on_host, truth, found))
        num_pairs = truth.shape[1] * found.shape[1]
        if not isinstance(found, np.ndarray) or num_pairs > host_matching.MAX_PAIRS:
            return found
        with np.errstate(all="ignore"):  # The row filter sets pictures with bad boxes aside.
            outcomes = host_matching.match(
                _boxes(truth, _TRUTH, self.box_format),
                truth[..., _IS_CROWD] != 0,
                _boxes(found, _FOUND, self.box_format),
                found[..., _SCORE_COLUMNS],
                self.max_detections,
                matching.cuts_for(self.thresholds),
            )
        return np.concatenate([found, outcomes], axis=-1)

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
        return _boxes(self._batch.arrays.labels, _TRUTH, self._inputs.box_format)

    @property
    def is_crowd(self) -> Array:
        is_crowd: Array = self._batch.arrays.labels[..., _IS_CROWD] != 0
        return is_crowd

    @functools.cached_property
    def found(self) -> Boxes:
        return _boxes(self._batch.arrays.preds, _FOUND, self._inputs.box_format)

    @property
    def scores(self) -> tuple[Array, ...]:
        """Each score as a float32, and then the parts that break its ties."""
        return tuple(self._batch.arrays.preds[..., column] for column in _SCORE_COLUMNS)

    @property
    def outcomes(self) -> tuple[Array, ...]:
        """What `matching.match` gives, unless the encoder has worked that out already."""
        table = self._batch.arrays.preds
        if matched := range(_FOUND.table_width, table.shape[-1]):
            return tuple(table[..., column] for column in matched)
        keys = tuple(map(order.key, self.scores))
        limits = self._inputs.max_detections, self._inputs.thresholds
        boxes = self.truth, self.is_crowd, self.found, keys
        if is_on_host(table):  # These pictures have too many pairs of boxes for NumPy.
            return tuple(jax.device_get(call(_compiled_match, *boxes, *limits)))
        return matching.match(*boxes, *limits)

    def faults(self) -> dict[Cause, Array]:
        def any_box(boxes: Boxes, flags: Array) -> Array:
            return xp.any((boxes.label != _NO_BOX) & flags, axis=1)

        def is_bad(boxes: Boxes) -> Array:
            is_class = (boxes.label >= 0) & (boxes.label < (self._inputs.num_classes or 2**24))
            has_size = (xp.minimum(boxes.width, boxes.height) >= 0) & (boxes.size >= 0)
            is_finite = xp.isfinite(boxes.x + boxes.y + boxes.area)
            return any_box(boxes, ~(is_class & (boxes.label % 1 == 0) & has_size & is_finite))

        return {
            Cause.BAD_LABEL: is_bad(self.truth),
            Cause.NAN_PREDICTION: any_box(
                self.found, xp.isnan(self._batch.arrays.preds).any(axis=2)
            ),
            Cause.BAD_PREDICTION: is_bad(self.found),
        }


def _boxes(table: AnyArray, side: _Side, box_format: str) -> Boxes:
    x, y, third, fourth = (table[..., column] for column in range(4))
    width, height = (third - x, fourth - y) if box_format == "xyxy" else (third, fourth)
    if box_format == "cxcywh":
        x, y = x - width / 2, y - height / 2
    size = width * height
    if side is _TRUTH:
        size = xp.where(xp.isnan(table[..., _AREA]), size, table[..., _AREA])
    return Boxes(x, y, width, height, table[..., side.class_column], size)


def _batch(given: ArrayLike, side: _Side) -> ArrayLike:
    """A table shaped `(pictures, boxes, columns)`, or for a list of batches, a list of them."""
    if not (isinstance(given, list | tuple) or getattr(given, "dtype", None) is np.dtype(object)):
        table = _table(given, side, 3)
        _check_count(table.shape[1], side)
        if table.shape[1] and not isinstance(table, np.ndarray):
            return table
        rows = np.asarray(table).reshape(-1, side.table_width)
        return _padded(rows, [table.shape[1]] * len(table), side)
    first = next(iter(given), None)
    first = first.get("boxes") if isinstance(first, Mapping) else first
    if getattr(first, "ndim", 0) == 3 or getattr(first, "dtype", None) is np.dtype(object):
        return [_batch(each, side) for each in given]
    if joined := _joined(given, side):
        return _padded(_table(joined[0], side, 2), joined[1], side)
    tables = [np.asarray(_table(picture, side, 2)) for picture in given]
    rows = np.concatenate([np.empty((0, side.table_width), np.float32), *tables])
    return _padded(rows, list(map(len, tables)), side)


def _joined(pictures: Sequence[ArrayLike], side: _Side) -> tuple[ArrayLike, list[int]] | None:
    """Dicts that are all alike as one, which is quicker to convert, and their counts of boxes."""
    if not all(isinstance(each, Mapping) and "boxes" in each for each in pictures):
        return None
    joined, counts = {}, list[int]()
    for key in ("boxes", *side.keys, "mask"):
        given, name = [each[key] for each in pictures if key in each], f"{side.name}' {key!r}"
        if not given:
            continue
        arrays = [x if type(x) is np.ndarray else np.asarray(as_array(x, name)) for x in given]
        counts = counts or [x.size // 4 for x in arrays]
        shapes = [(count, 4) if key == "boxes" else (count,) for count in counts]
        if [x.shape for x in arrays] != shapes or len({x.dtype for x in arrays}) > 1:
            return None
        joined[key] = np.concatenate(arrays)
    return (joined, counts) if {"boxes", *side.keys} <= {*joined, *side.defaults} else None


def _table(given: ArrayLike, side: _Side, ndim: int) -> AnyArray:
    """One picture's boxes or a batch's, with all of their columns, in float32."""
    if isinstance(given, Mapping):
        columns = _named_columns(given, side, ndim)
    else:
        widths = range(side.width - len(side.defaults), side.width + 1)
        columns = [_shaped(given, side.name, ndim, widths)]
        missing = side.keys[columns[0].shape[-1] - 4 :]
        columns += [np.full((*columns[0].shape[:-1], 1), side.defaults[key]) for key in missing]
    if side is _FOUND:
        columns += _rounded_off(columns[1] if columns[1:] else columns[0][..., 4:5])
    with np.errstate(over="ignore"):
        columns = [x.astype(np.float32) for x in columns]
    return xp.concatenate(columns, axis=-1)


def _rounded_off(scores: AnyArray) -> list[AnyArray]:
    """How many float64 lie between each score and its float32, as three digits in base 2**21."""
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
        if np.shape(values) != boxes.shape[:-1]:
            raise ValueError(
                f"{side.name} have 'boxes' of shape {boxes.shape}, so {key!r} must have the shape "
                f"{boxes.shape[:-1]}, not {np.shape(values)}"
            )
        return values

    columns = {key: column(key) for key in side.keys}
    if "mask" in given:
        mask, labels = column("mask"), columns["labels"].astype(np.float32)
        columns["labels"] = xp.where(mask != 0, labels, _NO_BOX)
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


def _check_count(count: int, side: _Side) -> None:
    if count > MAX_BOXES:
        raise ValueError(
            f"{side.name} of a picture are {count:,}, and the limit is {MAX_BOXES:,}; keep the best"
        )


def _padded(rows: HostArray, counts: Sequence[int], side: _Side) -> HostArray:
    """Padding to a power of two keeps the number of compiled programs small."""
    _check_count(most := max(counts, default=0), side)
    slots = max(_FEWEST_SLOTS, 1 << (most - 1).bit_length())
    table = np.full((len(counts), slots, side.table_width), _NO_BOX, np.float32)
    for padded, end, count in zip(table, itertools.accumulate(counts), counts, strict=True):
        padded[:count] = rows[end - count : end]
    return table

"""Hypothesis strategies. A batch is `(labels, preds)`: NumPy arrays with one row or more.

Numbers lie on a coarse grid, so that ties are common and counter-examples are easy to read.
"""

import itertools
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.typing import DTypeLike, NDArray

from metrix._core.base import EvalMetric, leaves
from metrix._metrics.audio import Waveforms
from metrix._metrics.detection.boxes import Detections
from metrix._metrics.image.frechet import Features
from metrix._metrics.text.sampling import Attempts
from metrix._metrics.text.spans import Tags
from metrix._util import checks
from metrix._util.typing import HostArray, Shape
from metrix.inputs import Classes, Pairs, Values
from metrix.inputs._bounded import BoundedPairs
from metrix.inputs._distributions import Distributions
from metrix.inputs._maps import Maps
from metrix.inputs._pictures import Pictures
from metrix.inputs._queries import Queries
from metrix.inputs._samples import Samples
from metrix.inputs._texts import Texts

Batches: TypeAlias = st.SearchStrategy[tuple[HostArray | None, HostArray]]
_Rows: TypeAlias = st.SearchStrategy[float | str | HostArray]

_EIGHTHS = st.integers(-64, 64).map(lambda n: n / 8)
_SHARES = st.integers(0, 16).map(lambda n: n / 16)


def class_batches(
    num_classes: int = 3,
    *,
    preds: Literal["probabilities", "logits", "ids"] = "probabilities",
    max_rows: int = 16,
) -> Batches:
    """Make batches of class labels, with a score for each class or a predicted class id.

    Args:
        num_classes: how many classes there are.
        preds: whether predictions are "probabilities", "logits" or class "ids".
        max_rows: the most rows that a batch has.

    Returns:
        A strategy for `(labels, preds)`.

    Raises:
        TypeError: if `num_classes` is not a whole number.
        ValueError: if `num_classes` is below 1, or `preds` is none of the choices.

    Example:
        >>> from hypothesis import find, settings
        >>> first = settings(phases=["generate"])
        >>> labels, preds = find(class_batches(4), bool, settings=first)
        >>> labels.shape, preds.shape
        ((1,), (1, 4))
    """
    ids = st.integers(0, checks.whole("num_classes", num_classes, least=1) - 1)
    rows: dict[str, _Rows] = {
        "probabilities": _distributions(num_classes),
        "logits": _vectors(_EIGHTHS, num_classes),
        "ids": ids,
    }
    return _batches(ids, rows[checks.choice("preds", preds, rows)], max_rows)


def regression_batches(shape: Shape = (), *, max_rows: int = 16) -> Batches:
    """Make batches of labels and predictions that are multiples of 1/8 from -8 to 8.

    Args:
        shape: the shape of one row, so that both arrays have the shape `(rows, *shape)`.
        max_rows: the most rows that a batch has.

    Returns:
        A strategy for `(labels, preds)`.

    Example:
        >>> from hypothesis import find, settings
        >>> first = settings(phases=["generate"])
        >>> labels, preds = find(regression_batches((2,)), bool, settings=first)
        >>> labels.shape, preds.shape
        ((1, 2), (1, 2))
    """
    row = _vectors(_EIGHTHS, shape)
    return _batches(row, row, max_rows)


def value_batches(*, max_rows: int = 16) -> Batches:
    """Make batches of plain values, for a metric that reads no labels.

    Args:
        max_rows: the most rows that a batch has.

    Returns:
        A strategy for `(None, values)`, with one value for each row.

    Example:
        >>> from hypothesis import find, settings
        >>> first = settings(phases=["generate"])
        >>> find(value_batches(), bool, settings=first)
        (None, array([0.], dtype=float32))
    """
    return regression_batches(max_rows=max_rows).map(lambda batch: (None, batch[1]))


def batches_for(metric: EvalMetric, *, max_rows: int = 16) -> Batches:
    """Make batches that suit a metric's `inputs`, or pairs of numbers if it has none.

    Args:
        metric: a metric or a composite.
        max_rows: the most rows that a batch has.

    Returns:
        A strategy for `(labels, preds)`.

    Raises:
        TypeError: if `metric` is not a metric.

    Example:
        >>> import metrix
        >>> from hypothesis import find, settings
        >>> first = settings(phases=["generate"])
        >>> labels, preds = find(batches_for(metrix.F1(num_classes=5)), bool, settings=first)
        >>> preds.shape
        (1, 5)
    """
    every = [getattr(member, "inputs", None) for member in leaves(metric)]
    if classes := [each for each in every if isinstance(each, Classes)]:
        return _class_batches_for(classes, max_rows)
    for each in every:
        if (rows := _rows_of_family(each)) is not None:
            return _batches(*rows, max_rows)
    if every and all(isinstance(each, Values) for each in every):
        has_labels = any(getattr(m, "ignore_label", None) is not None for m in leaves(metric))
        return (regression_batches if has_labels else value_batches)(max_rows=max_rows)
    sizes = [i._length or 3 for i in every if isinstance(i, Pairs) and i.axis is not None]
    return regression_batches(tuple(sizes[:1]), max_rows=max_rows)


def masks(rows: int) -> st.SearchStrategy[NDArray[np.bool_]]:
    """Make masks, which are False for the rows to leave out.

    Args:
        rows: how many rows the batch has.

    Returns:
        A strategy for an array with one boolean for each row.

    Example:
        >>> from hypothesis import find
        >>> find(masks(2), lambda mask: not mask.any()).tolist()
        [False, False]
    """
    return _vectors(st.booleans().map(lambda drops: not drops), rows, bool)


def weights(rows: int, *, whole: bool = False) -> st.SearchStrategy[HostArray]:
    """Make weights from 0 to 4.

    Args:
        rows: how many rows the batch has.
        whole: whether the weights are whole numbers. Otherwise they are multiples of 1/8.

    Returns:
        A strategy for an array with one weight for each row.

    Example:
        >>> from hypothesis import find
        >>> find(weights(2, whole=True), lambda weight: True).tolist()
        [1, 1]
    """
    if whole:
        return _vectors(st.sampled_from([1, 2, 0, 3, 4]), rows, np.int32)
    return _vectors(st.integers(0, 32).map(lambda n: n / 8), rows)


def splits(rows: int) -> st.SearchStrategy[list[NDArray[np.intp]]]:
    """Make ways to shuffle a batch and cut it into up to four parts, none of them empty.

    Args:
        rows: how many rows the batch has.

    Returns:
        A strategy for a list with the row numbers of each part.

    Example:
        >>> from hypothesis import find
        >>> [part.tolist() for part in find(splits(2), lambda parts: len(parts) == 2)]
        [[0], [1]]
    """

    def cut(order: list[int], cuts: set[int]) -> list[NDArray[np.intp]]:
        ends = itertools.pairwise(sorted({0, *cuts, rows}))
        return [np.array(order[start:stop], np.intp) for start, stop in ends]

    return st.builds(cut, st.permutations(range(rows)), st.sets(st.integers(0, rows), max_size=3))


def _rows_of_family(inputs: object) -> tuple[_Rows, _Rows] | None:
    """A label and a prediction for the inputs that are neither classes nor any numbers."""
    match inputs:
        case Queries():
            return _vectors(st.integers(0, 2), 5), _vectors(_SHARES, 5)
        case Attempts(k=k):
            return st.just(0), _vectors(st.integers(0, 1), k + 2)
        case Samples():
            return st.integers(0, 2), _vectors(st.integers(0, 2), 5)
        case Distributions(from_logits=from_logits):
            scores = _vectors(_EIGHTHS, 3) if from_logits else _distributions(3)
            return scores, scores
        case Waveforms():
            return _vectors(_EIGHTHS.map(lambda x: x or 1), 4), _vectors(_EIGHTHS, 4)
        case Tags():
            tag = st.sampled_from(["O", "B-PER", "I-PER", "I-LOC"])
            tags = st.tuples(tag, tag, tag).map(np.array)
            return tags, tags
        case Texts():
            words = st.lists(st.sampled_from(["a", "cat", "sat", "猫"]), max_size=6).map(" ".join)
            return words, words
        case Pictures(channel_axis=axis, min_size=size, data_range=scale):
            shape = (size, size + 1) if axis is None else (size, size + 1, 2)
            picture = _vectors(
                _SHARES.map(lambda x: x * scale), shape[::-1] if axis in (1, -3) else shape
            )
            return picture, picture
        case Features(num_features=size):
            return _vectors(_EIGHTHS, size), _vectors(_EIGHTHS, size)
        case Detections(num_classes=count):
            # These boxes have a size in every format.
            box = [st.sampled_from([0, 8])] * 2 + [st.sampled_from([32, 40, 128])] * 2
            label = st.integers(-1, min(count or 2, 2) - 1)
            truth, found = st.tuples(*box, label), st.tuples(*box, _SHARES, label)
            tables = [st.tuples(box, box, box).map(np.array) for box in (truth, found)]
            return tables[0], tables[1]
        case BoundedPairs(_length=length, pred_bounds=(least, _)):
            shares = _vectors(_SHARES.map(lambda x: x or 1) if least > 0 else _SHARES, length or ())
            return shares, shares
    return None


def _class_batches_for(readers: list[Classes], max_rows: int) -> Batches:
    first = readers[0]
    has_threshold = any(each.threshold is not None for each in readers)
    count = next((e.num_classes for e in readers if e.num_classes), 2 if has_threshold else 3)
    from_logits = any(each.from_logits for each in readers)
    labels: _Rows = st.integers(0, count - 1)
    preds: _Rows = _vectors(_EIGHTHS, count) if from_logits else _distributions(count)
    if first.multilabel:
        labels = _vectors(st.integers(0, 1), count, np.int32)
        takes_scores = has_threshold or "scores" in first.uses
        preds = _vectors(_EIGHTHS if from_logits else _SHARES, count) if takes_scores else labels
    elif first.one_hot:
        labels = labels.map(lambda label: (np.arange(count) == label).astype(np.int32))
    elif first.soft_labels:
        labels = _distributions(count)
    elif all(each.threshold is not None for each in readers):
        preds = _EIGHTHS if from_logits else _SHARES
    if any(isinstance(each, Maps) for each in readers):
        labels, preds = (st.tuples(x, x, x, x).map(np.array) for x in (labels, preds))
    return _batches(labels, preds, max_rows)


def _vectors(
    elements: st.SearchStrategy[float], shape: int | Shape, dtype: DTypeLike = np.float32
) -> st.SearchStrategy[HostArray]:
    return arrays(
        dtype, shape, elements=elements, fill=st.nothing() if np.prod(shape) < 64 else None
    )


def _distributions(count: int) -> st.SearchStrategy[HostArray]:
    return _vectors(st.integers(1, 8), count).map(lambda odds: odds / odds.sum())


def _batches(label: _Rows, pred: _Rows, max_rows: int) -> Batches:
    def stack(column: Sequence[float | str | HostArray]) -> HostArray:
        array = np.array(column)
        return array.astype({"f": np.float32, "U": np.str_}.get(array.dtype.kind, np.int32))

    rows = st.lists(st.tuples(label, pred), min_size=1, max_size=max_rows)
    return rows.map(lambda drawn: (stack([y for y, _ in drawn]), stack([p for _, p in drawn])))

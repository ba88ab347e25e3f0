"""Feeds a metric whose `update` is plain Python, and may know nothing of masks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metrix._core.base import EvalMetric
from metrix._core.convert import as_array, is_array_list, pair_up
from metrix.inputs._layout import squeezed


def prepare(metric: EvalMetric, *fields: Any) -> Callable[[], None]:
    """The call of `metric.update` for these labels, predictions, mask, weights and group ids."""
    labels, preds = fields[:2]
    extras = zip(("mask", "weight", "group"), fields[2:], strict=True)
    given = {name: value for name, value in extras if value is not None}
    unknown = {name for name in given if not takes(type(metric).update, name)}
    if "weight" in unknown:
        raise TypeError(f"{metric.name} cannot be weighted: its update() takes no weight=")
    if "mask" in unknown:
        kept = [unmasked(*batch[:3]) for batch in pair_up(*fields)]
        labels, preds = map(list, zip(*kept, strict=True)) if is_array_list(preds) else kept[0]
    known = {name: value for name, value in given.items() if name not in unknown}
    return functools.partial(metric.update, labels, preds, **known)


def unmasked(labels: Any, preds: Any, mask: Any) -> tuple[Any, Any]:
    """NumPy labels and predictions of only the rows that `mask` keeps, along one leading axis."""
    arrays = [None if x is None else np.asarray(as_array(x, "a batch")) for x in (labels, preds)]
    if mask is None:
        return arrays[0], arrays[1]
    keep = as_keep(mask)
    shapes = [array.shape for array in arrays if array is not None]
    rows = shapes[0][: keep.ndim]
    if not covers(keep.shape, rows) or shapes[-1][: keep.ndim] != rows:
        raise ValueError(f"a mask of shape {np.shape(mask)} is no leading part of each of {shapes}")
    labels, preds = (None if x is None else x[np.broadcast_to(keep, rows)] for x in arrays)
    return labels, preds


def as_keep(mask: Any) -> NDArray[np.bool_]:
    """A mask as booleans on the host, with an axis at least and no trailing ones."""
    keep = np.asarray(as_array(mask, "mask"), bool)
    return keep.reshape(squeezed(keep.shape) or (1,))


def covers(mask: tuple[int, ...], rows: tuple[int, ...]) -> bool:
    """Whether a mask of this shape has each of the rows' axes, or a one in its place."""
    return len(mask) == len(rows) and all(a in (1, b) for a, b in zip(mask, rows, strict=True))


@functools.cache
def takes(update: Callable[..., None], keyword: str) -> bool:
    parameters = inspect.signature(update).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

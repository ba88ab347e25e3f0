"""Feeds a metric whose `update` is plain Python, and may know nothing of masks."""

import functools
import inspect
from collections.abc import Callable

import numpy as np

from metrix._core.base import EvalMetric
from metrix._engine.convert import (
    FIELDS,
    as_array,
    by_example,
    holds_numbers,
    is_array_list,
    pair_up,
)
from metrix._util.typing import ArrayLike, HostArray
from metrix.inputs._layout import broadcast_to_rows, fits_rows, squeezed


def prepare(metric: EvalMetric, *fields: ArrayLike) -> Callable[[], None]:
    """The call of `metric.update` for these labels, predictions, mask, weights and ids."""
    given = {name: x for name, x in zip(FIELDS[2:], fields[2:], strict=False) if x is not None}
    keywords = {name: x for name, x in given.items() if takes(type(metric).update, name)}
    if not metric._reads_groups:  # They are meant for another member.
        keywords.pop("group", None)
    if not metric._reads_clusters:
        keywords.pop("cluster", None)
    if "weight" in given and "weight" not in keywords:
        raise TypeError(f"{metric.name} cannot be weighted: its update() takes no weight=")
    labels, preds = fields[:2]
    # An `update` that takes `**kwargs` may well drop a mask unread, unless it hands them on to a
    # compiled metric's. So its rows are left out for it.
    heeds_mask = "mask" in keywords and (
        "mask" in _parameters(type(metric).update)
        or "weight" in keywords
        or metric._base is not EvalMetric
    )
    if "mask" in given and not heeds_mask:
        kept = [unmasked(*batch[:3]) for batch in pair_up(fields)]
        labels, preds = map(list, zip(*kept, strict=True)) if is_array_list(preds) else kept[0]
        keywords.pop("mask", None)
    return functools.partial(metric.update, labels, preds, **keywords)


def unmasked(
    labels: ArrayLike, preds: ArrayLike, mask: ArrayLike
) -> tuple[HostArray | None, HostArray]:
    """NumPy labels and predictions of only the rows that `mask` keeps, along one leading axis."""
    labels, preds = (
        np.asarray(as_array(x, "a batch")) if x is not None and holds_numbers(x) else x
        for x in map(by_example, (labels, preds))
    )
    if mask is None:
        return labels, preds
    keep = np.asarray(as_array(mask, "mask"), bool)
    shapes = [array.shape for array in (labels, preds) if array is not None]
    rows = shapes[0][: len(squeezed(keep.shape)) or 1]
    if not (rows and fits_rows(keep.shape, rows) and shapes[-1][: len(rows)] == rows):
        raise ValueError(f"a mask of shape {keep.shape} is no leading part of each of {shapes}")
    keep = broadcast_to_rows(keep, rows)
    return None if labels is None else labels[keep], preds[keep]


def takes(update: Callable[..., None], keyword: str) -> bool:
    parameters = _parameters(update)
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


@functools.cache
def _parameters(update: Callable[..., None]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(update).parameters)

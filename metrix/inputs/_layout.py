"""A batch's arrays, and how their shapes line up as rows."""

import dataclasses
import math
from typing import NamedTuple

import jax

from metrix._util.arrays import xp
from metrix._util.typing import AnyArray, Shape


class MisfitError(ValueError):
    """A mask, weights or ids don't fit the rows. `field` says which."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


class Arrays(NamedTuple):
    """One batch. Where rows have been padded, `width` has each one's true sizes on those axes."""

    labels: AnyArray
    preds: AnyArray
    mask: AnyArray = None
    weight: AnyArray = None
    group: AnyArray = None
    cluster: AnyArray = None
    width: AnyArray = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which axes of a batch count rows, and which lie within a row.

    Args:
        rows: the shape that a mask must fit.
        label_axes: the labels' axes within a row, or None if the labels aren't read.
        pred_axes: the predictions' axes within a row.
        mask_axes: the axes of `rows` that must stay whole, since their index has a meaning.
        scores: whether predictions are scores, and not class ids or plain numbers.
        items: the shape of the items within a row, such as a query's, if a mask may cover those.
    """

    rows: Shape
    label_axes: Shape | None = ()
    pred_axes: Shape = ()
    mask_axes: Shape = ()
    scores: bool = False
    items: Shape = ()

    @property
    def num_rows(self) -> int:
        return math.prod(without(self.rows, self.mask_axes))

    @property
    def rows_come_first(self) -> bool:
        """Whether the first axis of the labels and of the predictions counts rows."""
        return 0 not in (*self.pred_axes, *(self.label_axes or ()))

    def spread(self, x: AnyArray) -> AnyArray:
        """A mask, weights or group ids, with one entry for each row."""

        def one(leaf: AnyArray) -> AnyArray:
            words = leaf.shape[len(x.shape) :]
            return flatten(broadcast_to_rows(leaf, self.rows, words), self.mask_axes, words)

        return jax.tree.map(one, x)

    def spread_mask(self, mask: AnyArray) -> AnyArray:
        """A mask, with one entry for each row or for each of its items."""
        if not self.items:
            return self.spread(mask)
        return broadcast_to_rows(mask, self.rows + self.items).reshape(-1, *self.items)


def fits_rows(shape: Shape, rows: Shape) -> bool:
    """Whether a mask of this shape has the rows' shape or a leading part of it, or ones there."""
    leading = squeezed(shape)
    sizes = zip(leading, rows, strict=False)
    return len(leading) <= len(rows) and all(size in (1, wanted) for size, wanted in sizes)


def check_fits_rows(name: str, shape: Shape, rows: Shape) -> None:
    if not fits_rows(shape, rows):
        raise MisfitError(
            f"{name} has shape {shape}, but the rows have shape {rows}; it must have that shape or "
            "a leading part of it, where any size may be 1",
            name,
        )


def broadcast_to_rows(x: AnyArray, rows: Shape, words: Shape = ()) -> AnyArray:
    """A mask that fits the rows, in their shape. A packed array keeps its last axis of `words`."""
    leading = squeezed(x.shape[: x.ndim - len(words)])
    aligned = x.reshape(leading + (1,) * (len(rows) - len(leading)) + words)
    return xp.broadcast_to(aligned, rows + words)


def narrowed(mask: AnyArray, kept: AnyArray) -> AnyArray:
    """A mask, which may be None, less the rows that `kept` leaves out along the first axis."""
    mask = xp.atleast_1d(True if mask is None else mask).astype(bool)
    return mask & kept.reshape(-1, *[1] * (mask.ndim - 1))


def flatten(x: AnyArray, axes: Shape, words: Shape = ()) -> AnyArray:
    """`x` with shape `(rows, *sizes along axes, *words)`."""
    shape = x.shape[: x.ndim - len(words)]
    moved = xp.moveaxis(x, axes, range(len(shape) - len(axes), len(shape))) if axes else x
    return moved.reshape(math.prod(without(shape, axes)), *(shape[a] for a in axes), *words)


def by_row(x: AnyArray, axes: Shape) -> AnyArray:
    """`flatten` for an array that is packed or not."""
    return jax.tree.map(lambda leaf: flatten(leaf, axes, leaf.shape[len(x.shape) :]), x)


def without(shape: Shape, axes: Shape) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def squeezed(shape: Shape) -> Shape:
    """`shape` less its trailing ones."""
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape


def same_rows(a: Shape, b: Shape) -> bool:
    return squeezed(a) == squeezed(b)


def find_axis(axis: int, name: str, shape: Shape) -> int:
    """`axis`, counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis={axis} is out of range for {name} of shape {shape}")
    return axis % len(shape)

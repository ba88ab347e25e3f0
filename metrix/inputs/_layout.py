"""A batch's arrays, and how their shapes line up as rows."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias

import jax

Shape: TypeAlias = tuple[int, ...]


class Arrays(NamedTuple):
    """One batch. `width` is each row's class count, where scores have been padded."""

    labels: Any
    preds: Any
    mask: Any = None
    weight: Any = None
    group: Any = None
    width: Any = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which axes of a batch count rows, and which lie within a row.

    Args:
        rows: the shape that a mask must fit.
        label_axes: the labels' axes within a row; None if the labels aren't read.
        pred_axes: the predictions' axes within a row.
        mask_axes: the axes of `rows` that must stay whole, since their index has a meaning.
        scores: whether predictions are class scores, which may be narrowed to float32.
    """

    rows: Shape
    label_axes: Shape | None = ()
    pred_axes: Shape = ()
    mask_axes: Shape = ()
    scores: bool = False

    @property
    def num_rows(self) -> int:
        return math.prod(without(self.rows, self.mask_axes))

    @property
    def rows_come_first(self) -> bool:
        """Whether the first axis of the labels and of the predictions counts rows."""
        return 0 not in (*self.pred_axes, *(self.label_axes or ()))

    def check_fits(self, name: str, shape: Shape) -> None:
        """Raise unless a mask, weights or group ids of this shape fit the rows."""
        leading = squeezed(shape)
        if len(leading) > len(self.rows) or any(
            size not in (1, wanted) for size, wanted in zip(leading, self.rows, strict=False)
        ):
            raise ValueError(
                f"{name} has shape {shape}, but the rows have shape {self.rows}; it must have "
                "that shape or a leading part of it, where any size may be 1"
            )

    def spread(self, x: Any, xp: Any) -> Any:
        """A mask, weights or group ids, with one entry for each row."""

        def broadcast(leaf: Any) -> Any:
            leading, words = squeezed(x.shape), leaf.shape[len(x.shape) :]
            leaf = leaf.reshape(leading + (1,) * (len(self.rows) - len(leading)) + words)
            return flatten(xp.broadcast_to(leaf, self.rows + words), self.mask_axes, xp, words)

        return jax.tree.map(broadcast, x)


def narrowed(mask: Any, kept: Any, xp: Any) -> Any:
    """A mask, which may be None, less what `kept` leaves out along the first axis."""
    mask = xp.atleast_1d(xp.asarray(True if mask is None else mask)).astype(bool)
    return mask & kept.reshape(-1, *[1] * (mask.ndim - 1))


def flatten(x: Any, axes: Shape, xp: Any, words: Shape = ()) -> Any:
    """`x` with shape `(rows, *sizes along axes, *words)`."""
    shape = x.shape[: x.ndim - len(words)]
    moved = xp.moveaxis(x, axes, range(len(shape) - len(axes), len(shape))) if axes else x
    return moved.reshape(math.prod(without(shape, axes)), *(shape[a] for a in axes), *words)


def by_row(x: Any, axes: Shape) -> Any:
    """`flatten` for a traced array, packed or not."""
    return jax.tree.map(lambda leaf: flatten(leaf, axes, jax.numpy, leaf.shape[len(x.shape) :]), x)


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

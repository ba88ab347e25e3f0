"""Takes a `LinearHead` through its metrics a block of rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from metrix._engine.placement import varying_as
from metrix._util.typing import AnyArray
from metrix.inputs._layout import Arrays, Layout, by_row
from metrix.inputs._linear_head import LinearHead

T = TypeVar("T")

# Each block reads the whole kernel, so it needs enough rows for the product to outweigh that.
_MIN_BLOCK_ROWS = 128
_MAX_BLOCK_LOGITS = 2**25
_MIN_BLOCKS = 8


def fold(
    step: Callable[[T, list[Arrays]], T],
    start: T,
    batches: Sequence[Arrays],
    layouts: Sequence[Layout],
) -> T:
    """`step` on each block of flat batches, which all have one head as their predictions."""
    head: LinearHead = batches[0].preds
    hidden, classes = head._flat()
    size = max(_MIN_BLOCK_ROWS, min(_MAX_BLOCK_LOGITS // classes, len(hidden) // _MIN_BLOCKS))
    count = math.ceil(len(hidden) / size)
    size = math.ceil(len(hidden) / count)

    def in_blocks(x: Array) -> Array:
        """A block takes every `count`th row, so that it draws on all devices of sharded rows."""
        padded = jnp.pad(x, [(0, size * count - len(x))] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(size, count, *x.shape[1:]).swapaxes(0, 1)

    # Metrics that were given the same array must still get the same one, to share their work.
    columns: dict[tuple[int, str, Layout], AnyArray] = {}
    for batch, layout in zip(batches, layouts, strict=True):
        for name, x in batch._replace(preds=None)._asdict().items():
            if name == "labels":
                if x is not None and layout.label_axes is not None:
                    columns[id(x), name, layout] = by_row(x, layout.label_axes)
            elif name == "mask" or x is not None:  # The padding is masked by its zeros.
                columns[id(x), name, layout] = layout.spread(jnp.bool(True) if x is None else x)

    def one(carried: T, block: tuple[Array, list[AnyArray]]) -> tuple[T, None]:
        logits, cut = head._logits(block[0]), dict(zip(columns, block[1], strict=True))
        parts = [
            Arrays(*(cut.get((id(x), name, layout)) for name, x in batch._asdict().items()))
            for batch, layout in zip(batches, layouts, strict=True)
        ]
        return step(carried, [part._replace(preds=logits) for part in parts]), None

    blocks = jax.tree.map(in_blocks, (hidden, list(columns.values())))
    return lax.scan(one, varying_as(start, (head, blocks)), blocks)[0]

"""Takes a batch of very many narrow rows of class scores through one CPU a chunk at a time.

A program keeps a few numbers for each row. By the million, they fall out of the cache, and the
allocator maps their memory anew on each call, which takes longer than the arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from metrix._kernels import wide
from metrix._kernels.window import Window
from metrix.inputs._layout import Arrays, Layout, narrowed

T = TypeVar("T")

# XLA's loops over narrow rows are vectorized only if the rows divide evenly among its threads.
CHUNK_ROWS = 2**16
MIN_ROWS = 12 * CHUNK_ROWS
# In wider rows, the scores take far more memory than those few numbers, so chunks don't help.
_MAX_WIDTH = 48


def is_worthwhile(batch: Arrays, layouts: Sequence[Layout]) -> bool:
    return all(_can_cut(batch, layout) for layout in layouts)


def fold(step: Callable[[T, Arrays], T], start: T, batch: Arrays, layout: Layout) -> T:
    """`step(start, batch)`, in several steps along the first axis."""
    (length, *within), scores = batch.preds.shape, batch.preds
    if not isinstance(scores, Window):
        scores = Window(scores.ravel(), 0, scores.shape)
    size = max(1, CHUNK_ROWS * length // layout.num_rows)

    def one(index: Array, carried: T) -> T:
        first = jnp.minimum(index * size, length - size)

        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, first, size) if x.shape[:1] == (length,) else x

        window = Window(scores.buffer, scores.offset + first * math.prod(within), (size, *within))
        chunk = jax.tree.map(cut, batch._replace(preds=None))._replace(preds=window)
        if length % size:  # The last chunk reaches back into the one before it.
            is_new = first + jnp.arange(size, dtype=index.dtype) >= index * size
            chunk = chunk._replace(mask=narrowed(chunk.mask, is_new))
        return step(carried, chunk)

    result: T = lax.fori_loop(0, -(-length // size), one, start)
    return result


def _can_cut(batch: Arrays, layout: Layout) -> bool:
    paired = [batch.preds] if layout.label_axes is None else [batch.preds, batch.labels]
    return (
        layout.scores
        and not isinstance(batch.preds, wide.WordPairs)
        and bool(layout.pred_axes)
        and not layout.items
        and layout.num_rows >= MIN_ROWS
        and math.prod(batch.preds.shape) <= min(_MAX_WIDTH * layout.num_rows, 2**30)
        and layout.rows_come_first
        and 0 not in layout.mask_axes
        and all(x.shape[0] == layout.rows[0] > 1 for x in paired)
    )

"""Reduces rows of class scores without writing anything of their size to memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce
from metrix._kernels.window import Source, load

# A loop over so few classes fills no vector, so it is unrolled, and vectors run across rows.
_MAX_UNROLLED = 16
_MAX_SELECTED = 4
_BLOCK = 1024


class Columns(NamedTuple):
    """Some classes' scores, their numbers from 1, and how a per-row array lines up with them."""

    scores: Array
    number: Any
    spread: Callable[[Array], Array]


Facts: TypeAlias = dict[str, Array]
# What to add up, or find the extreme of, in some classes' scores.
Jobs: TypeAlias = Callable[[Columns], dict[str, reduce.Reduction]]


@dataclasses.dataclass(frozen=True)
class Scores:
    """Scores with classes along `axis`. Per-row arrays have their shape less that axis.

    With `width`, a row has only that many classes, and is padded with its type's lowest value.
    """

    source: Source
    axis: int
    width: Array | None = None

    def pick(self, classes: Array) -> Array:
        """Each row's score for one class."""
        x = load(self.source)
        if self.count <= _MAX_SELECTED:
            picked = lax.select_n(classes, *jnp.unstack(order.raw(x), axis=self.axis))
        else:
            index = jnp.expand_dims(classes, self.axis)
            picked = jnp.take_along_axis(order.raw(x), index, self.axis, mode="promise_in_bounds")
            picked = picked.squeeze(self.axis)
        return picked if picked.dtype == x.dtype else lax.bitcast_convert_type(picked, x.dtype)

    @property
    def count(self) -> int:
        return self.source.shape[self.axis]

    def sweep(self, jobs: Jobs) -> Facts:
        """Do the jobs over each row, all in one pass."""
        if self.count > _MAX_UNROLLED:
            return self.loop(jobs)
        x = load(self.source)
        each = [
            jobs(Columns(lax.index_in_dim(x, at, self.axis, keepdims=False), at + 1, lambda a: a))
            for at in range(self.count)
        ]
        return _combined(each)

    def loop(self, jobs: Jobs) -> Facts:
        """Long rows go by blocks, or one sum would round a vocabulary's long tail away."""
        x, size = load(self.source), _block_size(self.count)
        whole = self.count // size * size
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        # XLA would count in 64 bits for an iota, and takes a constant that starts at 0 for one.
        numbers = np.arange(1, self.count + 1, dtype=np.int32)

        def over(start: int, stop: int, shape: tuple[int, ...]) -> dict[str, reduce.Reduction]:
            axes = tuple(range(self.axis, self.axis + len(shape)))
            part = lax.slice_in_dim(x, start, stop, axis=self.axis).reshape(before + shape + after)
            number = lax.broadcast_in_dim(numbers[start:stop].reshape(shape), part.shape, axes)
            found = jobs(Columns(part, number, lambda per_row: jnp.expand_dims(per_row, axes)))
            for axis in reversed(axes):
                results = zip(found.items(), reduce.fused(list(found.values()), axis), strict=True)
                found = {name: job._replace(operand=result) for (name, job), result in results}
            return found

        parts = [over(0, whole, (size,) if size == self.count else (whole // size, size))]
        if whole < self.count:
            parts.append(over(whole, self.count, (self.count - whole,)))
        return _combined(parts)

    def within_width(self, part: Columns, x: Array, padding: Any) -> Array:
        if self.width is None:
            return x
        return jnp.where(part.number <= part.spread(self.width), x, padding)

    def logits(self, part: Columns) -> Array:
        return self.within_width(part, order.widen(part.scores), -np.inf)


def _combined(parts: Sequence[dict[str, reduce.Reduction]]) -> Facts:
    return {
        name: functools.reduce(first.combine, (part[name].operand for part in parts))
        for name, first in parts[0].items()
    }


def _block_size(count: int) -> int:
    """If it can, one that divides the classes among any usual number of devices."""
    if count <= 2 * _BLOCK:
        return count
    fitting = [size for size in range(_BLOCK // 8, 2 * _BLOCK) if count % size == 0]
    return max(
        fitting,
        key=lambda size: (math.gcd(count // size, 192), -abs(size - _BLOCK)),
        default=_BLOCK,
    )

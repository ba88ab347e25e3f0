"""Reduces rows of class scores without writing anything of their size to memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce, shards
from metrix._kernels.window import Source, Window, load
from metrix._util.arrays import bitcast, is_on_host, picked, xp
from metrix._util.typing import AnyArray

_MAX_SELECTED = 4  # Among so few classes, choosing beats a gather.
_BLOCK = 1024
# About so many groups of threads keep a large GPU busy, if each has at least `_MIN_BLOCK` scores.
_WARPS, _MIN_BLOCK = 4096, 128
# LLVM does the end of such a row one score at a time. Swept apart, it gets vectors across rows.
_RAGGED = range(19, 32)
# A CPU unrolls a costly sweep of so few classes, if there are enough rows to repay the compiling.
_UNROLLED, _MIN_UNROLLED_ROWS = range(5, 22), 2**14
# XLA gives up vectors in a loop that its threads share unevenly, so they share whole runs of rows.
# A run is whole vectors, or so long that its end matters little.
_RUNS = (*range(1024, 63, -16), *range(1023, 255, -1))


class Columns(NamedTuple):
    """Some classes' scores, and how a per-row array lines up with them.

    A class's id is `base + number`: a whole row of ids would crowd the scores out of the cache.
    """

    scores: Array
    base: Array
    number: Array
    spread: Callable[[Array], Array]

    def number_of(self, ids: Array) -> Array:
        """One class id for each row, in a form to compare with `number`."""
        return self.spread(ids) - self.base


Stats: TypeAlias = dict[str, AnyArray]
# What to add up, or find the extreme of, in some classes' scores.
Jobs: TypeAlias = Callable[[Columns], dict[str, reduce.Reduction]]


@dataclasses.dataclass(frozen=True)
class Scores:
    """Scores with classes along `axis`. Per-row arrays have their shape less that axis.

    With `width`, a row has only that many classes, and is padded with its type's lowest value.
    `is_on_cpu` is None where the program's platform is not known yet.
    """

    source: Source
    axis: int
    width: Array | None = None
    is_on_cpu: bool | None = None

    def pick(self, classes: Array, *, is_for_costly_sweep: bool = False) -> Array:
        """Each row's score for one class. An unrolled sweep has all of a row's scores at hand."""
        if is_for_costly_sweep and self.unrolled_run:
            return lax.select_n(classes, *self._columns())
        x = load(self.source)
        if self.count <= _MAX_SELECTED and not is_on_host(x):
            own = lax.select_n(classes, *jnp.unstack(order.raw(x), axis=self.axis))
        else:
            index = xp.expand_dims(classes, self.axis)
            own = picked(order.raw(x), index, self.axis).squeeze(self.axis)
        return own if own.dtype == x.dtype else bitcast(own, x.dtype)

    @property
    def count(self) -> int:
        return self.source.shape[self.axis]

    @property
    def unrolled_run(self) -> int | None:
        """How many rows an unrolled sweep takes in its inner loop, or None if it would not pay."""
        *leading, _ = self.source.shape
        rows = math.prod(leading)
        is_narrow = self.axis == len(leading) and self.count in _UNROLLED
        is_word = self.source.dtype.itemsize == 4  # A CPU is slow to collect narrower scores.
        is_on_one_cpu = self.is_on_cpu and shards.devices(self.source) == 1
        if not (is_on_one_cpu and is_narrow and is_word and rows >= _MIN_UNROLLED_ROWS):
            return None
        return next((run for run in _RUNS if rows % run == 0), None)

    def sweep(self, jobs: Jobs, *, is_costly: bool = False, is_serial: bool = False) -> Stats:
        """Do the jobs over each row, all in one pass.

        Long rows go by blocks, or one sum would round a vocabulary's long tail away. Jobs that a
        CPU cannot vectorize say `is_serial`, and get short blocks.
        """
        if is_costly and (run := self.unrolled_run):
            return self._class_by_class(jobs, run)
        x, size = (
            load(self.source),
            min(self.count, _MIN_BLOCK) if is_serial else self._block_size(is_costly),
        )
        whole = self.count // size * size
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]

        def over(start: int, stop: int, shape: tuple[int, ...]) -> dict[str, reduce.Reduction]:
            axes = tuple(range(self.axis, self.axis + len(shape)))
            part = lax.slice_in_dim(x, start, stop, axis=self.axis).reshape(before + shape + after)
            if self.is_on_cpu:
                # A CPU counts an iota in 64 bits, and XLA makes one of a constant that starts at 0.
                numbers = np.arange(1, shape[-1] + 1, dtype=np.int32)
                bases = np.arange(start - 1, stop - 1, shape[-1], dtype=np.int32).reshape(
                    shape[:-1]
                )
                base = lax.broadcast_in_dim(bases, part.shape, axes[:-1])
                number = lax.broadcast_in_dim(numbers, part.shape, axes[-1:])
            else:
                ids = lax.broadcasted_iota(np.int32, (*before, stop - start, *after), self.axis)
                base, number = jnp.int32(start), ids.reshape(part.shape)
            found = jobs(Columns(part, base, number, functools.partial(jnp.expand_dims, axis=axes)))
            for axis in reversed(axes):
                results = zip(found.items(), reduce.fused(list(found.values()), axis), strict=True)
                found = {name: job._replace(operand=result) for (name, job), result in results}
            return found

        parts = [over(0, whole, (size,) if size == self.count else (whole // size, size))]
        if whole < self.count:
            parts.append(over(whole, self.count, (self.count - whole,)))
        return _combined(parts)

    def _class_by_class(self, jobs: Jobs, run: int) -> Stats:
        """A sweep in elementwise steps, which a CPU does for a vector of rows at a time."""
        columns = enumerate(self._columns())
        parts = [jobs(Columns(x, jnp.int32(0), jnp.int32(at), jnp.asarray)) for at, x in columns]
        found = _combined(parts)
        shape = self.source.shape[:-1]
        results = [job._replace(operand=found[n].reshape(-1, run)) for n, job in parts[0].items()]
        together = zip(found, reduce.in_one_loop(results), strict=True)
        return {name: x.reshape(shape) for name, x in together}

    def _columns(self) -> Sequence[Array]:
        """Each class's scores. XLA would copy a window that all of them were cut from."""
        source, (*rows, count) = self.source, self.source.shape
        if not isinstance(source, Window):
            return jnp.unstack(load(source), axis=self.axis)
        span = (math.prod(source.shape) - count + 1,)
        shifted = (load(Window(source.buffer, source.offset + at, span)) for at in range(count))
        return [lax.slice(x, (0,), span, (count,)).reshape(rows) for x in shifted]

    def _block_size(self, is_costly: bool) -> int:
        """If it can, one that divides the classes among any usual number of devices."""
        count, wanted = self.count, _BLOCK
        if self.is_on_cpu and is_costly and count in _RAGGED:
            return count // 8 * 8
        if not self.is_on_cpu:  # A few long rows would leave most of a GPU idle.
            wanted = min(_BLOCK, max(_MIN_BLOCK, math.prod(self.source.shape) // _WARPS))
        if count <= 2 * wanted:
            return count
        fitting = [size for size in range(_MIN_BLOCK // 2, 2 * wanted) if count % size == 0]
        return max(
            fitting,
            key=lambda size: (math.gcd(count // size, 192), -abs(size - wanted)),
            default=wanted,
        )

    def within_width(self, part: Columns, x: Array, padding: Any) -> Array:
        if self.width is None:
            return x
        return jnp.where(part.number < part.number_of(self.width), x, padding)

    def logits(self, part: Columns) -> Array:
        return self.within_width(part, order.widen(part.scores), -np.inf)


def _combined(parts: Sequence[dict[str, reduce.Reduction]]) -> Stats:
    return {
        name: functools.reduce(first.combine, (part[name].operand for part in parts))
        for name, first in parts[0].items()
    }

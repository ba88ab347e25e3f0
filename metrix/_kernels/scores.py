"""Per-row facts about class scores, from as few passes over them as possible.

Nothing here sorts, and nothing the size of the scores is written to memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce
from metrix._kernels.exponential import SATURATED, saturating_exp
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

    def survey(self, labels: Array, live: Array, wanted: Collection[str]) -> Facts:
        """Find the `wanted` facts, and "nan", in one pass. They hold only for `live` rows.

        - "nan": whether any score is NaN.
        - "rank": how many classes come before the label's, ties going to the lower index.
        - "log_loss": minus the log of the label's softmax probability.
        - "improbable": whether any score is outside [0, 1].
        - "argmax": the first class with the highest score. This takes a second pass.
        """
        own = self.pick(labels)

        def jobs(part: Columns) -> dict[str, reduce.Reduction]:
            x, label, found = part.scores, part.spread(labels + 1), {}
            if "rank" in wanted:
                found["rank"] = reduce.total(_ahead(x, part.spread(own), part.number < label))
            if "improbable" in wanted:
                outside = (order.widen(x) < 0) | (order.widen(x) > 1)
                found["improbable"] = reduce.total(self._within_width(part, outside, False))
            if "argmax" in wanted:
                found["top"] = reduce.maximum(order.key(x))
            if "log_loss" not in wanted:
                found["nan"] = reduce.total(jnp.isnan(order.widen(x)))
            return found

        if "log_loss" in wanted:
            facts: Facts = lax.platform_dependent(
                cpu=lambda: self._with_quick_loss(jobs, labels, order.widen(own), live),
                default=lambda: self._with_steady_loss(jobs, labels, order.widen(own)),
            )
            facts["nan"] = jnp.isnan(facts["log_loss"])
        else:
            facts = self._reduce(jobs)
        if "argmax" in wanted:
            facts["argmax"] = self._first_with_key(facts["top"])
        flags = {name: facts[name].astype(bool) for name in ("nan", "improbable") if name in facts}
        return facts | flags

    def pick(self, classes: Array) -> Array:
        """Each row's score for one class."""
        x = load(self.source)
        if self._count <= _MAX_SELECTED:
            picked = lax.select_n(classes, *jnp.unstack(order.raw(x), axis=self.axis))
        else:
            index = jnp.expand_dims(classes, self.axis)
            picked = jnp.take_along_axis(order.raw(x), index, self.axis, mode="promise_in_bounds")
            picked = picked.squeeze(self.axis)
        return picked if picked.dtype == x.dtype else lax.bitcast_convert_type(picked, x.dtype)

    @property
    def _count(self) -> int:
        return self.source.shape[self.axis]

    def _reduce(self, jobs: Jobs) -> Facts:
        if self._count > _MAX_UNROLLED:
            return self._loop(jobs)
        x = load(self.source)
        each = [
            jobs(Columns(lax.index_in_dim(x, at, self.axis, keepdims=False), at + 1, lambda a: a))
            for at in range(self._count)
        ]
        return _combined(each)

    def _loop(self, jobs: Jobs) -> Facts:
        """Long rows go by blocks, or one sum would round a vocabulary's long tail away."""
        x, size = load(self.source), _block_size(self._count)
        whole, before, after = (
            self._count // size * size,
            x.shape[: self.axis],
            x.shape[self.axis + 1 :],
        )
        # XLA would count in 64 bits for an iota, and takes a constant that starts at 0 for one.
        numbers = np.arange(1, self._count + 1, dtype=np.int32)

        def over(start: int, stop: int, shape: tuple[int, ...]) -> dict[str, reduce.Reduction]:
            axes = tuple(range(self.axis, self.axis + len(shape)))
            part = lax.slice_in_dim(x, start, stop, axis=self.axis).reshape(before + shape + after)
            number = lax.broadcast_in_dim(numbers[start:stop].reshape(shape), part.shape, axes)
            found = jobs(Columns(part, number, lambda per_row: jnp.expand_dims(per_row, axes)))
            for axis in reversed(axes):
                results = zip(found.items(), reduce.fused(list(found.values()), axis), strict=True)
                found = {name: job._replace(operand=result) for (name, job), result in results}
            return found

        parts = [over(0, whole, (size,) if size == self._count else (whole // size, size))]
        if whole < self._count:
            parts.append(over(whole, self._count, (self._count - whole,)))
        return _combined(parts)

    def _within_width(self, part: Columns, x: Array, padding: Any) -> Array:
        if self.width is None:
            return x
        return jnp.where(part.number <= part.spread(self.width), x, padding)

    def _logits(self, part: Columns) -> Array:
        return self._within_width(part, order.widen(part.scores), -np.inf)

    def _odds(self, part: Columns, labels: Array, terms: Array) -> reduce.Reduction:
        """Without the label's own term, the sum keeps the digits of a tiny loss."""
        return reduce.total(jnp.where(part.number == part.spread(labels + 1), 0, terms))

    def _with_quick_loss(self, jobs: Jobs, labels: Array, own: Array, live: Array) -> Facts:
        """Measured from the label's score, the sum needs no row maximum first. A NaN or an
        overflow shows in it, and then the batch is done again.
        """

        def with_odds(part: Columns) -> dict[str, reduce.Reduction]:
            terms = saturating_exp(self._logits(part) - part.spread(own))
            return jobs(part) | {"odds": self._odds(part, labels, terms)}

        def find_peak() -> Array:
            return self._loop(lambda part: {"peak": reduce.maximum(self._logits(part))})["peak"]

        def again() -> Array:
            # XLA would store the widened scores for two passes to share; a branch keeps them apart.
            peak = lax.cond(jnp.all(jnp.isnan(own)), lambda: own, find_peak)
            return jnp.where(settled, quick, self._shifted_loss(labels, own, peak))

        facts = self._reduce(with_odds)
        odds = facts.pop("odds")
        settled, quick = (odds < SATURATED) & jnp.isfinite(own), jnp.log1p(odds)
        unsettled = reduce.alone(reduce.total((live & ~settled).ravel()), 0)
        return facts | {"log_loss": lax.cond(unsettled == 0, lambda: quick, again)}

    def _with_steady_loss(self, jobs: Jobs, labels: Array, own: Array) -> Facts:
        """Without a branch, for which the host would have to wait for a GPU."""
        facts = self._reduce(lambda part: jobs(part) | {"peak": reduce.maximum(self._logits(part))})
        peak = facts.pop("peak")
        return facts | {"log_loss": self._shifted_loss(labels, own, peak)}

    def _shifted_loss(self, labels: Array, own: Array, peak: Array) -> Array:
        """The loss, measured from each row's highest score. It is NaN only if a score is."""

        def jobs(part: Columns) -> dict[str, reduce.Reduction]:
            terms = jnp.exp(_below(self._logits(part), part.spread(peak)))
            return {"odds": self._odds(part, labels, terms)}

        odds, gap = self._loop(jobs)["odds"], _below(own, peak)
        loss = jnp.log1p(odds + jnp.expm1(gap)) - gap
        return jnp.where((own == -jnp.inf) & ~jnp.isnan(odds), jnp.inf, loss)

    def _first_with_key(self, row_key: Array) -> Array:
        def jobs(part: Columns) -> dict[str, reduce.Reduction]:
            x, key = part.scores, part.spread(row_key)
            if order.is_float(x):
                # Turning the row's key back into bits shares no work with the first pass, which
                # XLA would store.
                either_zero = jnp.where(key == 0, np.iinfo(key.dtype).max, -1).astype(key.dtype)
                wanted = jnp.where(key < 0, np.iinfo(key.dtype).min - key, key)
                matches = order.bits(x) & either_zero == wanted
            else:
                matches = x == key.astype(x.dtype)
            return {"first": reduce.minimum(jnp.where(matches, part.number, np.int32(self._count)))}

        return self._reduce(jobs)["first"] - 1


def _below(x: Array, peak: Array) -> Array:
    """`x - peak`, which is zero for equal infinities too."""
    return jnp.where(x == peak, 0, x - peak)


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


def _ahead(x: Array, own: Array, wins_ties: Array) -> Array:
    if order.is_float(x):
        bar = order.key(own)
        # The maximum changes no key. It keeps LLVM from making three instructions of this choice.
        just_below = jnp.maximum(bar, -np.iinfo(bar.dtype).max) - 1
        return order.key(x) > jnp.where(wins_ties, just_below, bar)
    return jnp.where(wins_ties, x >= own, x > own)

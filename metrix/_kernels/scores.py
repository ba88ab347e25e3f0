"""Per-row facts about class scores, from as few passes over them as possible.

Nothing here sorts, and nothing the size of the scores is written to memory.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce
from metrix._kernels.window import Source, load


@dataclasses.dataclass(frozen=True)
class Scores:
    """Scores with classes along `axis`. Per-row arrays have their shape less that axis.

    With `width`, a row has only that many classes, and is padded with its type's lowest value.
    """

    source: Source
    axis: int
    width: Array | None = None

    def survey(self, labels: Array, live: Array, wanted: Collection[str]) -> dict[str, Array]:
        """Find the `wanted` facts, and "nan", in one pass. They hold only for `live` rows.

        - "nan": whether any score is NaN.
        - "rank": how many classes come before the label's, ties going to the lower index.
        - "log_loss": minus the log of the label's softmax probability.
        - "improbable": whether any score is outside [0, 1].
        - "argmax": the first class with the highest score. This takes a second pass.
        """
        x, own = load(self.source), self.pick(labels)
        index, label = self._index(), self._spread(labels)
        jobs = {}
        if "rank" in wanted:
            jobs["rank"] = reduce.total(_ahead(x, self._spread(own), index < label))
        if "log_loss" in wanted:
            # Measured from the label's score, the sum needs no row maximum first, and tiny losses
            # keep their digits. A NaN or an overflow shows in it, and is dealt with afterwards.
            odds = jnp.exp(self._logits(x) - self._spread(order.widen(own)))
            jobs["odds"] = reduce.total(jnp.where(index == label, 0, odds))
        if "improbable" in wanted:
            outside = (order.widen(x) < 0) | (order.widen(x) > 1)
            jobs["improbable"] = reduce.total(self._within_width(outside, False))
        if "argmax" in wanted:
            jobs["top"] = reduce.maximum(order.key(x))
        if "log_loss" not in wanted or len(jobs) == 1:
            jobs["nan"] = reduce.total(jnp.isnan(order.widen(x)))
        if len(jobs) == 1:
            jobs["second operand"] = reduce.maximum(order.key(x))
        facts = dict(zip(jobs, reduce.fused(list(jobs.values()), self.axis), strict=True))

        if "log_loss" in wanted:
            settled = jnp.isfinite(facts["odds"]) & jnp.isfinite(order.widen(own))
            quick = jnp.log1p(facts["odds"])
            facts["log_loss"] = lax.cond(
                jnp.all(settled | ~live),
                lambda: quick,
                lambda: jnp.where(settled, quick, self._shifted_log_loss(order.widen(own))),
            )
            facts["nan"] = jnp.isnan(facts["log_loss"])
        if "argmax" in wanted:
            facts["argmax"] = self._first_with_key(facts["top"])
        flags = {name: facts[name] != 0 for name in ("nan", "improbable") if name in facts}
        return facts | flags

    def pick(self, classes: Array) -> Array:
        """Each row's score for one class."""
        x = load(self.source)
        picked = jnp.take_along_axis(
            order.raw(x), self._spread(classes), self.axis, mode="promise_in_bounds"
        ).squeeze(self.axis)
        return picked if picked.dtype == x.dtype else lax.bitcast_convert_type(picked, x.dtype)

    def _index(self) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.source.shape, self.axis)

    def _spread(self, per_row: Array) -> Array:
        return jnp.expand_dims(per_row, self.axis)

    def _within_width(self, x: Array, padding: Any) -> Array:
        if self.width is None:
            return x
        return jnp.where(self._index() < self._spread(self.width), x, padding)

    def _logits(self, x: Array) -> Array:
        return self._within_width(order.widen(x), -np.inf)

    def _shifted_log_loss(self, own: Array) -> Array:
        """The usual form, for rows where the quick one overflows. NaN only if a score is."""

        def find_top() -> Array:
            x = self._logits(load(self.source))
            return reduce.fused([reduce.maximum(x), reduce.minimum(x)], self.axis)[0]

        # XLA would store the widened scores for two passes to share; a branch keeps them apart.
        top = lax.cond(jnp.all(jnp.isnan(own)), lambda: own, find_top)
        x, row_top = self._logits(load(self.source)), self._spread(top)
        odds = jnp.exp(jnp.where(x == row_top, 0, x - row_top))
        total, nans = reduce.fused([reduce.total(odds), reduce.total(jnp.isnan(x))], self.axis)
        loss = jnp.where(own == top, 0, top - own) + jnp.log(total)
        return jnp.where(nans > 0, jnp.nan, jnp.where(own == -jnp.inf, jnp.inf, loss))

    def _first_with_key(self, key: Array) -> Array:
        x, key = load(self.source), self._spread(key)
        if order.is_float(x):
            # Turning the row's key back into bits shares no work with the first pass, which XLA
            # would store.
            lowest = np.iinfo(key.dtype).min
            negative, positive = jnp.where(key <= 0, lowest - key, key), key
            matches = (order.bits(x) == negative) | ((order.bits(x) == positive) & (key == 0))
        else:
            matches = x == key.astype(x.dtype)
        last = self.source.shape[self.axis] - 1
        first = reduce.minimum(jnp.where(matches, self._index(), last))
        return reduce.fused([first, reduce.total(matches)], self.axis)[0]


def _ahead(x: Array, own: Array, wins_ties: Array) -> Array:
    if order.is_float(x):
        return order.key(x) > order.key(own) - wins_ties.astype(order.key(own).dtype)
    return jnp.where(wins_ties, x >= own, x > own)

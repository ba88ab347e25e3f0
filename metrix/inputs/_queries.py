"""A ranker's inputs: for each query, how relevant its items are and how they were scored."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce, wide
from metrix._kernels.window import load
from metrix.inputs._base import Inputs, Rows, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, by_row


@dataclasses.dataclass(frozen=True)
class Queries(Inputs):
    """Relevance and scores, both shaped `(queries, items)`. A query is a row.

    A mask or `ignore_label` may leave out single items. A score of `-inf` marks an item that was
    not retrieved, which still counts among the relevant ones.
    """

    def _layout(self, arrays: Arrays) -> Layout:
        relevance, scores = arrays.labels.shape, arrays.preds.shape
        if relevance != scores or not scores:
            raise ValueError(
                f"relevance {relevance} and scores {scores} must have one shape, (queries, items); "
                "from each query's right item, make ids[:, None] == np.arange(items). Pad queries "
                "that have fewer items, and leave the padding out with mask="
            )
        axes = (len(scores) - 1,)
        return Layout(scores[:-1], axes, axes, scores=True, items=scores[-1:])

    def _rows(self, batch: TracedBatch, layout: Layout) -> "QueryRows":
        return QueryRows(batch, layout)

    def _explain(self, cause: Cause) -> str:
        if cause is not Cause.BAD_LABEL:
            return cause.explanation
        return (
            "a relevance that is negative or not finite; pass 0 for an item that is not relevant, "
            "and leave padding out with a mask or ignore_label="
        )

    @property
    def _takes_padding(self) -> bool:
        return True  # Padded items come last, and are not relevant.


class QueryRows(Rows):
    """What `summarize` receives for `Queries`. Ties go to the lowest index."""

    @functools.cached_property
    def relevance(self) -> Array:
        """Each item's relevance, which is 0 if it is left out."""
        given = wide.join(wide.parts(by_row(self._batch.arrays.labels, self._layout.pred_axes)))
        return jnp.where(self._present, given, 0)

    def ranked(self, k: int | None) -> Array:
        """The relevance of the first `k` items that were retrieved, in order, and then zeros."""
        top, index = lax.top_k(self._scores, self._places(k))
        found = jnp.take_along_axis(self.relevance, index, axis=1, mode="promise_in_bounds")
        return jnp.where(top > self._not_retrieved, found, 0)

    def ideal(self, k: int | None) -> Array:
        """The same for the best ranking of all items."""
        return lax.top_k(self.relevance, self._places(k))[0]

    def first_rank(self, is_relevant: Array) -> Array:
        """The place of the first relevant item, from 1, or infinity. Counting needs no sort."""
        keys, missing = order.key(self._scores), order.key(self._not_retrieved)
        index = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
        best = reduce.alone(reduce.maximum(jnp.where(is_relevant, keys, missing)), 1)[:, None]
        first = reduce.alone(
            reduce.minimum(jnp.where(is_relevant & (keys == best), index, 2**30)), 1
        )
        is_ahead = (keys > best) | ((keys == best) & (index < first[:, None]))
        rank = 1 + reduce.alone(reduce.total(is_ahead), 1).astype(jnp.float32)
        return jnp.where(best[:, 0] > missing, rank, jnp.inf)

    def _places(self, k: int | None) -> int:
        (items,) = self._layout.items
        return min(k or items, items)

    @functools.cached_property
    def _scores(self) -> Array:
        scores = by_row(load(self._batch.arrays.preds), self._layout.pred_axes)
        if order.is_float(scores) or scores.dtype.itemsize < 4:
            scores = order.widen(scores)
            scores = jnp.where(order.key(scores) == 0, 0, scores)  # `top_k` puts 0 ahead of -0.
        elif scores.dtype.kind == "u":  # Zero must not be the least, which marks a missing item.
            scores = jnp.minimum(scores, 2**31 - 1).astype(jnp.int32)
        return jnp.where(self._present, scores, _least(scores))

    @property
    def _not_retrieved(self) -> Array:
        return _least(self._scores)

    def _faults(self) -> dict[Cause, Array]:
        is_bad = ~((self.relevance >= 0) & (self.relevance < jnp.inf))
        flags = [reduce.total(each) for each in (is_bad, jnp.isnan(self._scores))]
        bad_labels, nans = reduce.fused(flags, 1)
        return {Cause.BAD_LABEL: bad_labels > 0, Cause.NAN_PREDICTION: nans > 0}


def _least(scores: Array) -> Array:
    return jnp.array(
        -np.inf if order.is_float(scores) else np.iinfo(scores.dtype).min, scores.dtype
    )

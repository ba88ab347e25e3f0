"""A ranker's inputs: for each query, how relevant its items are and how they were scored."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce, sort_keys, wide
from metrix._kernels.totals import Segments
from metrix._kernels.window import load
from metrix._util.arrays import indices_along, is_on_host, picked, running_max, xp
from metrix._util.typing import Shape
from metrix.inputs._base import Inputs, Rows, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, by_row

_SPARE = 4


@dataclasses.dataclass(frozen=True)
class Queries(Inputs):
    """Relevance and scores, both shaped `(queries, items)`. A query is a row.

    A mask or `ignore_label` may leave out single items. A score of `-inf` marks an item that was
    not retrieved, which still counts among the relevant ones.
    """

    ties: Literal["average", "first"]

    def layout(self, arrays: Arrays) -> Layout:
        relevance, scores = arrays.labels.shape, arrays.preds.shape
        if relevance != scores or not scores:
            raise ValueError(
                f"relevance {relevance} and scores {scores} must have one shape, (queries, items); "
                "from each query's right item, make ids[:, None] == np.arange(items). Pad queries "
                "that have fewer items, and leave the padding out with mask="
            )
        axes = (len(scores) - 1,)
        return Layout(scores[:-1], axes, axes, scores=True, items=scores[-1:])

    def rows(self, batch: TracedBatch, layout: Layout) -> "QueryRows":
        return QueryRows(batch, layout, self)

    def explain(self, cause: Cause) -> str:
        if cause is not Cause.BAD_LABEL:
            return cause.explanation
        return (
            "a relevance that is negative or not finite; pass 0 for an item that is not relevant, "
            "and leave padding out with a mask or ignore_label="
        )

    @property
    def padded_axes(self) -> Shape:
        return (1,)


class Places(NamedTuple):
    """A ranking's first places, with the items that tie for each. Arrays are (queries, places).

    Attributes:
        start: the first place of the tie, from 0.
        size: how many items are in it, including those beyond the last place.
        total: from a number for each item, to the sum over each place's tie. Items that were not
            retrieved add nothing.
    """

    start: Array
    size: Array
    total: Callable[[Array], Array]

    def mean(self, per_item: Array) -> Array:
        """What is in each place, as a mean over all orders of the tied items."""
        return self.total(per_item) / self.size


class QueryRows(Rows):
    """What `summarize` receives for `Queries`."""

    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Queries) -> None:
        super().__init__(batch, layout)
        self._shares_ties = inputs.ties == "average"

    @functools.cached_property
    def relevance(self) -> Array:
        """Each item's relevance, which is 0 if it is left out."""
        given = wide.float32(by_row(self._batch.arrays.labels, self._layout.pred_axes))
        return xp.where(self.present, given, 0)

    def depth(self, k: int | None) -> int:
        """How many of the first `k` places can hold an item."""
        (items,) = self._layout.items
        return min(k or items, items)

    def places(self, k: int | None) -> Places:
        index = self._first_items(self.depth(k))
        place, keys = indices_along(index, 1), self._keys
        top = sort_keys.at(keys, index, 1)
        before = tuple(xp.roll(key, 1, axis=1) for key in top)
        goes_on = sort_keys.equal(top, before) & self._shares_ties
        start, last = running_max(xp.where(goes_on, 0, place), 1), tuple(x[:, -1:] for x in top)

        def total(per_item: Array) -> Array:
            per_item = xp.where(self._is_retrieved, per_item.astype(np.float32), 0)
            sums = picked(per_item, index, 1)
            if not self._shares_ties:
                return sums
            ties = indices_along(start, 0) * start.shape[1] + start
            sums = Segments(ties.ravel(), ties.size).sum(sums.ravel())[ties]
            if index.shape == per_item.shape:
                return sums
            # The tie for the last place may reach beyond it.
            whole = reduce.alone(
                reduce.total(xp.where(sort_keys.equal(keys, last), per_item, 0)), 1
            )
            return xp.where(sort_keys.equal(top, last), whole[:, None], sums)

        return Places(start, xp.maximum(total(self._is_retrieved), 1), total)

    def first_relevant(self, is_relevant: Array) -> tuple[Array, Array, Array]:
        """How many items are ahead of the best relevant one, how many tie with it, itself
        included, and how many of those are relevant. Counting needs no sort.
        """
        keys, is_relevant = self._keys, is_relevant & self._is_retrieved
        if not self._shares_ties:
            keys = (*keys, -indices_along(is_relevant, 1))
        best = sort_keys.greatest(sort_keys.only(keys, is_relevant), 1)
        is_tied = sort_keys.equal(keys, best) & self._is_retrieved
        flags = sort_keys.above(keys, best), is_tied, is_tied & is_relevant
        ahead, tied, relevant = reduce.fused(list(map(reduce.total, flags)), 1)
        return ahead.astype("f4"), tied.astype("f4"), relevant.astype("f4")

    def _first_items(self, count: int) -> Array:
        if is_on_host(self._keys):
            return xp.lexsort([~key for key in reversed(self._keys)])[:, :count]
        if not self._is_rounded:
            return lax.top_k(self._scores, count)[1]
        # Sorting by all digits is slow, and is needed only where rounding has made ties. A few
        # spare places mostly hold the whole tie for the last one, and then only those are sorted.
        # Without the barrier, XLA's CPU backend sorts whole rows for a `top_k` that is sliced.
        _, index = lax.optimization_barrier(lax.top_k(self._scores, self.depth(count + _SPARE)))
        keys, top = self._keys, sort_keys.at(self._keys, index, 1)

        def are_tied_by_rounding(a: sort_keys.Keys, b: sort_keys.Keys) -> Array:
            return xp.any((a[0] == b[0]) & ~sort_keys.equal(a, b), axis=1)

        def by_sorting(keys: sort_keys.Keys, ids: Array) -> Array:
            return lax.sort((*(~key for key in keys), ids), num_keys=len(keys) + 1)[-1][:, :count]

        ahead, behind, last = (tuple(x[:, s] for x in top) for s in np.s_[:-1, 1:, -1:])
        has_ties = are_tied_by_rounding(ahead, behind).any()
        reach_beyond = are_tied_by_rounding(keys, last) & (top[0][:, count - 1] == top[0][:, -1])
        first: Array = lax.switch(
            xp.where(reach_beyond.any(), 2, has_ties.astype(np.int32)),
            [
                lambda: index[:, :count],
                lambda: by_sorting(top, index),
                lambda: by_sorting(keys, indices_along(keys[0], 1)),
            ],
        )
        return first

    @functools.cached_property
    def _given(self) -> wide.Numbers:
        preds = self._batch.arrays.preds
        scores = preds if isinstance(preds, wide.WordPairs) else load(preds)
        given: wide.Numbers = by_row(scores, self._layout.pred_axes)
        return given

    @functools.cached_property
    def _is_retrieved(self) -> Array:
        is_retrieved, width = self.present, self._batch.arrays.width
        if width is not None:
            is_retrieved = is_retrieved & (indices_along(is_retrieved, 1) < width)
        return is_retrieved & ~wide.equals(self._given, -np.inf)

    @functools.cached_property
    def _scores(self) -> Array:
        """The scores as floats, for `top_k`. Only those that were not retrieved are -inf."""
        scores = order.widen(load(self._given))
        if self._is_rounded:
            scores = xp.maximum(scores, np.finfo(scores.dtype).min)
        scores = xp.where(order.key(scores) == 0, 0, scores)  # `top_k` puts 0 ahead of -0.
        return xp.where(self._is_retrieved, scores, -np.inf)

    @property
    def _is_rounded(self) -> bool:
        """Whether different scores may be equal as those floats."""
        dtype = self._given.dtype
        return isinstance(self._given, wide.WordPairs) or (
            dtype.kind in "iu" and dtype.itemsize > 2
        )

    @functools.cached_property
    def _keys(self) -> sort_keys.Keys:
        exact = sort_keys.of(self._given) if self._is_rounded else ()
        return order.key(self._scores), *sort_keys.only(exact, self._is_retrieved)

    def faults(self) -> dict[Cause, Array]:
        is_bad = ~((self.relevance >= 0) & (self.relevance < np.inf))
        flags = [reduce.total(each) for each in (is_bad, xp.isnan(self._scores))]
        bad_labels, nans = reduce.fused(flags, 1)
        return {Cause.BAD_LABEL: bad_labels > 0, Cause.NAN_PREDICTION: nans > 0}

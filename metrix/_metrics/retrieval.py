"""How well a ranker puts the relevant items first. Each metric is a mean over queries."""

import abc
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
from jax import Array

from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import reduce
from metrix._util.arrays import cond, highest, indices_along, namespace, xp
from metrix._util.typing import Value
from metrix.accumulators import Average
from metrix.inputs._queries import Queries, QueryRows

Empty: TypeAlias = Literal["skip", "zero"]
Ties: TypeAlias = Literal["average", "first"]


@declared()
class MeanOverQueries(Metric):
    """A subclass gives each query's value in `_per_query`."""

    inputs = Queries("average")
    default_name = ""
    higher_is_better = True
    value_range = (0, 1)
    _variant_options = ("k",)
    k: int | None = setting(default=None, least=1, most=2**31 - 1)
    _empty: Empty = setting(default="zero", alias="empty")
    ties: Ties = setting(default="average")
    min_relevance: float | None = setting(default=None)

    def _configure(self) -> None:
        if self.min_relevance is not None and self.min_relevance <= 0:
            raise ValueError(f"min_relevance must be above 0; got {self.min_relevance}")
        self.default_name += f"_{self.k}" if self.k else ""

    @abc.abstractmethod
    def _per_query(self, rows: QueryRows, num_relevant: Array) -> Array:
        """Each query's value. It may be anything for one without a relevant item."""

    def _is_relevant(self, relevance: Array) -> Array:
        return relevance > 0 if self.min_relevance is None else relevance >= self.min_relevance

    def _hits(self, rows: QueryRows) -> Array:
        """How many relevant items are in the first `k` places."""
        return rows.places(self.k).mean(self._is_relevant(rows.relevance)).sum(axis=1)

    def _at_first_hit(self, rows: QueryRows, worth: Callable[[Array], Array]) -> Array:
        """The `worth` of the first relevant item's place, from 1, or 0 if that is beyond `k`."""
        counts = rows.first_relevant(self._is_relevant(rows.relevance))
        ahead, tied, relevant = (count[:, None] for count in counts)

        def at(place: Array) -> Array:
            return xp.where((relevant > 0) & (place <= (self.k or np.inf)), worth(place), 0)

        def over_all_orders() -> Array:
            drawn = namespace(tied).arange(rows.depth(self.k), dtype=np.float32)[None]
            chance = relevant / xp.maximum(tied - drawn, xp.maximum(relevant, 1))
            misses = xp.pad(xp.log1p(-chance[:, :-1]), [(0, 0), (1, 0)])
            return xp.sum(xp.exp(misses.cumsum(axis=1)) * chance * at(ahead + drawn + 1), axis=1)

        is_open = xp.any(tied > relevant)
        return cond(is_open, over_all_orders, lambda: at(ahead + 1)[:, 0])

    def empty(self) -> Average:
        return Average.empty()

    def summarize(self, rows: QueryRows) -> Average:
        num_relevant = reduce.alone(reduce.total(self._is_relevant(rows.relevance)), 1)
        values = self._per_query(rows, num_relevant.astype(np.float32))
        weights = rows.weights.where(num_relevant > 0) if self._empty == "skip" else rows.weights
        return Average.of(xp.where(num_relevant > 0, values, 0).astype("f4"), weights.inexact())

    def finalize(self, state: Average) -> Value:
        return state.value


@built_in()
@declared(without=["min_relevance"])
class NDCG(MeanOverQueries):
    """The sum of `gain / log2(1 + place)` over the first `k` places, over that of the best order.

    >>> metric = NDCG(k=2)
    >>> metric.update([[1, 0, 2, 3]], [[4, 3, 2, 1]])
    >>> round(metric.get()[1], 4)
    0.2346

    Args:
        gain: "linear" is the relevance itself, as in trec_eval, BEIR and scikit-learn.
            "exponential" is `2**relevance - 1`, as in papers on learning to rank.
    """

    default_name = "ndcg"
    min_relevance = None
    gain: Literal["linear", "exponential"] = setting(default="linear")

    def _per_query(self, rows: QueryRows, num_relevant: Array) -> Array:
        gains, best = rows.relevance, highest(rows.relevance, rows.depth(self.k))
        discount = (1 / np.log2(np.arange(best.shape[1]) + 2)).astype(np.float32)[None]
        if self.gain == "exponential":  # Both are scaled by the highest gain, which may overflow.
            top = best[:, :1]
            gains, best = (xp.exp2(x - top) * -xp.expm1(-x * np.log(2)) for x in (gains, best))
        found = rows.places(self.k).mean(gains)
        return xp.sum(found * discount, axis=1) / xp.sum(best * discount, axis=1)


@built_in("mean_reciprocal_rank")
class MRR(MeanOverQueries):
    """One over the place of the first relevant item, or 0 if none is among the first `k`.

    >>> metric = MRR()
    >>> metric.update([[0, 1, 0], [1, 0, 0]], [[3, 2, 1], [3, 2, 1]])
    >>> metric.get()
    ('mrr', 0.75)
    """

    default_name = "mrr"

    def _per_query(self, rows: QueryRows, num_relevant: Array) -> Array:
        return self._at_first_hit(rows, xp.reciprocal)


@built_in()
@declared()
class MeanAveragePrecision(MeanOverQueries):
    """A ranker's MAP: the precision at each relevant item among the first `k`, averaged.

    For a detector's mAP, see `DetectionAP`.

    >>> metric = MeanAveragePrecision(k=2)
    >>> metric.update([[0, 1, 0, 1, 1]], [[5, 4, 3, 2, 1]])
    >>> round(metric.get()[1], 4)
    0.1667

    Args:
        denominator: "relevant" divides by the count of all relevant items, as trec_eval does.
            "at_most_k" divides by `k` if that is less, as recommender benchmarks do.
    """

    default_name = "mean_average_precision"
    denominator: Literal["relevant", "at_most_k"] = setting(default="relevant")

    def _per_query(self, rows: QueryRows, num_relevant: Array) -> Array:
        start, size, total = rows.places(self.k)
        relevant, place = total(self._is_relevant(rows.relevance)), indices_along(size, 1)
        hits = relevant / size
        # Ahead of a relevant item lie the hits of earlier ties, and a share of those of its own.
        earlier = xp.where(place == start, relevant, 0).cumsum(axis=1) - relevant
        within = (place - start).astype("f4") * (relevant - 1) / xp.maximum(size - 1, 1)
        precision = (earlier + within + 1) / (place + 1).astype("f4")
        most = self.k if self.k and self.denominator == "at_most_k" else np.inf
        return xp.sum(hits * precision, axis=1) / xp.minimum(num_relevant, most)


@declared()
class AtK(MeanOverQueries):
    """The base of metrics that mean nothing without `k`."""

    k: int = setting(least=1, most=2**31 - 1)


@built_in()
class PrecisionAtK(AtK):
    """The share of the first `k` places that hold a relevant item. An empty place is a miss.

    >>> metric = PrecisionAtK(k=5)
    >>> metric.update([[1, 0, 1]], [[3, 2, 1]])
    >>> round(metric.get()[1], 4)
    0.4
    """

    default_name = "precision_at"

    def _per_query(self, rows: QueryRows, num_relevant: Array) -> Array:
        return self._hits(rows) / float(self.k or 1)


@built_in()
class RecallAtK(AtK):
    """The share of a query's relevant items that are among the first `k`.

    >>> metric = RecallAtK(k=2)
    >>> metric.update([[1, 0, 1]], [[3, 2, 1]])
    >>> metric.get()
    ('recall_at_2', 0.5)
    """

    default_name = "recall_at"

    def _per_query(self, rows: QueryRows, num_relevant: Array) -> Array:
        return self._hits(rows) / num_relevant


@built_in()
class HitRate(AtK):
    """The share of queries with a relevant item among the first `k`: trec_eval's "success".

    >>> metric = HitRate(k=1)
    >>> metric.update([[0, 1], [1, 0]], [[2, 1], [2, 1]])
    >>> metric.get()
    ('hit_rate_1', 0.5)
    """

    default_name = "hit_rate"

    def _per_query(self, rows: QueryRows, num_relevant: Array) -> Array:
        return self._at_first_hit(rows, xp.ones_like)

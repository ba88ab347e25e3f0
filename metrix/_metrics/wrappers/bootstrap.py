"""A confidence interval for any metric, from a state for each fold of the examples."""

from collections.abc import Iterable
from typing import Any, Unpack

import jax
import numpy as np

from metrix._core.base import leaves, pairs
from metrix._core.composite import CompositeEvalMetric
from metrix._core.metric import Metric, WrapperOptions, spec_of
from metrix._core.registry import MetricLike, built_in
from metrix._engine.state import MAX_STATE_BYTES
from metrix._metrics.wrappers.base import Wrapper, takes_one_pass, unstacked
from metrix._statistics.estimates import Estimate, leverage_of, moves_of, with_groups
from metrix._statistics.intervals import ends
from metrix._util import checks
from metrix._util.typing import Floats, PyTree, Totals
from metrix.accumulators import Count, merge
from metrix.accumulators._base import map_parts
from metrix.accumulators._folds import Dealt, Folds, all_but_each, fold_of
from metrix.accumulators._kept import MAX_FOLDS, KeptRows, kept_in
from metrix.inputs._base import Rows

_REPLICATES = 200
_FOLDS_BYTES, _FEWEST_FOLDS = 64 * 2**20, 16
# Where each fold takes a pass over the rows, there are no more than this.
_MOST_PASSES = 64


@built_in()
class Bootstrap(Wrapper):
    """A metric that also gives a confidence `interval`. Its value is the inner metric's.

    The first axis of a batch counts examples, which are taken to be independent. All rows within
    an example, such as its tokens, stay together, and so do examples that `update` is given one
    `cluster=` id for. The interval allows for a bad example that the sample missed.

    >>> metric = Bootstrap("accuracy")
    >>> metric.update([1] * 20, [1] * 20)
    >>> np.round(metric.interval(0.95), 2).tolist()
    [0.83, 1.0]

    Args:
        metric: a compiled metric, in any form that `create` takes. It is not changed. Given a
            composite or a `Collection`, this gives a copy of it in which every member has
            `intervals`.
        replicates: the most folds that the examples are dealt into, each of which takes the memory
            of one state. A metric with a large state gets fewer.
        seed: the same seed and examples give the same interval.
    """

    def __init__(
        self,
        metric: MetricLike,
        replicates: int = _REPLICATES,
        seed: int = 0,
        **options: Unpack[WrapperOptions],
    ) -> None:
        self.replicates = checks.whole("replicates", replicates, least=2)
        self.seed = checks.whole("seed", seed, least=0, most=2**32 - 1)
        super().__init__(metric, **options)
        if isinstance(self._inner, Bootstrap):
            raise TypeError("this metric is already a Bootstrap; pass the one inside it")
        self._num_folds = min(self.replicates, most_folds(self._inner))

    @classmethod
    def _around(
        cls, composite: CompositeEvalMetric, settings: dict[str, Any]
    ) -> CompositeEvalMetric:
        members = leaves(composite)
        # A derived value's interval leaves the same fold out of all members at once.
        if any(member._is_derived for member in members):
            fitting = [most_folds(each) for each in members if isinstance(each, Metric)]
            settings["replicates"] = min([settings.get("replicates", _REPLICATES), *fitting])
        return super()._around(composite, settings)

    @property
    def _reads_clusters(self) -> bool:
        return True

    @property
    def _keeps_rows(self) -> bool:
        """Rows that are kept are dealt when they are read, which takes no more memory."""
        return spec_of(self._inner).grows

    def empty(self) -> Totals:
        if self._keeps_rows:
            return {"whole": self._inner.empty()}
        weights, zero = Count.empty((self._num_folds,)), np.zeros((), np.float32)
        folds = Folds(self._stacked_empty(self._num_folds), weights, has_clusters=zero, clock=zero)
        return {"whole": self._inner.empty(), "folds": folds}

    def summarize(self, rows: Rows) -> Totals:
        if self._keeps_rows:
            weights = rows.weights.in_clusters(
                rows.cluster, fold_of(rows.cluster, MAX_FOLDS, self.seed)
            )
            return {"whole": self._inner.summarize(rows.with_weights(weights))}
        whole = self._inner.summarize(rows)
        parts, sizes = self._by_part(
            rows, fold_of(rows.cluster, self._num_folds, self.seed), self._num_folds
        )
        return {"whole": whole, "folds": Dealt.of(parts, sizes, rows.cluster, rows.weights.keep)}

    def _whole(self, state: Totals) -> PyTree:
        return state["whole"]

    def finalize(self, state: Totals) -> Any:
        return self._inner.finalize(state["whole"])

    def interval(self, level: float = 0.95, *, local: bool = False) -> tuple[Any, Any]:
        """`(low, high)` since `reset()`, or over the window, each shaped like the value of `get`.

        It holds the value. Its ends are NaN for fewer than two examples or clusters.
        """
        found = [ends(each, level) for each in self._estimates(local=local).values()]
        low, high = map(list, zip(*found, strict=True))
        return (low[0], high[0]) if len(found) == 1 else (low, high)

    def intervals(
        self, level: float = 0.95, *, local: bool = False, prefix: str = ""
    ) -> dict[str, tuple[float, float]]:
        """The same as `{name: (low, high)}`, under the names of `result`."""
        return self._intervals(level, local, prefix)

    def _estimates(self, *, local: bool) -> dict[str, Estimate]:
        """Each value by name. It raises or warns as reading them does."""
        inner, state = self._inner, self._read(local=local)
        values = pairs(*self._reading(state))
        with np.errstate(all="ignore"):
            weights, whole, rests = self._left_out(state.totals)
            pooled, supports = inner._finalize_all(whole), inner._supports(whole)
            without = [(inner._finalize_all(rest), inner._supports(rest)) for rest in rests]

        @np.errstate(all="ignore")
        def estimate(suffix: str, value: Any) -> Estimate:
            moves, sizes = moves_of(pooled[suffix], [x.get(suffix) for x, _ in without], weights)
            leverage = None
            if suffix in supports and np.count_nonzero(sizes) > 1:
                lacking = [each[suffix] for _, each in without]
                unused = [supports[suffix]] * (len(weights) - len(lacking))
                leverage = leverage_of(supports[suffix], lacking + unused)
            return Estimate.of(value, moves, sizes, inner._scale(suffix), leverage)

        found = {name: estimate(k, value) for k, (name, value) in zip(pooled, values, strict=True)}
        return with_groups(found, self.higher_is_better)

    def _left_out(self, state: Totals) -> tuple[Floats, PyTree, Iterable[PyTree]]:
        """The folds' weights, the whole state, and that less each fold that has rows."""
        if rows := kept_in(state):
            weights, others = rows.left_out(self._num_folds, self.seed)

            def holding(rest: KeptRows) -> PyTree:
                return map_parts(lambda part: rest if part is rows else part, state["whole"])

            return weights, state["whole"], map(holding, others)
        weights = state["folds"].weights.value.astype(np.float64)
        used = np.flatnonzero(weights)
        if not len(used):
            return weights, state["whole"], []
        parts = jax.tree.map(lambda x: x[used], state["folds"].parts)
        rests = unstacked(all_but_each(parts, self._stacked_empty(1)), len(used))
        # A whole that is merged from the folds has their rounding, which cancels in differences.
        first = jax.tree.map(lambda x: x[0, ...], parts)
        return weights, merge(rests[0], first), rests


def most_folds(metric: Metric) -> int:
    """How many folds a metric can afford. It is a power of two."""
    spec = spec_of(metric)
    is_one_pass = takes_one_pass(metric) and not spec.grows
    count = min(metric._innermost._most_folds, 2**20 if is_one_pass else _MOST_PASSES)
    while count > 2 and count * spec.num_bytes > (
        _FOLDS_BYTES if count > _FEWEST_FOLDS else MAX_STATE_BYTES // 2
    ):
        count //= 2
    return count

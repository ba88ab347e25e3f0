"""Whether labels and predictions move together."""

import numpy as np
from jax import Array

from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import NAMES, declared, setting
from metrix._kernels import verbatim
from metrix._metrics.classification import averaging
from metrix._metrics.mean_of import MeanOf
from metrix._util.arrays import xp
from metrix._util.typing import Floats, Value
from metrix.accumulators import Comoments
from metrix.accumulators._kept import KeptRows
from metrix.accumulators._moments import out_of_range
from metrix.inputs import Pairs
from metrix.inputs._numbers import PairRows


@built_in()
@declared(*NAMES, "average")
class PearsonCorrelation(Metric):
    """`cov(labels, preds) / (std(labels) std(preds))`, or NaN if either is constant.

    >>> metric = PearsonCorrelation()
    >>> metric.update([1, 2, 3], [6, 4, 2])
    >>> metric.get()
    ('pearsonr', -1.0)

    Args:
        average: it can only be "micro", which is MXNet's word for the value over all rows.
    """

    inputs = Pairs()
    default_name = "pearsonr"
    value_range = (-1, 1)
    _broken_value = 0
    higher_is_better = True
    __average: str = setting(default="micro", alias="average", kw_only=False)

    def _configure(self) -> None:
        averaging.check_pooled(self.__average)

    def empty(self) -> Comoments:
        return Comoments.empty()

    def summarize(self, rows: PairRows) -> Comoments:
        return Comoments.of(rows.exact_labels, rows.exact_preds, rows.weights)

    def finalize(self, state: Comoments) -> Value:
        spread = np.sqrt(state.x.squares.value * state.y.squares.value)
        return float(np.clip(state.products.value / spread, -1, 1))

    def _objection(self, state: Comoments) -> str | None:
        return out_of_range(state.x) or out_of_range(state.y)


@built_in("ccc")
@declared(without=["average"])
class ConcordanceCorrelation(PearsonCorrelation):
    """Lin's `2 cov / (var(labels) + var(preds) + (mean(labels) - mean(preds))²)`.

    Unlike Pearson's correlation, it falls with a bias or a wrong scale. The variances are the
    population's. It is NaN if both sides are the same constant.

    >>> metric = ConcordanceCorrelation()
    >>> metric.update([1, 3], [3, 5])
    >>> round(metric.get()[1], 4)
    0.3333
    """

    default_name = "concordance_correlation"

    def _configure(self) -> None:
        """It has no `average` to check."""

    def finalize(self, state: Comoments) -> Value:
        spread = state.x.variance + state.y.variance + (state.x.mean - state.y.mean) ** 2
        return float(np.clip(2 * state.covariance / spread, -1, 1))


@built_in("spearman")
class SpearmanCorrelation(Metric):
    """Pearson's correlation of the ranks, or NaN if either side is constant.

    Equal values share the mean of their ranks. It keeps its rows, at 32 bytes each, so it cannot be
    used inside `jit`.

    >>> metric = SpearmanCorrelation()
    >>> metric.update([1, 2, 3], [1, 10, 1000])
    >>> metric.get()
    ('spearmanr', 1.0)
    """

    inputs = Pairs(_is_verbatim=True)
    default_name = "spearmanr"
    value_range = (-1, 1)
    _broken_value = 0
    higher_is_better = True

    def empty(self) -> KeptRows:
        return KeptRows.empty(2 * verbatim.width(1))

    def summarize(self, rows: PairRows) -> object:
        words = [verbatim.encode(rows.exact_labels), verbatim.encode(rows.exact_preds)]
        return KeptRows.of(xp.hstack(words), rows.weights)

    def finalize(self, state: KeptRows) -> Value:
        values, weights = state.read()
        x, y = (_centred_ranks(verbatim.decode(v)[:, 0], weights) for v in np.hsplit(values, 2))
        spread = np.sqrt((weights @ x**2) * (weights @ y**2))
        return float(np.clip(weights @ (x * y) / spread, -1, 1))


def _centred_ranks(values: Floats, weights: Floats) -> Floats:
    """For each value, half of the weight below it less half of that above it."""
    _, place = np.unique(values, return_inverse=True)
    tied = np.bincount(place, weights)
    up_to = tied.cumsum()
    return np.asarray((up_to - tied / 2 - up_to[-1:] / 2)[place])


@built_in("cos_sim")
@declared()
class CosineSimilarity(MeanOf):
    """The mean cosine of the angle between a label's vector along `axis` and its prediction.

    A vector of zeros has a cosine of 0 with any other.

    >>> metric = CosineSimilarity()
    >>> metric.update([[1, 0], [0, 2]], [[3, 0], [1, 0]])
    >>> metric.get()
    ('cosine_similarity', 0.5)

    Args:
        axis: the axis that the vectors lie along.
    """

    default_name = "cosine_similarity"
    value_range = (-1, 1)
    _broken_value = 0
    higher_is_better = True
    inputs = Pairs(axis=-1)
    axis: int = setting(default=-1)

    def _per_row(self, rows: PairRows) -> Array:
        a, b = _scaled_to_one(rows.labels), _scaled_to_one(rows.preds)
        lengths = xp.sqrt(xp.sum(a * a, axis=1) * xp.sum(b * b, axis=1))
        return xp.where(lengths == 0, 0, xp.sum(a * b, axis=1) / lengths)


def _scaled_to_one(vectors: Array) -> Array:
    """Vectors whose squares can neither overflow nor vanish."""
    return vectors / xp.clip(abs(vectors).max(axis=1, keepdims=True), 2.0**-126, 2.0**126)

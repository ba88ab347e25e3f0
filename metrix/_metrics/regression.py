"""How close predicted numbers are to the labels. Every element is a row, unless said otherwise."""

from typing import Literal, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._core.base import Names
from metrix._core.metric import Metric, Options, RowOptions
from metrix._core.registry import built_in
from metrix._metrics.classification import averaging
from metrix._metrics.mean_of import MeanOf
from metrix._util import checks
from metrix._util.typing import Totals, Value
from metrix.accumulators import Average, Comoments, Moments, Sum
from metrix.inputs import Pairs
from metrix.inputs._numbers import PairRows


@built_in()
class MAE(MeanOf):
    """The mean of `|prediction - label|`.

    >>> metric = MAE()
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('mae', 2.0)
    """

    inputs = Pairs()
    higher_is_better = False

    def _per_row(self, rows: PairRows) -> Array:
        return abs(rows.errors)


@built_in()
class MSE(MeanOf):
    """The mean of `(prediction - label)²`.

    >>> metric = MSE()
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('mse', 5.0)
    """

    inputs = Pairs()
    higher_is_better = False

    def _per_row(self, rows: PairRows) -> Array:
        return rows.errors**2


@built_in()
class RMSE(MSE):
    """The square root of `MSE` over all rows.

    >>> metric = RMSE()
    >>> metric.update([0, 0], [1, 7])
    >>> metric.get()
    ('rmse', 5.0)
    """

    def finalize(self, state: Average) -> Value:
        return np.sqrt(state.value)


@built_in()
class MAPE(MeanOf):
    """The mean of `|prediction - label| / |label|`, as a fraction.

    As in scikit-learn, a label of zero counts as 2.2e-16, so that missing it reads huge.

    >>> metric = MAPE()
    >>> metric.update([4, 8], [5, 6])
    >>> metric.get()
    ('mape', 0.25)
    """

    inputs = Pairs()
    higher_is_better = False

    def _per_row(self, rows: PairRows) -> Array:
        return abs(rows.errors) / jnp.maximum(abs(rows.labels), 2.0**-52)


@built_in()
class R2(Metric):
    """One less the ratio of the squared errors to the labels' squared deviations from their mean.

    As in scikit-learn, constant labels give 1 if they are predicted exactly, and otherwise 0.

    >>> metric = R2()
    >>> metric.update([1, 2, 3, 4], [1.5, 1.5, 3.5, 3.5])
    >>> metric.get()
    ('r2', 0.8)

    Args:
        num_outputs: score each of this many entries of the last axis apart, and give their mean.
            By default, all elements are one series.
    """

    higher_is_better = True

    def __init__(self, *, num_outputs: int | None = None, **options: Unpack[Options]) -> None:
        is_pooled = num_outputs is None
        self._shape = () if is_pooled else (checks.whole("num_outputs", num_outputs, least=1),)
        self.inputs = Pairs() if is_pooled else Pairs(axis=-1, _length=num_outputs)
        super().__init__(**options)

    def empty(self) -> Totals:
        return {"labels": Moments.empty(self._shape), "errors": Sum.empty(self._shape)}

    def summarize(self, rows: PairRows) -> Totals:
        return {
            "labels": Moments.of(rows.exact_labels, rows.weights),
            "errors": Sum.of(rows.errors**2, rows.weights._inexact()),
        }

    def finalize(self, state: Totals) -> Value:
        errors, spread = state["errors"].value, state["labels"].squares.value
        return float(np.where(spread > 0, 1 - errors / spread, errors == 0).mean())


@built_in()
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
    higher_is_better = True

    def __init__(
        self,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
        average: Literal["micro"] = "micro",
        **options: Unpack[RowOptions],
    ) -> None:
        averaging.check_pooled(average)
        super().__init__(name, output_names, label_names, **options)

    def empty(self) -> Comoments:
        return Comoments.empty()

    def summarize(self, rows: PairRows) -> Comoments:
        return Comoments.of(rows.exact_labels, rows.exact_preds, rows.weights)

    def finalize(self, state: Comoments) -> Value:
        spread = np.sqrt(state.x.squares.value * state.y.squares.value)
        return float(np.clip(state.products.value / spread, -1, 1))


@built_in("cos_sim")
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
    higher_is_better = True

    def __init__(self, *, axis: int = -1, **options: Unpack[Options]) -> None:
        self.inputs = Pairs(axis=checks.whole("axis", axis))
        super().__init__(**options)

    def _per_row(self, rows: PairRows) -> Array:
        a, b = _scaled_to_one(rows.labels), _scaled_to_one(rows.preds)
        lengths = jnp.sqrt(jnp.sum(a * a, axis=1) * jnp.sum(b * b, axis=1))
        return jnp.where(lengths == 0, 0, jnp.sum(a * b, axis=1) / lengths)


def _scaled_to_one(vectors: Array) -> Array:
    """Vectors whose squares can neither overflow nor vanish."""
    return vectors / jnp.clip(abs(vectors).max(axis=1, keepdims=True), 2.0**-126, 2.0**126)

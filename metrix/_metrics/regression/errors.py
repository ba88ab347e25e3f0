"""Means of an error, over all elements or for each output, and its median and maximum."""

import dataclasses
import math

import numpy as np
from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import NAMES, declared, setting
from metrix._metrics.mean_of import MeanOf
from metrix._metrics.values import Max, Quantile
from metrix._util.arrays import xp
from metrix._util.typing import Shape, Value
from metrix.accumulators import Average, Extremes
from metrix.inputs import Pairs
from metrix.inputs._bounded import BoundedPairs
from metrix.inputs._numbers import PairRows


def per_output(pairs: Pairs, count: int | None) -> Pairs:
    """The inputs of a metric with this `num_outputs`, given those that it has without."""
    return dataclasses.replace(pairs, axis=-1, _length=count) if count else pairs


@declared(*NAMES)
class MeanError(MeanOf):
    """The base of metrics that average an error, which `_per_row` gives."""

    inputs = Pairs()
    higher_is_better = False
    value_range = (0, math.inf)
    __num_outputs: int | None = setting(default=None, least=1, alias="num_outputs")

    def _configure(self) -> None:
        self._shape: Shape = (self.__num_outputs,) if self.__num_outputs else ()
        self.inputs = per_output(self.inputs, self.__num_outputs)

    def empty(self) -> Average:
        return Average.empty(self._shape)


@built_in()
class MAE(MeanError):
    """The mean of `|prediction - label|`.

    >>> metric = MAE()
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('mae', 2.0)
    """

    def _per_row(self, rows: PairRows) -> Array:
        return abs(rows.errors)


@built_in()
class MSE(MeanError):
    """The mean of `(prediction - label)²`.

    >>> metric = MSE()
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('mse', 5.0)
    """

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
class MAPE(MeanError):
    """The mean of `|prediction - label| / |label|`, as a fraction.

    As in scikit-learn, a label of zero counts as 2.2e-16, so that missing it reads huge.

    >>> metric = MAPE()
    >>> metric.update([4, 8], [5, 6])
    >>> metric.get()
    ('mape', 0.25)
    """

    def _per_row(self, rows: PairRows) -> Array:
        return abs(rows.errors) / xp.maximum(abs(rows.labels), 2.0**-52)


@built_in()
class SMAPE(MeanError):
    """The mean of `2 |prediction - label| / (|prediction| + |label|)`, from 0 to 2.

    A label of zero that is predicted exactly has no error.

    >>> metric = SMAPE()
    >>> metric.update([0, 1], [0, 3])
    >>> metric.get()
    ('smape', 0.5)
    """

    value_range = (0, 2)

    def _per_row(self, rows: PairRows) -> Array:
        size = abs(rows.labels) / 2 + abs(rows.preds) / 2
        return xp.where(size == 0, 0, xp.where(xp.isinf(size), 2, abs(rows.errors) / size))


@built_in("wmape")
class WAPE(MeanError):
    """`sum(|prediction - label|) / sum(|label|)`, as a fraction; NaN or infinite without labels
    other than zero.

    >>> metric = WAPE()
    >>> metric.update([0, 8], [1, 7])
    >>> metric.get()
    ('wape', 0.25)
    """

    def empty(self) -> Average:
        return Average.empty((2, *self._shape))

    def _per_row(self, rows: PairRows) -> Array:
        return xp.stack([abs(rows.errors), abs(rows.labels)], axis=1)

    def finalize(self, state: Average) -> Value:
        errors, sizes = state.value
        return np.asarray(errors / sizes)


@built_in()
class MSLE(MeanError):
    """The mean of `(log(1 + prediction) - log(1 + label))²`. Both must lie above -1.

    >>> metric = MSLE()
    >>> metric.update([0, 1], [1, 3])
    >>> round(metric.get()[1], 4)
    0.4805
    """

    inputs = BoundedPairs(
        label_bounds=(-1 + 2.0**-24, math.inf),
        pred_bounds=(-1 + 2.0**-24, math.inf),
        bad_label="a label of -1 or less, which has no logarithm; mask it, or use another metric",
        bad_prediction="a prediction of -1 or less, which has no logarithm; clip predictions at 0",
    )

    def _per_row(self, rows: PairRows) -> Array:
        # As a ratio, the error keeps its digits however large the two numbers are.
        return xp.log1p(abs(rows.errors) / (1 + xp.minimum(rows.labels, rows.preds))) ** 2


@built_in("quantile_loss")
@declared()
class PinballLoss(MeanError):
    """The loss of a forecast of the quantile `q`: `q` for each unit that it is too low, and
    `1 - q` for each unit that it is too high.

    >>> metric = PinballLoss(q=0.75)
    >>> metric.update([10, 4], [6, 8])
    >>> metric.get()
    ('pinball_loss_0.75', 2.0)

    Args:
        q: the quantile that is forecast, from 0 to 1. At 0.5, this is half of `MAE`.
    """

    default_name = "pinball_loss"
    _variant_options = ("q",)
    q: float = setting(default=0.5, least=0, most=1)

    def _configure(self) -> None:
        self.default_name = f"pinball_loss_{self.q:.12g}"
        super()._configure()

    def _per_row(self, rows: PairRows) -> Array:
        return rows.errors * xp.where(rows.errors < 0, -self.q, 1 - self.q).astype(np.float32)


@built_in()
class MaxError(Max):
    """The greatest `|prediction - label|`.

    >>> metric = MaxError()
    >>> metric.update([1, 2], [2, 5])
    >>> metric.get()
    ('max_error', 3.0)
    """

    inputs = Pairs()
    default_name = "max_error"
    higher_is_better = False
    value_range = (0, math.inf)

    def summarize(self, rows: PairRows) -> Extremes:
        return Extremes.of(abs(rows.errors), rows.weights)


@built_in()
@declared(without=["q"])
class MedianAbsoluteError(Quantile):
    """The median of `|prediction - label|`, which is found as `Quantile` finds it.

    >>> metric = MedianAbsoluteError()
    >>> metric.update([0, 0, 0], [1, -2, 400])
    >>> metric.get()
    ('median_absolute_error', 2.0)

    Args:
        resolution: each power of two gets `2**resolution` bins. At 7, it is within 1%.
    """

    default_name = "median_absolute_error"
    higher_is_better = False
    value_range = (0, math.inf)
    _variant_options = ()

    def _configure(self) -> None:
        self.inputs, self.q = Pairs(), 0.5

    def _per_row(self, rows: PairRows) -> Array:
        return abs(rows.errors)

"""Losses for forecasts of counts and amounts, and for ensembles of forecasts."""

import math

import numpy as np
from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import limbs, wide
from metrix._metrics.mean_of import MeanOf
from metrix._metrics.regression.errors import MeanError
from metrix._util.arrays import indices_along, xp
from metrix.inputs._bounded import BoundedPairs
from metrix.inputs._numbers import PairRows
from metrix.inputs._samples import SampleRows, Samples

_LEAST_POSITIVE, _GREATEST = 2.0**-126, float(np.finfo(np.float32).max)


@built_in()
@declared()
class TweedieDeviance(MeanError):
    """The mean deviance of a Tweedie distribution, as scikit-learn's `mean_tweedie_deviance`.

    >>> metric = TweedieDeviance(power=1)
    >>> metric.update([0, 2], [1, 2])
    >>> metric.get()
    ('tweedie_deviance_1', 1.0)

    Args:
        power: 0 gives `MSE`, 1 Poisson's deviance and 2 the gamma's. None lies between 0 and 1.
            Unless it is 0, predictions must be positive. From 1 on, labels must not be negative,
            and from 2 on, they must be positive.
    """

    default_name = "tweedie_deviance"
    _variant_options = ("power",)
    power: float = setting(default=0.0)

    def _configure(self) -> None:
        if 0 < (power := self.power) < 1:
            raise ValueError(f"no Tweedie distribution has a power between 0 and 1; got {power}")
        self.default_name = f"tweedie_deviance_{power:.12g}"
        if power:
            least = -math.inf if power < 0 else 0 if power < 2 else _LEAST_POSITIVE
            self.inputs = BoundedPairs(
                label_bounds=(least, math.inf),
                pred_bounds=(_LEAST_POSITIVE, _GREATEST),
                bad_label=f"a label {'below 0' if power < 2 else 'of 0 or less'}, which "
                f"power={power:g} rules out; mask it, or pass a lower power",
                bad_prediction="a prediction that is not positive and finite; predict the mean "
                "itself, and not its logarithm",
            )
        super()._configure()

    @limbs.in_float64  # The terms nearly cancel when a prediction is good.
    def _per_row(self, rows: PairRows) -> Array:
        if not (p := self.power):
            return rows.errors**2
        y, mean = (wide.float64(x)[0] for x in (rows.exact_labels, rows.exact_preds))
        if p == 1:
            half = xp.where(y > 0, y * xp.log(y / mean), 0) - (y - mean)
        elif p == 2:
            half = (y / mean - 1) - xp.log(y / mean)
        else:
            half = xp.maximum(y, 0) ** (2 - p) / ((1 - p) * (2 - p))
            half += mean ** (1 - p) * (mean / (2 - p) - y / (1 - p))
        return xp.maximum(2 * half, 0).astype(np.float32)


@built_in()
class CRPS(MeanOf):
    """The continuous ranked probability score of an ensemble: `E|X - y| - E|X - X'| / 2`.

    Predictions have the labels' shape and a last axis for the ensemble's members, which a mask may
    cover one by one. For one member, it is `MAE`.

    >>> metric = CRPS()
    >>> metric.update([2], [[1, 3]])
    >>> metric.get()
    ('crps', 0.5)
    """

    inputs = Samples()
    higher_is_better = False
    value_range = (0, math.inf)

    def _per_row(self, rows: SampleRows) -> Array:
        # This is twice the mean pinball loss of the sorted members, in which nothing cancels.
        errors = xp.sort(xp.where(rows.present, rows.errors, np.inf), axis=1)
        below = indices_along(errors, 1).astype(np.float32) + 0.5
        losses = errors * (xp.where(errors > 0, rows.count - below, -below) / rows.count**2)
        return 2 * xp.where(below < rows.count, losses, 0).sum(axis=1)

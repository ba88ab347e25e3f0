"""Statistics of any values. Every element of the predictions is a row, and labels may be None."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from metrix import accumulators
from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import bins, verbatim, wide
from metrix._metrics.mean_of import MeanOf
from metrix._statistics.estimates import Scale
from metrix._util import checks
from metrix._util.typing import Floats, Totals, Value
from metrix.accumulators import Extremes, Histogram, Moments
from metrix.accumulators._kept import KeptRows
from metrix.accumulators._moments import out_of_range, too_light
from metrix.accumulators._spans import Spans
from metrix.inputs import Values
from metrix.inputs._base import Inputs
from metrix.inputs._numbers import ValueRows


@built_in()
class Mean(MeanOf):
    """The weighted mean, `sum(weight * value) / sum(weight)`.

    >>> metric = Mean()
    >>> metric.update(None, [1, 2, 6])
    >>> metric.get()
    ('mean', 3.0)
    """

    inputs = Values()
    _may_cancel = True

    def _per_row(self, rows: ValueRows) -> wide.Numbers:
        return rows.exact_values


@built_in()
class Loss(Mean):
    """The mean of a loss that the model has already computed. Lower is better.

    >>> metric = Loss()
    >>> metric.update(None, [0.5, 1.5])
    >>> metric.get()
    ('loss', 1.0)
    """

    higher_is_better = False


@built_in()
class Sum(Metric):
    """The weighted sum; 0 without rows.

    >>> metric = Sum()
    >>> metric.update(None, [1e9, 1, -1e9])
    >>> metric.get()
    ('sum', 1.0)
    """

    inputs = Values()
    is_total = True

    def empty(self) -> accumulators.Sum:
        return accumulators.Sum.empty()

    def summarize(self, rows: ValueRows) -> accumulators.Sum:
        return accumulators.Sum.of(rows.exact_values, rows.weights)

    def finalize(self, state: accumulators.Sum) -> Value:
        return state.value


class Extreme(Metric):
    inputs: Inputs = Values()

    def empty(self) -> Extremes:
        return Extremes.empty()

    def summarize(self, rows: Any) -> Extremes:
        return Extremes.of(rows.values, rows.weights)

    def _scale(self, suffix: str = "") -> Scale:
        return Scale(is_extreme=True)


@built_in()
class Min(Extreme):
    """The least value, as a float32.

    >>> metric = Min()
    >>> metric.update(None, [3, 1, 2], mask=[1, 0, 1])
    >>> metric.get()
    ('min', 2.0)
    """

    def finalize(self, state: Extremes) -> Value:
        return state.minimum


@built_in()
class Max(Extreme):
    """The greatest value, as a float32.

    >>> metric = Max()
    >>> metric.update(None, [3, 1, 2])
    >>> metric.get()
    ('max', 3.0)
    """

    def finalize(self, state: Extremes) -> Value:
        return state.maximum


@built_in()
@declared()
class Std(Metric):
    """The square root of the squared deviations from the mean, over the weight less `ddof`.

    >>> metric = Std()
    >>> metric.update(None, [1e9 + 1, 1e9 + 5])
    >>> metric.get()
    ('std', 2.0)

    Args:
        ddof: 0 for the standard deviation of the population, and 1 for that of a sample.
    """

    inputs = Values()
    _variant_options = ("ddof",)
    value_range = (0, math.inf)
    ddof: int = setting(default=0, least=0)

    def _configure(self) -> None:
        self.default_name = f"std_{self.ddof}" if self.ddof else "std"

    def empty(self) -> Moments:
        return Moments.empty()

    def summarize(self, rows: ValueRows) -> Moments:
        return Moments.of(rows.exact_values, rows.weights)

    def finalize(self, state: Moments) -> Value:
        freedom = state.weight.value - self.ddof
        return np.sqrt(state.squares.value / freedom) if freedom > 0 else np.nan

    def _objection(self, state: Moments) -> str | None:
        return too_light(state, self.ddof) or out_of_range(state)


@built_in()
@declared()
class Quantile(Metric):
    """The value below which a share `q` of the weight lies, from a histogram that needs no range.

    Where `q` falls exactly between two values, it is their mean, as with NumPy's
    `method="averaged_inverted_cdf"`. Each is found to within `2**-resolution` of its size, and
    exactly if no different value lies that close.

    >>> metric = Quantile(q=0.5)
    >>> metric.update(None, [1, 2, 3, 400])
    >>> metric.get()
    ('quantile_0.5', 2.5)

    Args:
        q: a share from 0 to 1, or a list of them for an array of values.
        resolution: each power of two gets `2**resolution` bins. At 7, the state takes 1.3 MB.
    """

    _variant_options: tuple[str, ...] = ("q",)
    _most_folds = 16
    _ways_to_shrink = "pass a lower resolution=; each step down halves it"
    q: float | Sequence[float] = setting(default=0.5)
    resolution: int = setting(default=7, least=0, most=14)
    exact: bool = setting(default=False)

    def _configure(self) -> None:
        self.inputs = Values(_is_verbatim=self.exact)
        shares = [checks.number("q", x, least=0, most=1) for x in np.ravel(self.q).tolist()]
        if not shares:
            raise ValueError("q is empty; pass one or more shares from 0 to 1")
        self.q = tuple(shares) if np.ndim(self.q) else shares[0]
        self.default_name = "quantile_" + "_".join(f"{share:.12g}" for share in shares)

    def _entry_names(self, name: str) -> Sequence[str]:
        return [f"{share:.12g}" for share in np.ravel(self.q)]

    def empty(self) -> Totals:
        if self.exact:
            return {"rows": KeptRows.empty(verbatim.width(1))}
        size = bins.num_bins(self.resolution)
        return {"weights": Histogram.empty(size), "spans": Spans.empty(size)}

    def _per_row(self, rows: Any) -> wide.Numbers:
        values: wide.Numbers = rows.exact_values
        return values

    def summarize(self, rows: Any) -> Totals:
        if self.exact:
            return {"rows": KeptRows.of(verbatim.encode(self._per_row(rows)), rows.weights)}
        values = wide.float32(self._per_row(rows))
        index, size = bins.float_bin(values, self.resolution), bins.num_bins(self.resolution)
        return {
            "weights": Histogram.of(index, rows.weights, size),
            "spans": Spans.of(index, values, rows.weights, size),
        }

    def _in_order(self, state: Totals) -> tuple[Floats, Floats, Floats]:
        """The weight, the least and the greatest value of each bin in use, or of each row."""
        if self.exact:
            table, weights = state["rows"].read()
            values = verbatim.decode(table)[:, 0].real
            order = values.argsort()
            return weights[order], values[order], values[order]
        used = np.flatnonzero(weights := state["weights"].value)
        low, high = (x[used].astype(np.float64) for x in (state["spans"].low, state["spans"].high))
        return weights[used], low, high

    def finalize(self, state: Totals) -> Value:
        weights, low, high = self._in_order(state)
        if not len(weights):
            return np.full(np.shape(self.q), np.nan)
        below = weights.cumsum()
        wanted = np.multiply(self.q, below[-1])

        def value_at(rank: Floats) -> Floats:
            at = np.minimum(np.searchsorted(below, rank), len(below) - 1)
            share = np.clip(1 - (below[at] - wanted) / weights[at], 0, 1)
            return np.asarray(
                np.where(low[at] == high[at], low[at], low[at] + share * (high[at] - low[at]))
            )

        # The slack keeps the rounding of `q` from deciding which side of a boundary it is on.
        return value_at(wanted * (1 - 1e-14)) / 2 + value_at(wanted * (1 + 1e-14)) / 2

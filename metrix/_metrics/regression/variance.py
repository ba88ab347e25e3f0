"""How much of the labels' variance the predictions account for."""

import dataclasses
import math

import numpy as np

from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import wide
from metrix._metrics.regression.errors import per_output
from metrix._util.typing import Totals, Value
from metrix.accumulators import Moments, Sum
from metrix.accumulators._moments import out_of_range
from metrix.inputs._layout import Arrays, Layout, squeezed
from metrix.inputs._numbers import PairRows, Pairs


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OneSeries(Pairs):
    """Pooling outputs would count the gaps between their means as variance that is explained."""

    def layout(self, arrays: Arrays) -> Layout:
        layout = super().layout(arrays)
        if len(squeezed(layout.rows)) > 1:
            raise ValueError(
                f"labels {layout.rows} have several numbers for each example; pass "
                f"num_outputs={layout.rows[-1]} for the mean of each output's score, as in "
                "scikit-learn, or pooled=True to take all elements as one series"
            )
        return layout


@built_in()
@declared()
class R2(Metric):
    """One less the ratio of the squared errors to the labels' squared deviations from their mean.

    As in scikit-learn, constant labels give 1 if they are predicted exactly, and otherwise 0.

    >>> metric = R2()
    >>> metric.update([1, 2, 3, 4], [1.5, 1.5, 3.5, 3.5])
    >>> metric.get()
    ('r2', 0.8)

    Args:
        num_outputs: score each of this many entries of the last axis apart, and give their mean.
        pooled: whether all elements are one series, such as a number for each token. Labels with
            several axes need this or `num_outputs`.
    """

    higher_is_better = True
    value_range = (-math.inf, 1)
    _broken_value = 0
    _not_in_state = ("pooled",)
    __num_outputs: int | None = setting(default=None, least=1, alias="num_outputs")
    __pooled: bool = setting(default=False, alias="pooled")

    def _configure(self) -> None:
        if self.__pooled and self.__num_outputs:
            raise ValueError("pooled=True takes all outputs as one series; leave num_outputs out")
        self._shape = (self.__num_outputs,) if self.__num_outputs else ()
        is_one_series = not (self.__pooled or self.__num_outputs)
        self.inputs = _OneSeries() if is_one_series else per_output(Pairs(), self.__num_outputs)

    def empty(self) -> Totals:
        return {"labels": Moments.empty(self._shape), "errors": Sum.empty(self._shape)}

    def summarize(self, rows: PairRows) -> Totals:
        return {
            "labels": Moments.of(rows.exact_labels, rows.weights),
            "errors": Sum.of(rows.errors**2, rows.weights.inexact()),
        }

    def finalize(self, state: Totals) -> Value:
        errors, spread = state["errors"].value, state["labels"].squares.value
        return float(np.where(spread > 0, 1 - errors / spread, errors == 0).mean())

    def _objection(self, state: Totals) -> str | None:
        return out_of_range(state["labels"])


@built_in()
class ExplainedVariance(R2):
    """One less the ratio of the errors' variance to the labels'. Unlike `R2`, it forgives a bias.

    As in scikit-learn, constant labels give 1 if the errors are constant too, and otherwise 0.

    >>> metric = ExplainedVariance()
    >>> metric.update([1, 2, 3, 4], [11.5, 11.5, 13.5, 13.5])
    >>> metric.get()
    ('explained_variance', 0.8)

    Args:
        num_outputs: score each of this many entries of the last axis apart, and give their mean.
        pooled: whether all elements are one series, such as a number for each token. Labels with
            several axes need this or `num_outputs`.
    """

    default_name = "explained_variance"

    def empty(self) -> Totals:
        return {"labels": Moments.empty(self._shape), "errors": Moments.empty(self._shape)}

    def summarize(self, rows: PairRows) -> Totals:
        errors = wide.difference(rows.exact_preds, rows.exact_labels)
        return {
            "labels": Moments.of(rows.exact_labels, rows.weights),
            "errors": Moments.of(errors, rows.weights),
        }

    def finalize(self, state: Totals) -> Value:
        return super().finalize(state | {"errors": state["errors"].squares})

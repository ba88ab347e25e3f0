"""The base of metrics that average one number for each row."""

import abc
from typing import Any

from metrix._core.metric import Metric
from metrix._kernels.wide import Numbers
from metrix._util.typing import Value
from metrix.accumulators import Average


class MeanOf(Metric):
    """A subclass says what to average in `_per_row`."""

    # Whether large values of opposite signs may meet, which takes a slower sum.
    _may_cancel = False

    @abc.abstractmethod
    def _per_row(self, rows: Any) -> Numbers:
        """What to average."""

    def empty(self) -> Average:
        return Average.empty()

    def summarize(self, rows: Any) -> Average:
        weights = rows.weights if self._may_cancel else rows.weights.inexact()
        return Average.of(self._per_row(rows), weights)

    def finalize(self, state: Average) -> Value:
        return state.value

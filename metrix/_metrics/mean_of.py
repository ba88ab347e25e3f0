"""The base of metrics that average one number for each row."""

import abc
from typing import Any

from metrix._core.metric import Metric
from metrix.accumulators import Average


class MeanOf(Metric):
    @abc.abstractmethod
    def _per_row(self, rows: Any) -> Any:
        """What to average."""

    def empty(self) -> Average:
        return Average.empty()

    def summarize(self, rows: Any) -> Average:
        return Average.of(self._per_row(rows), rows.weights)

    def finalize(self, state: Average) -> Any:
        return state.value

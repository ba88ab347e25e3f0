"""The one number that a search among models aims at."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator

from metrix._core.registry import MetricLike
from metrix._data.batch import Batch, with_host_labels
from metrix._data.tasks import Task, task_metrics
from metrix._models import wait_for
from metrix._models.base import Forward
from metrix._scoring.feeding import Scorer, check_read
from metrix._scoring.fidelity import Fidelity
from metrix._statistics.verdict import choose_metric
from metrix.quant._search.probe import output_of


class Objective:
    """Measures how much worse than `baseline` a model is on the batches that `read` gives anew.

    Attributes:
        name: the metric, or the figure such as "agreement", that is measured.
        baseline: its value for the baseline.
        members: the metrics, which tell what kind of outputs the models have.
    """

    def __init__(
        self,
        baseline: Forward,
        read: Callable[[], Iterator[Batch]],
        metrics: MetricLike | None,
        metric: str | None,
        task: Task | None,
    ) -> None:
        self._model, self._read, self._task = baseline, read, task
        self._metrics = task_metrics(metrics, task)
        scorer = self._score(baseline)
        self.members = scorer.members
        values, directions = scorer.values(), scorer.directions()
        ideals = self._follow(baseline, [next(self._read())]).differences()
        self.name = choose_metric({x: (values[x], directions[x]) for x in values}, ideals, metric)
        self._is_metric = self.name in values
        if self._is_metric:
            self.baseline, higher_is_better = float(values[self.name]), directions[self.name]
        else:
            ideal = ideals[self.name]
            self.baseline, higher_is_better = ideal.baseline, ideal.higher_is_better
        self._sign = -1 if higher_is_better else 1
        if not math.isfinite(self.baseline):
            raise ValueError(f"the float model's {self.name} is {self.baseline}, so it cannot drop")

    def drop(self, model: Forward) -> float:
        if self._is_metric:
            scorer = self._score(model)
            with warnings.catch_warnings(action="ignore"):  # NaN is just a trial that went badly.
                value = scorer.values()[self.name]
        else:
            fidelity = self._follow(model, self._read())
            value = fidelity.differences()[self.name].candidate
        # Rounded, so that 0.9 - 0.89 is within 0.01.
        drop = float(f"{self._sign * (value - self.baseline) + 0.0:.10g}")
        return math.inf if math.isnan(drop) else drop

    def _score(self, model: Forward) -> Scorer:
        scorer = Scorer(self._metrics)
        for batch in self._read():
            scorer.update(batch, wait_for(model(batch.inputs)))
            check_read(batch, scorer.members, has_figures=True)
        return scorer

    def _follow(self, model: Forward, batches: Iterable[Batch]) -> Fidelity:
        """The baseline runs again each time, since keeping its outputs could fill the memory."""
        fidelity = Fidelity(self.members, None, self._task)
        for batch in map(with_host_labels, batches):
            fidelity.add(output_of(self._model, batch), output_of(model, batch), batch)
        return fidelity

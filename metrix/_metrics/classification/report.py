"""Precision, recall and F1 of every class at once."""

import numpy as np

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._metrics.classification import averaging
from metrix._metrics.classification.outcomes import (
    FromOutcomes,
    Outcomes,
    ratio_or_zero,
)
from metrix._statistics.estimates import Scale
from metrix._statistics.support import Support
from metrix._util import text
from metrix._util.typing import Value
from metrix.accumulators import Histogram

_SCORES = ("precision", "recall", "f1")
_AVERAGES: tuple[averaging.Averaging, ...] = ("micro", "macro", "weighted")


@built_in("classification_report")
@declared()
class ClassificationReport(FromOutcomes):
    """Each class's precision, recall, F1 and support, and their averages over the classes.

    The values are named "report/precision", "report/f1_macro" and so on. With one label for each
    row, the micro averages are the accuracy.

    >>> metric = ClassificationReport(class_names=["cat", "dog"])
    >>> metric.update(["cat", "dog", "dog", "dog"], ["cat", "cat", "dog", "dog"])
    >>> metric.result()["report/precision/cat"]
    0.5
    >>> print(metric.table())
              precision  recall      f1  support
    cat          0.5000  1.0000  0.6667        1
    dog          1.0000  0.6667  0.8000        3
    micro        0.7500  0.7500  0.7500        4
    macro        0.7500  0.8333  0.7333        4
    weighted     0.8750  0.7500  0.7667        4
    """

    default_name = "report"
    higher_is_better = None
    multilabel: bool = setting(default=False)

    def finalize(self, state: Histogram) -> dict[str, Value]:
        outcomes = Outcomes.read(state)
        support, predicted = outcomes.labelled, outcomes.predicted
        seen = self._seen(outcomes)
        found: dict[str, Value] = {}
        for name, total in zip(
            _SCORES, (predicted, support, (predicted + support) / 2), strict=True
        ):
            scores = found[name] = ratio_or_zero(outcomes.hits, total)
            found[f"{name}_micro"] = ratio_or_zero(outcomes.hits.sum(), total.sum())
            for average in _AVERAGES[1:]:
                mean = averaging.over_classes(scores, average, support, seen)
                found[f"{name}_{average}"] = np.nan_to_num(mean)
        return found | {"support": support}

    def _supports(self, state: Histogram) -> dict[str, Support]:
        outcomes = Outcomes.read(state)
        behind = outcomes.predicted, outcomes.labelled, outcomes.labelled
        return {
            f"/{name}_{average}" if average else f"/{name}": averaging.support(rows, average)
            for name, rows in zip(_SCORES, behind, strict=True)
            for average in (None, *_AVERAGES)
        }

    def _scale(self, suffix: str = "") -> Scale:
        return Scale(0) if suffix.startswith("/support") else super()._scale(suffix)

    def table(self, *, local: bool = False) -> str:
        """The values since `reset()`, or over the window, as text with a line for each class."""
        pairs = self.get_name_value() if local else self.get_global_name_value()
        found = {name.rpartition("/")[2]: value for name, value in pairs}
        support = found["support"]
        lines = [["", *_SCORES, "support"]]
        for index, name in enumerate(self.inputs.class_names or range(len(support))):
            scores = (f"{found[score][index]:.4f}" for score in _SCORES)
            lines.append([str(name), *scores, f"{support[index]:,.10g}"])
        for average in _AVERAGES:
            scores = (f"{found[f'{score}_{average}']:.4f}" for score in _SCORES)
            lines.append([str(average), *scores, f"{support.sum():,.10g}"])
        return text.table(lines, of_numbers=True)

"""Checks that outputs are logits, or probabilities, where a caller or a metric says so."""

from collections.abc import Sequence

import numpy as np

from metrix._core.base import EvalMetric
from metrix._data.outputs import kept_positions, main_output
from metrix._engine.convert import from_torch, holds_numbers
from metrix._models import Outputs
from metrix._scoring.distances import ScoreKind
from metrix._util.typing import ArrayLike
from metrix.inputs import Classes

NOT_SCORES = "from_logits= is for class scores, which these outputs are not; drop it"


def class_inputs(members: Sequence[EvalMetric]) -> list[Classes]:
    """The inputs of those members that read one class for each row."""
    kinds = (getattr(member, "inputs", None) for member in members)
    return [kind for kind in kinds if isinstance(kind, Classes) and not kind.multilabel]


def watch(kind: ScoreKind, scores: ArrayLike, axis: int, mask: ArrayLike) -> None:
    """Add the rows that `mask` keeps, unless other processes hold some of them."""
    if getattr(scores, "is_fully_addressable", True):
        scores = np.asarray(from_torch(scores, "a model's output"))
        kind.add(kept_positions(np.moveaxis(scores, axis, -1), mask))


class LogitCheck(ScoreKind):
    """Holds one model's outputs to `from_logits`. Call `finish` after the last batch."""

    def update(self, outputs: Outputs, mask: ArrayLike, members: Sequence[EvalMetric]) -> None:
        if self.from_logits is None or self.has_negatives:
            return
        scores = main_output(outputs)
        if len(scores.shape) < 2 or not holds_numbers(scores):
            raise ValueError(NOT_SCORES)
        watch(self, scores, next((each.axis for each in class_inputs(members)), -1), mask)

"""How often a model gets a question right when it may answer several times."""

import dataclasses
import math

import numpy as np
from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import sort_keys, wide
from metrix._metrics.mean_of import MeanOf
from metrix._util.arrays import indices_along, picked, running_max, xp
from metrix._util.trees import are_batches
from metrix._util.typing import ArrayLike
from metrix.inputs._base import Encoder, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._class_names import holds_strings
from metrix.inputs._layout import Arrays, Layout
from metrix.inputs._samples import SampleRows, Samples
from metrix.inputs._texts import is_missing


@dataclasses.dataclass(frozen=True)
class Attempts(Samples):
    """Whether each sample is right. A question needs at least `k` of them."""

    k: int = 1
    _has_labels = False

    def layout(self, arrays: Arrays) -> Layout:
        layout = super().layout(arrays)
        if layout.items[0] < self.k:
            raise ValueError(
                f"there are {layout.items[0]} samples for each question, fewer than k={self.k}; "
                "pass values shaped (questions, samples), or a lower k"
            )
        return layout

    def rows(self, batch: TracedBatch, layout: Layout) -> SampleRows:
        return _AttemptRows(batch, layout, self.k)

    def explain(self, cause: Cause) -> str:
        own = {
            Cause.BAD_PREDICTION: "a value other than 0 or 1; pass whether each sample is right",
            Cause.TOO_FEW_SAMPLES: f"fewer than k={self.k} samples; draw more, or pass a lower k",
        }
        return own.get(cause, cause.explanation)

    def name_of(self, cause: Cause) -> str:
        return "too_few_samples" if cause is Cause.TOO_FEW_SAMPLES else super().name_of(cause)


class _AttemptRows(SampleRows):
    def __init__(self, batch: TracedBatch, layout: Layout, k: int) -> None:
        super().__init__(batch, layout)
        self._k = k

    def faults(self) -> dict[Cause, Array]:
        is_flag = wide.equals(self.samples, 0) | wide.equals(self.samples, 1)
        return super().faults() | {
            Cause.BAD_PREDICTION: self.any_sample(~is_flag),
            Cause.TOO_FEW_SAMPLES: self.count[:, 0] < self._k,
        }


@built_in("pass_at")
@declared("k", without=["ignore_label"])
class PassAtK(MeanOf):
    """The chance that any of `k` samples is right, as a mean over the questions.

    The values say whether each sample is right, and are shaped (questions, samples). With `c` right
    out of `n`, a question scores `1 - C(n - c, k) / C(n, k)` (Chen et al., 2021). A mask may cover
    single samples.

    >>> metric = PassAtK(2)
    >>> metric.update(None, [[1, 0, 0, 0], [0, 0, 0, 0]])
    >>> metric.name, round(metric.get()[1], 4)
    ('pass_at_2', 0.25)

    Args:
        k: how many tries count. Each question needs at least as many samples.
    """

    inputs = Attempts()
    higher_is_better = True
    value_range = (0, 1)
    _variant_options = ("k",)
    k: int = setting(default=1, least=1, kw_only=False)

    def _configure(self) -> None:
        self.default_name = f"pass_at_{self.k}"

    def _per_row(self, rows: SampleRows) -> Array:
        is_right = wide.equals(rows.samples, 1) & rows.present
        right = is_right.sum(axis=1, keepdims=True, dtype=np.float32)
        left = rows.count - np.arange(self.k, dtype=np.float32)[None]
        # All k draws must miss. As a sum of logarithms, a small chance keeps its digits.
        return -xp.expm1(xp.log1p(-xp.minimum(right / left, 1)).sum(axis=1))


@dataclasses.dataclass(frozen=True)
class _Answers(Samples):
    @property
    def encoder(self) -> Encoder:
        return _numbered

    def explain(self, cause: Cause) -> str:
        if cause is not Cause.NAN_PREDICTION:
            return cause.explanation
        return "a sample that is None or NaN; leave samples without an answer out with mask="


def _numbered(labels: ArrayLike, samples: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    """Gives equal strings equal numbers. Those need to hold only within a batch."""
    if are_batches(labels) and are_batches(samples) and len(labels) == len(samples):
        labels, samples = zip(*map(_numbered, labels, samples), strict=True)
        return list(labels), list(samples)
    if not (holds_strings(labels) or holds_strings(samples)):
        return labels, samples
    ids: dict[str, int] = {}

    def number(answer: object) -> float:
        if isinstance(answer, str):
            return ids.setdefault(answer, len(ids))
        if is_missing(answer):
            return math.nan
        raise TypeError(
            "answers must be all strings or all numbers, with as many samples for each question; "
            f"got {answer!r:.60} among strings"
        )

    numbers = np.vectorize(number, otypes=[np.float64])
    return numbers(np.asarray(labels, object)), numbers(np.asarray(samples, object))


@built_in()
@declared(without=["ignore_label"])
class MajorityVote(MeanOf):
    """The share of questions whose commonest answer is the right one. A tie goes to the first seen.

    Labels are the right answers, and predictions are shaped (questions, samples). Both hold numbers
    or both hold strings, which must match exactly. A mask may cover single samples.

    >>> metric = MajorityVote()
    >>> metric.update(["12", "7"], [["12", "15", "12"], ["9", "7", "8"]])
    >>> metric.get()
    ('majority_vote', 0.5)
    """

    inputs = _Answers()
    default_name = "majority_vote"
    higher_is_better = True
    value_range = (0, 1)

    def _per_row(self, rows: SampleRows) -> Array:
        # A stable sort puts equal answers in a run, which begins with the one seen first.
        keys = (*sort_keys.of(rows.samples), rows.present.astype(np.int32))
        order = xp.lexsort(keys).astype(np.int32)
        keys, place = sort_keys.at(keys, order, 1), indices_along(order, 1)
        goes_on = sort_keys.equal(keys, tuple(xp.roll(key, 1, axis=1) for key in keys))
        start = running_max(xp.where(goes_on, 0, place), 1)
        votes = (place - start + 1) * keys[-1]
        leads = votes == votes.max(axis=1, keepdims=True)
        winner = xp.where(leads, picked(order, start, 1), order.shape[1] - 1).min(axis=1)
        return picked(rows.errors == 0, winner[:, None], 1)[:, 0]

"""How much probability a classifier gives the label."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import NAMES, declared, setting
from metrix._metrics.classification.scores import ScoreSettings
from metrix._metrics.mean_of import MeanOf
from metrix._util.arrays import xp
from metrix._util.typing import ArrayLike, Value
from metrix.accumulators import Average
from metrix.inputs import Classes
from metrix.inputs._causes import Cause
from metrix.inputs._classes import ClassRows


@declared()
class _Eps:
    """As the last base of a metric, it puts this setting first for type checkers."""

    eps: float = setting(default=1e-12, least=0, most=1, kw_only=False)


@built_in("ce", "cross_entropy")
@declared("eps", *NAMES)
class CrossEntropy(MeanOf, ScoreSettings, _Eps):
    """The mean of `-log(p + eps)`, where `p` is the label's probability.

    >>> metric = CrossEntropy(from_logits=True)
    >>> metric.update([0, 1], [[2.0, 0.0], [1.0, 1.0]])
    >>> round(metric.get()[1], 4)
    0.41

    Args:
        eps: added to probabilities. Logits need none, and get none.
        soft_labels: whether labels are probabilities `y`, shaped like the scores. A row's loss is
            then `-sum(y * log(p + eps))`.
    """

    default_name = "cross-entropy"
    value_range = (0, math.inf)
    _is_continuous = True
    higher_is_better = False
    inputs = Classes(uses=("label_log_probability",))
    soft_labels: bool = setting(default=False)

    def _configure(self) -> None:
        if self.inputs.soft_labels:
            self.inputs = dataclasses.replace(self.inputs, uses=("probabilities",))

    def _built(self) -> None:
        if self.inputs.soft_labels and self.ignore_label is not None:
            raise ValueError("soft labels have no class to ignore; leave rows out with mask=")
        super()._built()

    def _per_row(self, rows: ClassRows) -> Array:
        if self.inputs.soft_labels:
            return self._soft_loss(rows)
        if self.inputs.from_logits:
            return -rows.label_log_probability
        return -xp.log(rows.label_score + self.eps)

    def _soft_loss(self, rows: ClassRows) -> Array:
        if self.inputs.from_logits:
            logits = rows.logits_below_top
            logs = logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))
        else:
            logs = xp.log(rows.probabilities + self.eps)
        return -xp.sum(xp.where(rows.labels > 0, rows.labels * logs.astype("f4"), 0), axis=1)


@built_in("nll_loss")
class NegativeLogLikelihood(CrossEntropy):
    """`CrossEntropy` by another name: the mean of `-log(p + eps)`.

    >>> metric = NegativeLogLikelihood(eps=0)
    >>> metric.update([1], [[0.0, 1.0]])
    >>> metric.get()
    ('nll-loss', 0.0)

    Args:
        eps: added to probabilities. Logits need none, and get none.
        soft_labels: whether labels are probabilities, shaped like the scores.
    """

    default_name = "nll-loss"


@declared()
class _IgnoredLabel:
    """As the last base of a metric, it puts this setting first for type checkers."""

    _ignore_label: float | None = setting(default=None, alias="ignore_label")


@built_in()
@declared("ignore_label", "axis", *NAMES)
class Perplexity(MeanOf, ScoreSettings, _IgnoredLabel):
    """`exp` of the mean of `-log(p)`, where `p` is the label's probability.

    Probabilities are floored at 1e-10; logits need no floor, and get none.

    >>> metric = Perplexity(ignore_label=-100)
    >>> metric.update([0, 1, -100], [[0.25] * 4] * 3)
    >>> round(metric.get()[1], 4)
    4.0
    """

    default_name = "perplexity"
    value_range = (1, math.inf)
    _is_continuous = True
    higher_is_better = False
    inputs = Classes(uses=("label_log_probability",))
    _ignore_label: float | None = setting(default=None, alias="ignore_label", kw_only=False)
    axis: int = setting(default=-1, kw_only=False)

    def _per_row(self, rows: ClassRows) -> Array:
        if self.inputs.from_logits:
            return -rows.label_log_probability
        return -xp.log(xp.maximum(rows.label_score, 1e-10))

    def finalize(self, state: Average) -> Value:
        return np.exp(state.value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _KnownTokens(Classes):
    """Labels that have an entry in a table. A model's logits may be padded beyond it."""

    num_tokens: int = 1

    @property
    def class_limit(self) -> int:
        return self.num_tokens

    def explain(self, cause: Cause) -> str:
        if cause is not Cause.BAD_LABEL:
            return super().explain(cause)
        return (
            f"a label that is not whole, or lies beyond the scores or the {self.num_tokens:,} "
            "entries of token_bytes; leave padding out with a mask or ignore_label="
        )


def _checked_lengths(given: ArrayLike) -> tuple[int, ...]:
    lengths = np.asarray(given)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise TypeError(f"token_bytes must list an integer for each token id; got {given!r:.60}")
    if lengths.min() < 0 or not lengths.any():
        raise ValueError("token_bytes must have lengths of 0 or more, and not only zeros")
    return tuple(lengths.tolist())


@built_in("bpb")
@declared("token_bytes", without=["class_names"])
class BitsPerByte(Perplexity):
    """The summed `-log2(p)` of the labels over their summed bytes.

    Unlike `Perplexity`, it compares models that have different tokenizers.

    >>> metric = BitsPerByte([1, 3])
    >>> metric.update([0, 1], [[0.5, 0.5]] * 2)
    >>> round(metric.get()[1], 4)
    0.5

    Args:
        token_bytes: for each token id, the length of its text in UTF-8. A special token has none,
            but its loss counts unless it is masked.
    """

    inputs = _KnownTokens(uses=("label_log_probability",))
    default_name = "bits_per_byte"
    value_range = (0, math.inf)
    token_bytes: Sequence[int] = setting(convert=_checked_lengths)

    def _configure(self) -> None:
        self.inputs = dataclasses.replace(self.inputs, num_tokens=len(self.token_bytes))
        self._arguments["token_bytes"] = list(self.token_bytes)

    def empty(self) -> Average:
        return Average.empty((2,))

    def _per_row(self, rows: ClassRows) -> Array:
        lengths = xp.take(np.array(self.token_bytes, np.float32), rows.labels, mode="clip")
        return xp.stack([super()._per_row(rows).astype(np.float32), lengths], axis=1)

    def finalize(self, state: Average) -> Value:
        loss, length = state.total.value
        return float(loss / (length * math.log(2)))

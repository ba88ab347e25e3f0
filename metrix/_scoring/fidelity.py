"""How closely one model's outputs follow another's, with no need of labels."""

import math
from collections.abc import Sequence

import numpy as np

from metrix._core.base import EvalMetric
from metrix._scoring.batch import Batch
from metrix._scoring.intervals import special
from metrix._scoring.outputs import kept_positions
from metrix._util.typing import ArrayLike, Floats, HostArray
from metrix.inputs import Classes

_CHUNK = 2**20  # This many values are widened at a time, so that float64 copies stay small.
_RULED_OUT = 1e3  # A logit this far below its row's largest has a probability of exactly 0.
_ASSUMED = (
    "Agreement and KL divergence take the outputs for class scores. For others, such as "
    "embeddings, go by the raw outputs' signal to noise."
)


class Noise:
    """The power of a reference's outputs, and that of another model's errors against them."""

    def __init__(self) -> None:
        self.count = 0
        self._signal = self._noise = 0.0

    def add(self, reference: HostArray, other: HostArray) -> None:
        reference, other = reference.ravel(), other.ravel()
        self.count += len(reference)
        for start in range(0, len(reference), _CHUNK):
            a, b = (each[start : start + _CHUNK].astype(np.float64) for each in (reference, other))
            counted = ~(np.isinf(a) & (a == b))  # Equal infinities rule out the same class.
            with np.errstate(all="ignore"):
                self._signal += float(np.sum(a**2, where=counted))
                self._noise += float(np.sum((a - b) ** 2, where=counted))

    @property
    def snr_db(self) -> float:
        """The ratio in decibels. It is infinite for equal outputs, and NaN if either has a NaN."""
        if self._noise == 0:
            return math.inf
        with np.errstate(all="ignore"):
            return float(10 * np.log10(self._signal / self._noise))


class Fidelity:
    """Measures the noise in any outputs, and a classifier's top-1 agreement and KL divergence.

    The metrics tell whether outputs are a classifier's, and along which axis. Without metrics,
    outputs with several axes are taken for class scores.
    """

    def __init__(self, members: Sequence[EvalMetric], from_logits: bool | None) -> None:
        kinds = [getattr(member, "inputs", None) for member in members]
        classes = [kind for kind in kinds if isinstance(kind, Classes) and not kind.multilabel]
        self._is_certain = bool(classes) or from_logits is not None
        if from_logits is None:
            from_logits = not any(each._takes_probabilities for each in classes)
        self._classes = classes[0] if classes else None
        self._may_classify = bool(classes) or all(kind is None for kind in kinds)
        self._from_logits = from_logits
        self._noise, self._logit_noise = Noise(), Noise()
        self._answers = self._same = self._distributions = 0
        self._divergence = 0.0

    def add(self, baseline: HostArray, candidate: HostArray, batch: Batch) -> None:
        pair, axis = [baseline, candidate], self._class_axis(baseline, batch.labels)
        if axis is not None:
            pair = [np.moveaxis(each, axis, -1) for each in pair]
        a, b = (kept_positions(each, batch.mask, own_axes=int(axis is not None)) for each in pair)
        if axis is not None:
            self._add_scores(a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]))
        elif self._classes and _reads_ids(self._classes):
            self._add_ids(a, b)
            return
        elif self._classes and (threshold := self._classes.threshold) is not None:
            with np.errstate(divide="ignore"):
                logit = np.log(threshold) - np.log1p(-threshold)
            self._add_ids(
                *(x > (logit if self._classes.from_logits else threshold) for x in (a, b))
            )
        self._noise.add(a, b)

    @property
    def agreement(self) -> float | None:
        return self._same / self._answers if self._answers else None

    @property
    def kl_divergence(self) -> float | None:
        """The mean of KL(baseline || candidate), in nats."""
        return max(self._divergence, 0.0) / self._distributions if self._distributions else None

    @property
    def snr_db(self) -> float | None:
        return self._noise.snr_db if self._noise.count else None

    @property
    def logit_snr_db(self) -> float | None:
        return self._logit_noise.snr_db if self._logit_noise.count else None

    @property
    def notes(self) -> tuple[str, ...]:
        """Embeddings have the shape of class scores, so a reader must know what was assumed."""
        return (_ASSUMED,) if self._distributions and not self._is_certain else ()

    def _class_axis(self, outputs: HostArray, labels: ArrayLike) -> int | None:
        axis = self._classes.axis if self._classes else -1
        if not self._may_classify or outputs.ndim < 2 or not -outputs.ndim <= axis < outputs.ndim:
            return None
        by_class = self._classes is not None and (
            self._classes.one_hot or self._classes.soft_labels
        )
        is_like_labels = getattr(labels, "size", None) == outputs.size and not by_class
        return None if is_like_labels or outputs.shape[axis] < 2 else axis

    def _add_ids(self, baseline: HostArray, candidate: HostArray) -> None:
        self._answers += baseline.size
        self._same += int(np.count_nonzero(baseline == candidate))

    def _add_scores(self, baseline: HostArray, candidate: HostArray) -> None:
        rows = max(1, _CHUNK // baseline.shape[1])
        for start in range(0, len(baseline), rows):
            a, b = (each[start : start + rows].astype(np.float64) for each in (baseline, candidate))
            answered = ~(np.isnan(a) | np.isnan(b)).any(axis=1)
            self._add_ids(np.where(answered, a.argmax(axis=1), -1), b.argmax(axis=1))
            with np.errstate(all="ignore"):
                log_a, log_b = self._log(a), self._log(b)
                terms = np.exp(log_a) * (log_a - log_b)
                self._divergence += float(np.sum(terms, where=log_a != -np.inf))
                if self._from_logits:
                    self._logit_noise.add(_centred(a), _centred(b))
            self._distributions += len(a)

    def _log(self, scores: Floats) -> Floats:
        logs: Floats = special().log_softmax(scores, 1) if self._from_logits else np.log(scores)
        return logs


def _centred(logits: Floats) -> Floats:
    """Each row less its mean. A class that is ruled out, as a mask does with -1e9, counts as 0."""
    possible = ~(logits < logits.max(axis=1, keepdims=True) - _RULED_OUT)
    return np.where(possible, logits - logits.mean(axis=1, keepdims=True, where=possible), 0)


def _reads_ids(classes: Classes) -> bool:
    """Whether a metric takes predictions that are shaped like the labels as class ids."""
    return classes.threshold is None and set(classes.uses) <= {"hit", "predicted"}

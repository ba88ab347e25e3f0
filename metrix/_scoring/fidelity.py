"""How closely one model's outputs follow another's, with no need of labels."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from metrix._core.base import EvalMetric
from metrix._engine.convert import holds_numbers
from metrix._scoring.batch import Batch, num_rows
from metrix._scoring.distances import Noise, centred, cosines, divergences
from metrix._scoring.outputs import kept_positions
from metrix._scoring.summaries import FoldedMean, Quantiles
from metrix._scoring.tasks import Task
from metrix._scoring.verdict import Difference
from metrix._util.messages import Message, Option
from metrix._util.typing import ArrayLike, Floats, HostArray, Shape
from metrix.inputs import Classes

FIGURES = ("agreement", "kl_divergence", "cosine")

_CHUNK = 2**16  # This many scores are widened at a time, so that float64 copies stay in the cache.
_ASSUMED = Message(
    "Agreement and KL divergence take the outputs for class scores, and the cosine takes them for "
    "embeddings. Go by the figure that fits the model, or for a text model, give ",
    Option("task", "next_token"),
    " or ",
    Option("task", "embedding"),
    ".",
)


class Fidelity:
    """Measures the noise in outputs that are numbers, and the `FIGURES` that suit them.

    The task and the metrics tell whether outputs are a classifier's, and along which axis. Without
    either, outputs with several axes are measured both as class scores and as embeddings.
    """

    def __init__(
        self, members: Sequence[EvalMetric], from_logits: bool | None, task: Task | None = None
    ) -> None:
        kinds = [getattr(member, "inputs", None) for member in members]
        classes = [kind for kind in kinds if isinstance(kind, Classes) and not kind.multilabel]
        has_classes = bool(classes) or task == "next_token"
        self._may_embed = task == "embedding" or not (
            has_classes or any(kinds) or from_logits is not None
        )
        self._may_classify = task != "embedding" and (has_classes or not any(kinds))
        if from_logits is None:
            from_logits = not any(each._takes_probabilities for each in classes)
        self._classes = classes[0] if classes and self._may_classify else None
        self._from_logits = from_logits
        self._noise, self._logit_noise = Noise(), Noise()
        self._agreement = FoldedMean(1.0, is_share=True)
        self._divergence, self._cosine = FoldedMean(0.0), FoldedMean(1.0)
        self._divergences = Quantiles()

    def add(self, baseline: HostArray, candidate: HostArray, batch: Batch) -> None:
        if not (holds_numbers(baseline) and holds_numbers(candidate)):
            if self._classes:  # The outputs are the names of classes.
                self._add_answers(baseline == candidate, batch)
            return
        if self._may_embed and baseline.ndim > 1 and baseline[:1].size > 1:
            self._add_embeddings(baseline, candidate, batch)
        if (axis := self._class_axis(baseline, batch.labels)) is not None:
            self._add_scores(
                np.moveaxis(baseline, axis, -1), np.moveaxis(candidate, axis, -1), batch
            )
            return
        if self._classes and _reads_ids(self._classes):
            self._add_answers(baseline == candidate, batch)
            return
        if self._classes and (threshold := self._classes.threshold) is not None:
            if self._classes.from_logits:
                with np.errstate(divide="ignore"):
                    threshold = np.log(threshold) - np.log1p(-threshold)
            self._add_answers((baseline > threshold) == (candidate > threshold), batch)
        self._noise.add(*(kept_positions(x, batch.mask, own_axes=0) for x in (baseline, candidate)))

    def differences(self) -> dict[str, Difference]:
        """Those of the `FIGURES` that were measured, each against its value for equal models."""
        means = zip(FIGURES, (self._agreement, self._divergence, self._cosine), strict=True)
        return {name: mean.difference() for name, mean in means if mean.count}

    def divergence_at(self, share: float) -> float | None:
        """A quantile of the positions' KL divergences."""
        return self._divergences.at(share) if self._divergence.count else None

    @property
    def num_positions(self) -> int:
        """How many distributions were compared: one for each example, or for each token."""
        return self._divergence.count

    @property
    def snr_db(self) -> float | None:
        return self._noise.snr_db if self._noise.count else None

    @property
    def logit_snr_db(self) -> float | None:
        return self._logit_noise.snr_db if self._logit_noise.count else None

    @property
    def notes(self) -> tuple[str, ...]:
        """Embeddings have the shape of class scores, so a reader must know what was assumed."""
        return (_ASSUMED,) if self._divergence.count and self._may_embed else ()

    def _class_axis(self, outputs: HostArray, labels: ArrayLike) -> int | None:
        axis = self._classes.axis if self._classes else -1
        if not self._may_classify or outputs.ndim < 2 or not -outputs.ndim <= axis < outputs.ndim:
            return None
        by_class = self._classes is not None and (
            self._classes.one_hot or self._classes.soft_labels
        )
        is_like_labels = getattr(labels, "size", None) == outputs.size and not by_class
        return None if is_like_labels or outputs.shape[axis] < 2 else axis

    def _add_answers(self, same: HostArray, batch: Batch) -> None:
        kept, examples = _kept(same.shape, batch)
        self._agreement.add(same.ravel()[kept], examples)

    def _add_scores(self, baseline: HostArray, candidate: HostArray, batch: Batch) -> None:
        kept, examples = _kept(baseline.shape[:-1], batch)
        pair = [each.reshape(-1, each.shape[-1]) for each in (baseline, candidate)]
        same, divergence = np.zeros((2, len(kept)))
        step = max(1, _CHUNK // baseline.shape[-1])
        for part in (slice(start, start + step) for start in range(0, len(kept), step)):
            a, b = (each[kept[part]].astype(np.float64) for each in pair)
            answered = ~(np.isnan(a) | np.isnan(b)).any(axis=1)
            same[part] = answered & (a.argmax(axis=1) == b.argmax(axis=1))
            divergence[part] = divergences(a, b, from_logits=self._from_logits)
            self._noise.add(a, b)
            if self._from_logits:
                self._logit_noise.add(centred(a), centred(b))
        self._agreement.add(same, examples)
        self._divergence.add(divergence, examples)
        self._divergences.add(divergence)

    def _add_embeddings(self, baseline: HostArray, candidate: HostArray, batch: Batch) -> None:
        """Compare one vector for each row. With three axes, that is the mean of its tokens'."""
        rows, tokens = len(baseline), baseline.shape[1] if baseline.ndim == 3 else 1
        leading = (rows, tokens) if baseline.ndim == 3 else (rows,)
        keep = np.zeros((rows, tokens, 1), bool)
        keep.ravel()[_kept(leading, batch)[0]] = True
        kept, examples = _kept((rows,), batch)

        def pooled(outputs: HostArray) -> Floats:
            # The sum points the same way as the mean.
            by_token = outputs.reshape(rows, tokens, -1)
            with np.errstate(invalid="ignore"):
                return np.asarray(by_token.sum(axis=1, dtype=np.float64, where=keep)[kept])

        self._cosine.add(cosines(pooled(baseline), pooled(candidate)), examples)


def _kept(shape: Shape, batch: Batch) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The flat indices of the positions in `shape` that the mask keeps, and each one's example.

    If the positions don't divide into examples, the whole batch counts as one.
    """
    size, rows = math.prod(shape), num_rows(batch)
    kept = kept_positions(np.arange(size).reshape(shape), batch.mask, own_axes=0).ravel()
    divides = size and shape and shape[0] % rows == 0
    return kept, kept // (size // rows) if divides else np.zeros_like(kept)


def _reads_ids(classes: Classes) -> bool:
    """Whether a metric takes predictions that are shaped like the labels as class ids."""
    return classes.threshold is None and set(classes.uses) <= {"hit", "predicted"}

"""How closely one model's outputs follow another's, with no need of labels."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from metrix._core.base import EvalMetric
from metrix._data.batch import Batch, num_rows
from metrix._data.outputs import kept_positions, on_host
from metrix._data.tasks import Task
from metrix._engine.convert import holds_numbers
from metrix._models.recorded.sketch import Sketch
from metrix._scoring import vocabulary
from metrix._scoring.distances import Noise, centred, cosines, normalizers
from metrix._scoring.divergence import Divergence
from metrix._scoring.feeding import with_rows
from metrix._scoring.logits import NOT_SCORES, class_inputs
from metrix._scoring.summaries import AGREEMENT, COSINE, FoldedMean, KeptPositions
from metrix._statistics.verdict import NO_DIVERGENCE, Difference
from metrix._util.typing import ArrayLike, Floats, HostArray, Shape
from metrix.inputs import Classes
from metrix.inputs._layout import fits_rows

FIGURES = ("agreement", "kl_divergence", "cosine")

_CHUNK = 2**16  # This many scores are widened at a time, so that float64 copies stay in the cache.
_ASSUMED = (
    "Agreement and KL divergence take the outputs for class scores, and the cosine takes them for "
    "embeddings. Go by the figure that fits the model, or for a text model, give "
    'task="next_token" or task="embedding".'
)


class Compared(NamedTuple):
    """What was found at each kept position of a batch. Pairs have the baseline's first.

    Attributes:
        shape: that of all positions.
        distances: between the two outputs, in `unit`.
        labels: the class ids, if the outputs are scores of those.
        log_probabilities: a pair, of the labels.
        answers: a pair, of the classes with the highest score.
    """

    shape: Shape
    positions: KeptPositions
    distances: Floats
    unit: str
    labels: HostArray | None = None
    log_probabilities: Floats = np.zeros((2, 0))
    answers: HostArray = np.zeros((2, 0))


class Fidelity:
    """Measures the noise in outputs that are numbers, and the `FIGURES` that suit them.

    The task and the metrics tell whether outputs are a classifier's, and along which axis. Without
    either, outputs with several axes are measured both as class scores and as embeddings.

    Attributes:
        num_positions: how many rows of class scores were compared: one for each example or token.
    """

    def __init__(
        self, members: Sequence[EvalMetric], from_logits: bool | None, task: Task | None = None
    ) -> None:
        kinds = [getattr(member, "inputs", None) for member in members]
        classes = class_inputs(members)
        has_classes = bool(classes) or task == "next_token"
        self._may_embed = task == "embedding" or not (
            has_classes or any(kinds) or from_logits is not None
        )
        self._may_classify = task != "embedding" and (has_classes or not any(kinds))
        said = (
            it.from_logits
            for it in classes
            if it.from_logits or it.takes_probabilities(has_class_axis=True)
        )
        declared = next(said, True if task == "next_token" else None)
        ignored = {getattr(each, "ignore_label", None) for each in with_rows(members)}
        self._ignore_label = ignored.pop() if len(ignored) == 1 else None
        self._classes = classes[0] if classes and self._may_classify else None
        self._from_logits = from_logits
        self.num_positions = 0
        self._noise, self._logit_noise = Noise(), Noise()
        self._agreement = FoldedMean(AGREEMENT)
        self._divergence, self._cosine = Divergence(from_logits, declared), FoldedMean(COSINE)

    def add(
        self, baseline: HostArray, candidate: HostArray, batch: Batch, sketch: Sketch | None = None
    ) -> Compared | None:
        """Measure a batch. With a `sketch`, the baseline's scores are only that one's."""
        are_numbers = holds_numbers(baseline) and holds_numbers(candidate)
        axis = self._class_axis(baseline, batch.labels) if are_numbers else None
        if axis is None and self._from_logits is not None:
            raise ValueError(NOT_SCORES)
        if not are_numbers:
            if self._classes:  # The outputs are the names of classes.
                self._add_answers(baseline == candidate, batch)
            return None
        found = None
        if self._may_embed and baseline.ndim > 1 and baseline[:1].size > 1:
            found = self._add_embeddings(baseline, candidate, batch)
        if axis is not None:
            a, b = (np.moveaxis(each, axis, -1) for each in (baseline, candidate))
            scored = self._add_scores(a, b, batch, sketch)
            return found if self._divergence.is_unclear else scored
        if self._classes and _reads_ids(self._classes):
            self._add_answers(baseline == candidate, batch)
            return None
        if self._classes and (threshold := self._classes.threshold) is not None:
            if self._classes.from_logits:
                with np.errstate(divide="ignore"):
                    threshold = np.log(threshold) - np.log1p(-threshold)
            self._add_answers((baseline > threshold) == (candidate > threshold), batch)
        if batch.weight is None and self._ignore_label is None:
            pair = [kept_positions(x, batch.mask, own_axes=0) for x in (baseline, candidate)]
        else:
            kept, _, weights, _ = self._kept(baseline.shape, batch)
            pair = [_amplified(x.reshape(-1, 1)[kept], weights) for x in (baseline, candidate)]
        self._noise.add(*pair)
        return found

    def absorb(self, other: Self) -> None:
        self.num_positions += other.num_positions
        for name in ("_noise", "_logit_noise", "_agreement", "_divergence", "_cosine"):
            getattr(self, name).absorb(getattr(other, name))

    def differences(self) -> dict[str, Difference]:
        """Those of the `FIGURES` that were measured, each against its value for equal models."""
        reading = self._divergence.reading
        means = zip(FIGURES, (self._agreement, reading and reading.mean, self._cosine), strict=True)
        return {name: mean.difference() for name, mean in means if mean and mean.count}

    def divergence_at(self, share: float) -> float | None:
        """A quantile of the positions' KL divergences. That of 1 is exact."""
        if not (reading := self._divergence.reading):
            return None
        return reading.quantiles.at(share) if share < 1 else reading.quantiles.greatest

    @property
    def snr_db(self) -> float | None:
        return self._noise.snr_db if self._noise.count else None

    @property
    def logit_snr_db(self) -> float | None:
        is_measured = self._logit_noise.count and self._divergence.has_logits
        return self._logit_noise.snr_db if is_measured else None

    @property
    def notes(self) -> tuple[str, ...]:
        """Embeddings have the shape of class scores, so a reader must know what was assumed."""
        applies = {_ASSUMED: self._may_embed, NO_DIVERGENCE: self._divergence.is_unclear}
        return tuple(note for note in applies if self.num_positions and applies[note])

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
        positions = self._kept(same.shape, batch)
        self._agreement.add(same.ravel()[positions.indices], positions)

    def _add_scores(
        self, baseline: HostArray, candidate: HostArray, batch: Batch, sketch: Sketch | None
    ) -> Compared:
        *leading, size = baseline.shape
        kept, _, weights, _ = positions = self._kept(tuple(leading), batch)
        pair = [each.reshape(-1, size) for each in (baseline, candidate)]
        labels = self._label_ids(batch.labels, len(pair[0]), size, kept)
        distances, answers = np.zeros(len(kept)), np.zeros((2, len(kept)), np.intp)
        own_scores = np.zeros((2, len(kept)))
        step = vocabulary.ROWS if size >= vocabulary.SMALLEST else max(1, _CHUNK // size)
        for part in (slice(start, start + step) for start in range(0, len(kept), step)):
            at, own = kept[part], None if labels is None else labels[part]
            is_a_run = at[-1] - at[0] == len(at) - 1  # A slice of rows needs no copy.
            a, b = (x[at[0] : at[-1] + 1] if is_a_run else x[at] for x in pair)
            if sketch is None:
                found = self._measure(a, b, own, None if weights is None else weights[part])
                likeliest = _answers(a)
            else:
                recorded = Sketch(*(x.reshape(len(pair[0]), *x.shape[2:])[at] for x in sketch))
                found, likeliest = self._estimate(recorded, a, b), recorded.ids[:, 0]
            distances[part], own_scores[:, part] = found
            answers[:, part] = likeliest, _answers(b)
        self._agreement.add((answers[0] == answers[1]) & (answers[0] >= 0), positions)
        self._divergence.commit(positions)
        self.num_positions += len(kept)
        return Compared(
            tuple(leading), positions, distances, "nats of KL", labels, own_scores, answers
        )

    @np.errstate(all="ignore")
    def _measure(
        self, a: HostArray, b: HostArray, labels: HostArray | None, weights: Floats | None
    ) -> tuple[Floats, Floats | float]:
        """Some rows' divergences, and both models' log-probabilities of their labels."""
        are_logits = self._divergence.watch(a, b)
        if sums := are_logits and a.shape[1] >= vocabulary.SMALLEST and vocabulary.summed(a, b):
            found, totals = self._divergence.take(sums.divergences), sums.normalizers
            for noise, powers in (
                (self._noise, sums.powers),
                (self._logit_noise, sums.centred_powers),
            ):
                signal, error = (powers if weights is None else powers * weights).sum(axis=1)
                noise.add_powers(signal, error, a.size)
        else:
            found, wide = self._divergence.measure(a, b), [x.astype(np.float64) for x in (a, b)]
            self._noise.add(*(_amplified(each, weights) for each in wide))
            self._logit_noise.add(*(_amplified(centred(each), weights) for each in wide))
            if labels is not None:
                a, b = self._divergence.as_logits(a, b)
                totals = np.array([normalizers(a), normalizers(b)])
        if labels is None:
            return found, 0
        return found, np.array([x[np.arange(len(x)), labels] for x in (a, b)]) - totals

    @np.errstate(all="ignore")
    def _estimate(self, sketch: Sketch, a: HostArray, b: HostArray) -> tuple[Floats, Floats]:
        """The same from a record. It has too few logits for the noise in them."""
        if not self._divergence.watch(a, b):
            b = self._divergence.as_logits(a, b)[1]
        b = b.astype(np.float32) if b.itemsize < 4 else b
        theirs = np.take_along_axis(b, sketch.ids, 1) - normalizers(b)[:, None]
        own_scores = np.array([sketch.log_probabilities[:, -1], theirs[:, -1]])
        return self._divergence.take(sketch.divergences(theirs)), own_scores

    def _label_ids(
        self, labels: ArrayLike, count: int, size: int, kept: HostArray
    ) -> HostArray | None:
        """The class at each kept position, if the labels are plainly that."""
        is_renumbered = self._classes is not None and self._classes.has_own_ids
        if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu" or is_renumbered:
            return None
        ids = labels.ravel()[kept] if labels.size == count else None
        return ids if ids is not None and ((ids >= 0) & (ids < size)).all() else None

    def _add_embeddings(self, baseline: HostArray, candidate: HostArray, batch: Batch) -> Compared:
        """Compare one vector for each row. With three axes, that is the mean of its tokens'."""
        rows, tokens = len(baseline), baseline.shape[1] if baseline.ndim == 3 else 1
        leading = (rows, tokens) if baseline.ndim == 3 else (rows,)
        keep = np.zeros((rows, tokens, 1), bool)
        keep.ravel()[self._kept(leading, batch).indices] = True
        positions = self._kept((rows,), batch)

        def pooled(outputs: HostArray) -> Floats:
            # A cosine ignores length, so the tokens' sum serves as their mean.
            by_token = outputs.reshape(rows, tokens, -1)
            with np.errstate(invalid="ignore"):
                return np.asarray(by_token.sum(1, np.float64, where=keep)[positions.indices])

        self._cosine.add(found := cosines(pooled(baseline), pooled(candidate)), positions)
        return Compared((rows,), positions, 1 - found, "1 less the cosine")

    def _kept(self, shape: Shape, batch: Batch) -> KeptPositions:
        """The positions in `shape` that count, as they do for the metrics."""
        size, rows, weights = math.prod(shape), num_rows(batch), None
        kept = kept_positions(np.arange(size).reshape(shape), batch.mask, own_axes=0).ravel()
        if self._ignore_label is not None and hasattr(batch.labels, "shape"):
            counted = spread(on_host(batch.labels) != self._ignore_label, shape)
            kept = kept if counted is None else kept[counted[kept] > 0]
        if batch.weight is not None:
            weights = spread(on_host(batch.weight), shape)
            if weights is None or not ((weights[kept] >= 0) & (weights[kept] < math.inf)).all():
                raise ValueError(
                    "a batch's weights must be finite, from 0 up, and shaped like the leading axes "
                    f"of {shape}; got the shape {np.shape(batch.weight)}"
                )
            kept = kept[weights[kept] > 0]
            weights = weights[kept]
        # If the positions don't divide into examples, the whole batch counts as one.
        divides = size and shape and shape[0] % rows == 0
        examples = kept // (size // rows) if divides else np.zeros_like(kept)
        clusters = None if batch.cluster is None else batch.cluster[examples]
        return KeptPositions(kept, examples, weights, clusters)


def spread(values: HostArray, shape: Shape) -> Floats | None:
    """A value for each flat position in `shape`, from those of its leading axes, if they fit."""
    size, values = math.prod(shape), np.asarray(values, np.float64)
    if values.size != size:
        values = np.asarray(values.mean(axis=tuple(range(len(shape), values.ndim))))
    if fits_rows(values.shape, shape[: values.ndim]):
        values = np.broadcast_to(values, shape[: values.ndim])
    return None if not values.size or size % values.size else values.repeat(size // values.size)


def _answers(scores: HostArray) -> HostArray:
    """Each row's class, or -1 if it has a NaN, which `argmax` finds first."""
    first = scores.argmax(axis=1)
    top = scores[np.arange(len(scores)), first]
    return np.where(top != top, -1, first)


def _amplified(rows: HostArray, weights: Floats | None) -> HostArray:
    """The rows, each with its power multiplied by its weight."""
    return rows if weights is None else rows * np.sqrt(weights)[:, None]


def _reads_ids(classes: Classes) -> bool:
    """Whether a metric takes predictions that are shaped like the labels as class ids."""
    return classes.threshold is None and set(classes.uses) <= {"hit", "predicted"}

"""A classifier's inputs: which shapes fit, and what its metrics may ask about each row."""

import dataclasses
import functools
import math
import operator
from typing import Self, cast

import jax
import numpy as np
from jax import Array

from metrix._kernels import limbs, order, sort_keys, wide
from metrix._kernels.row_stats import below_top, row_stats
from metrix._kernels.scores import Scores
from metrix._kernels.window import load
from metrix._util import checks
from metrix._util.arrays import indices_along, namespace, xp
from metrix._util.typing import AnyArray, Floats, Shape
from metrix.inputs._base import Encoder, Inputs, Rows, TracedBatch, unmasked
from metrix.inputs._causes import Cause
from metrix.inputs._class_names import (
    ClassNames,
    NameEncoder,
    are_numbers,
    checked_names,
    class_count,
    ids_among,
)
from metrix.inputs._layout import Arrays, Layout, by_row, find_axis, same_rows, without

_FROM_PROBABILITIES = ("label_log_probability", "confidence", "probabilities")
_FEATURES = ("hit", "predicted", "rank", "scores", *_FROM_PROBABILITIES)
_FROM_IDS = {"hit", "predicted"}
_NEED_CLASS_AXIS = {"rank", "label_log_probability"}
# The one threshold that a probability of zero is above. A curve's last point may have it.
BELOW_ZERO = -(2.0**-149)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classes(Inputs):
    """Class labels, with scores along a class axis, class ids, or one score for class 1.

    A metric with these inputs is given `ClassRows` to summarize.

    >>> import metrix
    >>> class MeanRank(metrix.Mean):
    ...     inputs = Classes(uses=("rank",))
    ...     def summarize(self, rows):
    ...         return metrix.accumulators.Average.of(rows.rank, rows.weights)
    >>> metric = MeanRank()
    >>> metric.update([0, 2], [[0.9, 0.1, 0.0], [0.5, 0.3, 0.2]])
    >>> metric.get()
    ('meanrank', 1.0)

    Args:
        uses: which members of `ClassRows` the metric reads, out of "hit", "predicted", "rank",
            "label_log_probability", "confidence", "scores" and "probabilities". Naming them lets
            the members of a composite find theirs in one pass over the scores.
        axis: the class axis.
        num_classes: how many classes there are. None takes any number.
        threshold: the probability above which one score for each row means class 1.
        from_logits: whether scores are logits.
        one_hot: whether labels are one-hot along the class axis.
        soft_labels: whether labels are probabilities along the class axis, which `labels` then
            holds.
        multilabel: whether each of `num_classes` entries along the class axis is a yes or no of
            its own. Each is then a row with two classes, and `column` says which entry it is.
        class_names: a name for each class, which gives their count. Labels and predicted classes
            may then be those strings. If the names are integers, they must be those integers.

    Raises:
        TypeError: if an argument has the wrong type.
        ValueError: if one is out of range, or two contradict each other.
    """

    uses: tuple[str, ...] = ("hit",)
    axis: int = -1
    num_classes: int | None = None
    threshold: float | None = None
    from_logits: bool = False
    one_hot: bool = False
    soft_labels: bool = False
    multilabel: bool = False
    class_names: ClassNames | None = None

    def __post_init__(self) -> None:
        uses = (self.uses,) if isinstance(self.uses, str) else self.uses
        object.__setattr__(self, "uses", tuple(checks.choice("uses", u, _FEATURES) for u in uses))
        object.__setattr__(self, "class_names", checked_names(self.class_names))
        object.__setattr__(self, "num_classes", class_count(self.num_classes, self.class_names))
        checks.whole("axis", self.axis)
        for name in ("from_logits", "one_hot", "soft_labels", "multilabel"):
            checks.flag(name, getattr(self, name))
        if self.num_classes is not None:
            checks.whole("num_classes", self.num_classes, least=1)
        elif self.multilabel:
            raise ValueError("multilabel=True needs num_classes, the number of labels")
        if self.one_hot + self.soft_labels + self.multilabel > 1:
            raise ValueError("pass only one of one_hot, soft_labels and multilabel")
        if self.threshold is not None:
            if self.threshold != BELOW_ZERO:
                checks.number("threshold, a probability,", self.threshold, least=0, most=1)
            if not self.multilabel and self.num_classes not in (None, 2):
                raise ValueError(
                    f"a threshold decides between two classes, not {self.num_classes}; leave it "
                    "out, or for rows with several labels pass multilabel=True"
                )

    def layout(self, arrays: Arrays) -> Layout:
        labels, preds = arrays.labels.shape, arrays.preds.shape
        one_score = self._takes_one_score
        if self.multilabel:
            axes = (find_axis(self.axis, "labels", labels),)
            if labels != preds or labels[axes[0]] != self.num_classes:
                raise ValueError(
                    f"multilabel labels {labels} and predictions {preds} must have one shape, "
                    f"with num_classes={self.num_classes} entries along axis {self.axis}"
                )
            return Layout(labels, axes, axes, axes, scores=one_score)

        by_class = self.one_hot or self.soft_labels
        label_axes = (find_axis(self.axis, "labels", labels),) if by_class else ()
        rows = without(labels, label_axes)
        is_shaped_alike = same_rows(rows, preds) or self._are_maps(rows, preds)
        if is_shaped_alike and not (set(self.uses) & _NEED_CLASS_AXIS or self.soft_labels):
            if by_class:
                self._check_count("labels", labels, labels[self.axis], binary=one_score)
            if one_score and self.num_classes not in (None, 2):
                raise ValueError(
                    f"predictions {preds} have one score for each row, but num_classes is "
                    f"{self.num_classes}; pass scores of shape {(*rows, self.num_classes)}"
                )
            return Layout(rows, label_axes, scores=one_score)

        if not self._fits(rows, preds, self.axis) or (by_class and labels != preds):
            raise ValueError(self._mismatch(labels, preds))
        axis = self.axis % len(preds)
        self._check_count("scores", preds, preds[axis], binary=self.threshold is not None)
        return Layout(rows, label_axes, (axis,), scores=True)

    def _are_maps(self, labels: Shape, preds: Shape) -> bool:
        """Whether both are pictures of one size, and one has a channel axis, as (N, 1, H, W)."""
        plain, with_channel = sorted((labels, preds), key=len)
        may_be_one_class = self.threshold is None and self.num_classes in (None, 1)
        is_scores = may_be_one_class and self._fits(labels, preds, self.axis)
        return len(plain) > 2 and with_channel == (plain[0], 1, *plain[1:]) and not is_scores

    @staticmethod
    def _fits(rows: Shape, scores: Shape, axis: int) -> bool:
        if not -len(scores) <= axis < len(scores):
            return False
        rest = without(scores, (axis % len(scores),))
        keeps_axis = len(rows) == len(scores) and rows[axis] == 1
        return (
            same_rows(rows, rest)
            or (keeps_axis and without(rows, (axis % len(rows),)) == rest)
            or (len(scores) == 2 and math.prod(rows) == rest[0])
        )

    def _check_count(self, name: str, shape: Shape, count: int, *, binary: bool) -> None:
        found = f"{name} of shape {shape} have {count} classes along axis {self.axis}"
        if count == 0:
            raise ValueError(found)
        if self.num_classes not in (None, count):
            raise ValueError(f"{found}, not {self.num_classes}; pass num_classes={count}")
        if binary and count != 2:
            raise ValueError(f"{found}, but one score or a threshold decides between only two")

    def _mismatch(self, labels: Shape, preds: Shape) -> str:
        message = f"labels {labels} don't fit predictions {preds}"
        if self.one_hot or self.soft_labels:
            return f"{message}; one-hot and soft labels have the scores' shape"
        if same_rows(labels, preds):
            return (
                f"{message}; this metric needs a score for each class, such as "
                f"({', '.join([*map(str, labels), 'classes'])}). For one-hot labels, pass "
                "one_hot=True"
            )
        axes = [axis for axis in range(len(preds)) if self._fits(labels, preds, axis)]
        if axes:
            return f"{message} with classes along axis {self.axis}; pass axis={axes[0]}"
        return f"{message}; scores have the labels' shape with one more axis, for the classes"

    def rows(self, batch: TracedBatch, layout: Layout) -> "ClassRows":
        return ClassRows(batch, layout, self)

    def flat(self) -> Self:
        return dataclasses.replace(self, axis=-1)

    @property
    def encoder(self) -> Encoder | None:
        reads_ids = not (self.one_hot or self.soft_labels)
        names = None if self.multilabel else self.class_names
        return NameEncoder(names, reads_ids, self._takes_one_score) if names else None

    @property
    def _takes_one_score(self) -> bool:
        """Whether predictions that are shaped like the labels are scores, and not class ids."""
        return self.threshold is not None or not set(self.uses) <= _FROM_IDS

    @property
    def has_own_ids(self) -> bool:
        """Whether the numbers that stand for classes are `class_names`, and not those from 0."""
        return are_numbers(self.class_names) and not (
            self.multilabel or self.one_hot or self.soft_labels
        )

    def to_ids(self, given: wide.Numbers) -> Array:
        return ids_among(self.class_names or (), given) if self.has_own_ids else wide.to_ids(given)

    def explain(self, cause: Cause) -> str:
        if self.encoder and cause in (Cause.BAD_LABEL, Cause.BAD_CLASS_ID):
            what = "a label" if cause is Cause.BAD_LABEL else "a predicted class"
            known = "class_names" if self.has_own_ids else "class_names or their ids"
            return f"{what} that is none of {known}; spell it as it is there"
        return cause.explanation

    def name_of(self, cause: Cause) -> str:
        return cause.name.lower()

    @property
    def class_limit(self) -> int:
        """What all class ids lie below."""
        return self.num_classes or 2**31

    @property
    def _reads_whole_rows(self) -> bool:
        return self.soft_labels or bool({"scores", "probabilities"} & set(self.uses))

    @property
    def padded_axes(self) -> Shape:
        is_open = self.num_classes is None and self.threshold is None
        return (1,) if is_open and not self._reads_whole_rows else ()

    @property
    def cost_on_numpy(self) -> int:
        return super().cost_on_numpy if self._reads_whole_rows else 1

    def takes_probabilities(self, *, has_class_axis: bool) -> bool:
        """Whether scores must lie in [0, 1]."""
        uses_them = self.threshold is not None or any(u in _FROM_PROBABILITIES for u in self.uses)
        return uses_them and not self.from_logits

    @property
    def wanted_stats(self) -> set[str]:
        """What `row_stats` must find for these rows."""
        uses = set(self.uses) - (set() if self.threshold is None else _FROM_IDS)
        needs = {
            "hit": "hit" in uses,
            "rank": "rank" in uses,
            "argmax": bool(uses & {"predicted", "confidence"}),
            "log_loss": "label_log_probability" in uses and self.from_logits,
            "improbable": self.takes_probabilities(has_class_axis=True),
        }
        return {name for name, is_needed in needs.items() if is_needed}


def logit(probability: float | Floats) -> Floats:
    """A threshold on the scale of logits."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.divide(probability, 1 - probability)))


class ClassRows(Rows):
    """What `summarize` receives for `Classes`.

    >>> import metrix
    >>> class ConfidenceWhenWrong(metrix.Mean):
    ...     inputs = Classes(uses=("hit", "confidence"))
    ...     def summarize(self, rows: ClassRows):
    ...         wrong = rows.weights.where(~rows.hit)
    ...         return metrix.accumulators.Average.of(rows.confidence, wrong)
    >>> metrix.evaluate(ConfidenceWhenWrong(), [0, 0], [[0.9, 0.1], [0.25, 0.75]])
    0.75

    Attributes:
        weights: which rows count and how much. Pass it to every accumulator.
        labels: the class ids, as int32.
        hit: whether the predicted class is the label.
        predicted: the class id given, the first highest score, or whether the score for class 1
            is above `threshold`.
        rank: how many classes come before the label's. Ties go to the lower index.
        label_log_probability: the logarithm of the label's probability.
        confidence: the highest probability.
        scores: of shape `(rows, classes)`, or `(rows,)` for one score, in at least float32.
        probabilities: the same through a softmax or a sigmoid, if they are logits.
        column: with `multilabel`, which of an example's entries the row is.
    """

    def __init__(self, batch: TracedBatch, layout: Layout, inputs: Classes) -> None:
        super().__init__(batch, layout)
        self._inputs = inputs
        self.has_class_axis = bool(layout.pred_axes) and not inputs.multilabel
        # Metrics share their work on a batch only if they number its classes alike.
        self._key = layout, inputs.has_own_ids and inputs.class_names
        self._label_ids, self._bad_label = batch.once((self._key, "labels"), self._read_labels)

    @property
    def labels(self) -> Array:
        if self._inputs.soft_labels:
            return wide.to_native(self._label_table).astype(np.float32)
        return self._label_ids

    @property
    def column(self) -> Array:
        columns = self._inputs.num_classes if self._inputs.multilabel else 1
        return indices_along(self._label_ids, 0) % (columns or 1)

    @property
    def hit(self) -> Array:
        self._require("hit")
        if self.has_class_axis and self._inputs.threshold is None and "argmax" not in self._stats:
            return xp.equal(self._stats["rank"], 0)
        return xp.equal(self._predicted, self._label_ids)

    @property
    def predicted(self) -> Array:
        self._require("predicted")
        return self._predicted

    @property
    def rank(self) -> Array:
        self._require("rank")
        return self._stats["rank"]

    @property
    def label_log_probability(self) -> Array:
        self._require("label_log_probability")
        if self._inputs.from_logits:
            return -self._stats["log_loss"]
        return xp.log(self.label_score)

    @property
    def confidence(self) -> Array:
        self._require("confidence")
        if not self.has_class_axis:
            return xp.maximum(self._probabilities, 1 - self._probabilities)
        top = self._shaped(self._stats["argmax"])
        if not self._inputs.from_logits:
            return order.widen(self._kernel.pick(top)).ravel()
        live = self._shaped(self.weights.keep)
        return xp.exp(-row_stats(self._kernel, top, live, {"log_loss"})["log_loss"]).ravel()

    @property
    def scores(self) -> Array:
        self._require("scores")
        return self._scores

    @property
    def probabilities(self) -> Array:
        self._require("probabilities")
        return self._probabilities

    @property
    def label_score(self) -> Array:
        return order.widen(self._kernel.pick(self._shaped(self._label_ids))).ravel()

    @property
    def _scores(self) -> Array:
        table: Array = by_row(order.widen(load(self._batch.arrays.preds)), self._layout.pred_axes)
        return table if self.has_class_axis else table.ravel()

    @property
    def exact_scores(self) -> wide.Numbers:
        """`scores` in the type that they were given in."""
        preds = self._batch.arrays.preds
        if isinstance(preds, wide.WordPairs):
            words = by_row(preds, self._layout.pred_axes).words
            return wide.WordPairs(
                words if self.has_class_axis else words.reshape(-1, 2), preds.dtype
            )
        table: Array = by_row(load(preds), self._layout.pred_axes)
        return table if self.has_class_axis else table.ravel()

    @property
    def score_of_class_1(self) -> wide.Numbers:
        """One score for each row of a binary problem. For two logits, it is their difference."""
        scores = self.exact_scores
        if not self.has_class_axis:
            return scores
        first, second = (jax.tree.map(operator.itemgetter(np.s_[:, i]), scores) for i in (0, 1))
        if not self._inputs.from_logits:
            return cast(wide.Numbers, second)
        lead = wide.subtract(second, first)
        return xp.where(xp.isnan(lead), 0, lead)  # Equal infinities are equally likely.

    @property
    def _probabilities(self) -> Array:
        if not self._inputs.from_logits:
            return self._scores
        if not self.has_class_axis:
            return 1 / (1 + xp.exp(-self._scores))
        odds = xp.exp(self.logits_below_top)
        return odds / odds.sum(axis=1, keepdims=True)

    @property
    def logits_below_top(self) -> Array:
        """Logits less the row's highest, which is defined for infinite ones too."""
        exact = self.exact_scores
        logits = below_top(exact, 1) if isinstance(exact, wide.WordPairs) else self._scores
        top = logits.max(axis=1, keepdims=True)
        return xp.where(logits == top, 0, logits - top)

    @property
    @limbs.in_float64
    def log_odds(self) -> Array:
        """Each class's softmax probability on the logit scale, where high ones don't round to 1.

        Equal rows must tie, though `exp` differs in its last bit between NumPy and devices. So
        this is rounded from float64.
        """
        logits = self.logits_below_top
        if logits.shape[1] == 2:
            return logits - logits[:, ::-1]
        is_top, odds = logits == 0, xp.exp(logits.astype(np.float64))
        below_top = xp.sum(xp.where(is_top, 0, odds), axis=1, keepdims=True)
        tops = xp.sum(is_top, axis=1, keepdims=True, dtype=odds.dtype)
        return (logits - xp.log(below_top + (tops - odds))).astype(logits.dtype)

    @property
    def _predicted(self) -> Array:
        if not self._layout.scores:
            return self._inputs.to_ids(self._given_ids).ravel()
        threshold = self._inputs.threshold
        if threshold is None and self.has_class_axis:
            return self._stats["argmax"]
        score, cut = self.score_of_class_1, 0.5 if threshold is None else float(threshold)
        cut = float(logit(cut)) if self._inputs.from_logits else cut
        if isinstance(score, wide.WordPairs) and score.dtype.kind == "f":
            bar: wide.Numbers = wide.pack(np.array(cut))
        else:
            score = order.widen(load(score))
            bar = namespace(score).asarray(cut, score.dtype)
        return sort_keys.above(sort_keys.of(score), sort_keys.of(bar)).astype("i4")

    @property
    def _given_ids(self) -> AnyArray:
        return by_row(self._batch.arrays.preds, self._layout.pred_axes)

    @property
    def _label_table(self) -> AnyArray:
        return by_row(self._batch.arrays.labels, self._layout.label_axes or ())

    def _require(self, feature: str) -> None:
        if feature not in self._inputs.uses:
            raise TypeError(f"to read rows.{feature}, name it in Classes(uses=...)")

    def _shaped(self, per_row: Array) -> Array:
        return per_row.reshape(without(self._batch.arrays.preds.shape, self._layout.pred_axes))

    @functools.cached_property
    def _kernel(self) -> Scores:
        scores, axis = self._batch.arrays.preds, self._layout.pred_axes[0]
        return Scores(scores, axis, self._width, self._batch.is_on_cpu)

    @property
    def _width(self) -> Array | None:
        width = self._batch.arrays.width
        return None if width is None else width[:, 0]

    @property
    def _stats(self) -> dict[str, Array]:
        return self._batch.once((self._key, "stats"), self._find_stats)

    def _find_stats(self) -> dict[str, Array]:
        """One pass over the scores, for all the metrics that read them."""
        alike = [each for each in self._batch.readers if each[1] == self._layout]
        readers = [inputs for inputs, _, _ in alike if isinstance(inputs, Classes)]
        wanted = set().union(*(reader.wanted_stats for reader in readers))
        if "hit" in wanted and "argmax" not in wanted:
            wanted.add("rank")
        masks = {id(mask): mask for _, _, mask in alike}.values()
        kept = (unmasked(mask, self._layout, self._label_ids) for mask in masks)
        live = functools.reduce(operator.or_, kept)
        if not any(reader.soft_labels for reader in readers):
            live = live & ~self._bad_label
        stats = row_stats(self._kernel, self._shaped(self._label_ids), self._shaped(live), wanted)
        return {name: each.ravel() for name, each in stats.items()}

    def _read_labels(self) -> tuple[Array, Array]:
        """Ids that are safe to index the scores with, and whether each stands in for a bad one."""
        arrays, layout = self._batch.arrays, self._layout
        ids = self._inputs.to_ids(self._label_table)
        if layout.label_axes and not layout.mask_axes:
            is_one_hot = xp.all((ids == 0) | (ids == 1), axis=1) & (ids.sum(axis=1) == 1)
            classes = indices_along(ids, 1)
            ids = xp.where(is_one_hot, xp.sum(ids * classes, axis=1, dtype=np.int32), -1)
        ids = ids.ravel()
        bad = ids < 0
        if self.has_class_axis:
            count = arrays.preds.shape[layout.pred_axes[0]]
            bad |= ids >= (count if self._width is None else self._width)
        return xp.where(bad, 0, ids), bad

    def has_label(self, label: float) -> tuple[Array, None]:
        if self._inputs.one_hot:
            return ~self._bad_label & wide.equals(self._label_ids, label), None
        return wide.equals(self._label_table, label).ravel(), None

    def faults(self) -> dict[Cause, Array]:
        inputs, layout = self._inputs, self._layout
        is_binary = inputs.multilabel or (layout.scores and not self.has_class_axis)
        count = 2 if is_binary else inputs.num_classes
        if count is None and inputs.one_hot:
            count = self._label_table.shape[1]
        last = min(count or inputs.class_limit, 2**31) - 1
        faults = {Cause.BAD_LABEL: self._bad_label | (self._label_ids > last)}
        if inputs.soft_labels:
            faults[Cause.BAD_LABEL] = ~xp.all((self.labels >= 0) & (self.labels <= 1), axis=1)

        if self.has_class_axis:
            nan, improbable = self._stats["nan"], self._stats.get("improbable")
        elif layout.scores:
            nan, improbable = xp.isnan(self._scores), (self._scores < 0) | (self._scores > 1)
        else:
            nan, improbable = xp.isnan(wide.float32(self._given_ids)).ravel(), None
            faults[Cause.BAD_CLASS_ID] = ~nan & ((self._predicted < 0) | (self._predicted > last))
        if improbable is not None and inputs.takes_probabilities(
            has_class_axis=self.has_class_axis
        ):
            faults[Cause.BAD_PROBABILITY] = improbable
        return faults | {Cause.NAN_PREDICTION: nan}

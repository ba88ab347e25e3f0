"""A classifier's inputs: which shapes mean scores, class ids or one score for each row."""

import dataclasses
import math
from typing import Self

from metrix._util import checks
from metrix.inputs._base import Inputs, Traced
from metrix.inputs._class_rows import FEATURES, ClassRows
from metrix.inputs._layout import Arrays, Layout, Shape, find_axis, same_rows, without

_FROM_IDS = {"hit", "predicted"}
_NEED_CLASS_AXIS = {"rank", "label_log_probability"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classes(Inputs):
    """Class labels, with scores along a class axis, class ids, or one score for class 1.

    Its rows offer `labels`, as int32, and whichever of these the metric names in `uses`:

    - `hit`: whether the predicted class is the label.
    - `predicted`: the class id given, the first highest score, or whether the score for class 1
      is above `threshold`.
    - `rank`: how many classes come before the label's.
    - `label_log_probability`: the logarithm of the label's probability.
    - `confidence`: the highest probability.
    - `scores`: of shape `(rows, classes)`, or `(rows,)` for one score, in at least float32.
    - `probabilities`: the same through a softmax or sigmoid, if they are logits.

    Args:
        uses: the names above. Metrics in a composite find theirs in one pass over the scores.
        axis: the class axis.
        num_classes: how many classes there are. None takes any number.
        threshold: the probability above which one score for each row means class 1.
        from_logits: whether scores are logits.
        one_hot: whether labels are one-hot along the class axis.
        soft_labels: whether labels are probabilities along the class axis, which `labels` then
            holds.
        multilabel: whether each of `num_classes` entries along the class axis is a yes or no of
            its own. Each is then a row with two classes, and `column` says which entry it is.
    """

    uses: tuple[str, ...] = ("hit",)
    axis: int = -1
    num_classes: int | None = None
    threshold: float | None = None
    from_logits: bool = False
    one_hot: bool = False
    soft_labels: bool = False
    multilabel: bool = False

    def __post_init__(self) -> None:
        uses = (self.uses,) if isinstance(self.uses, str) else self.uses
        object.__setattr__(self, "uses", tuple(checks.choice("uses", u, FEATURES) for u in uses))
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
            checks.number("threshold, a probability,", self.threshold, least=0, most=1)
            if not self.multilabel and self.num_classes not in (None, 2):
                raise ValueError(
                    f"a threshold decides between two classes, not {self.num_classes}; leave it "
                    "out, or pass multilabel=True if a row can have several labels"
                )

    def _layout(self, arrays: Arrays) -> Layout:
        labels, preds = arrays.labels.shape, arrays.preds.shape
        one_score = self.threshold is not None or not set(self.uses) <= _FROM_IDS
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
        if same_rows(rows, preds) and not (set(self.uses) & _NEED_CLASS_AXIS or self.soft_labels):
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

    def _rows(self, batch: Traced, layout: Layout) -> ClassRows:
        return ClassRows(batch, layout, self)

    def _flat(self) -> Self:
        return dataclasses.replace(self, axis=-1)

    @property
    def _class_limit(self) -> int:
        """What all class ids lie below."""
        return self.num_classes or 2**31

    @property
    def _takes_padding(self) -> bool:
        is_open = self.num_classes is None and self.threshold is None and not self.soft_labels
        return is_open and not {"scores", "probabilities"} & set(self.uses)

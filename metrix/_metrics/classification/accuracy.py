"""How often the label is the first class, or among the first few."""

from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import NAMES, declared, setting
from metrix._metrics.classification.scores import ScoreSettings
from metrix._metrics.mean_of import MeanOf
from metrix.inputs import Classes
from metrix.inputs._classes import ClassRows


@built_in("acc")
@declared("axis", *NAMES)
class Accuracy(MeanOf, ScoreSettings):
    """The share of rows whose predicted class is the label. Ties go to the lowest class index.

    Predictions are scores with a class axis, class ids shaped like the labels or, with a
    `threshold`, one score for class 1.

    >>> metric = Accuracy()
    >>> metric.update([0, 1, 1], [[0.3, 0.7], [0.0, 1.0], [0.4, 0.6]])
    >>> metric.get()
    ('accuracy', 0.6666666666666666)

    Args:
        num_classes: if given, labels and class ids must lie below it.
        threshold: the probability above which a score means class 1.
        from_logits: whether the scores that `threshold` judges are logits.
    """

    default_name = "accuracy"
    value_range = (0, 1)
    higher_is_better = True
    inputs = Classes()
    axis: int = setting(default=-1, kw_only=False)
    num_classes: int | None = setting(default=None)
    threshold: float | None = setting(default=None)

    def _per_row(self, rows: ClassRows) -> Array:
        return rows.hit


@built_in()
@declared()
class BinaryAccuracy(MeanOf, ScoreSettings):
    """The share of yes-or-no decisions that are right. Every element of the labels is one.

    >>> metric = BinaryAccuracy(threshold=0.5)
    >>> metric.update([[1, 0], [0, 1]], [[0.9, 0.6], [0.1, 0.8]])
    >>> metric.get()
    ('binary_accuracy', 0.75)

    Args:
        threshold: the probability above which a score means yes. Without it, predictions are 0
            or 1, or scores for the two classes.
        from_logits: whether the scores that `threshold` judges are logits.
        axis: the class axis, if there is one.
    """

    default_name = "binary_accuracy"
    value_range = (0, 1)
    higher_is_better = True
    inputs = Classes(num_classes=2)
    threshold: float | None = setting(default=None)

    def _per_row(self, rows: ClassRows) -> Array:
        return rows.hit


@declared()
class _TopK:
    """As the last base of a metric, it puts this setting first for type checkers."""

    top_k: int = setting(default=1, least=1, kw_only=False)


@built_in("top_k_acc")
@declared("top_k", *NAMES)
class TopKAccuracy(MeanOf, ScoreSettings, _TopK):
    """The share of rows with fewer than `top_k` classes ahead of the label's.

    A class is ahead if its score is higher, or equal and its index lower. So `top_k=1` is
    accuracy, and a constant model is never perfect.

    >>> metric = TopKAccuracy(top_k=2)
    >>> metric.update([0, 0, 1, 3], [[3, 3, 3, 3]] * 4)
    >>> metric.get()
    ('top_k_accuracy_2', 0.75)

    Args:
        top_k: how many classes count. Above the class count, every row is a hit.
        num_classes: if given, the scores must have this many.
        from_logits: it changes no rank, and is taken so that a composite can give it to all.
    """

    default_name = "top_k_accuracy"
    value_range = (0, 1)
    higher_is_better = True
    _variant_options = ("top_k",)
    inputs = Classes(uses=("rank",))
    num_classes: int | None = setting(default=None)

    def _configure(self) -> None:
        self.default_name = f"top_k_accuracy_{self.top_k}"

    def _per_row(self, rows: ClassRows) -> Array:
        return rows.rank < min(self.top_k, 2**31 - 1)

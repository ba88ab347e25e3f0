"""How well scores put the positives ahead of the negatives, from a state of a fixed size."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import order, score_bins, verbatim, wide
from metrix._kernels.window import load
from metrix._metrics.classification import averaging
from metrix._metrics.classification.averaging import Averaging
from metrix._metrics.classification.curves import (
    PrecisionRecallCurve,
    RocCurve,
    one_bound,
    precision_recall_point,
    roc_point,
)
from metrix._metrics.classification.outcomes import ratio_or_zero
from metrix._metrics.classification.ranked import (
    Ranked,
    by_score,
    from_histogram,
    from_rows,
    likely_error,
)
from metrix._metrics.classification.scores import ScoreSettings
from metrix._statistics.support import Support
from metrix._util import checks
from metrix._util.arrays import indices_along, xp
from metrix._util.typing import Floats, Totals, Value
from metrix.accumulators import Histogram
from metrix.accumulators._kept import KeptRows, as_words
from metrix.accumulators._spans import Spans
from metrix.accumulators._top import TopRows
from metrix.inputs import Classes
from metrix.inputs._classes import ClassRows, logit

_DEFAULT_RESOLUTION = 7
# How far off a value may be at that resolution or above. Each step below it doubles this.
_TOLERATED_ERROR = 1e-3
# Each class has room for this many rows times `2**resolution`, which is half its histogram's size.
_ROWS_PER_STEP = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RankedScores(Classes):
    """One score for each row may be any number. Logits of classes differ by a shift in each row."""

    def takes_probabilities(self, *, has_class_axis: bool) -> bool:
        return has_class_axis and not self.from_logits


@declared()
class Ranking(Metric, ScoreSettings):
    """The base of metrics that count each class's positives and negatives in bins of scores."""

    inputs = _RankedScores(uses=("scores",))
    default_name = ""
    _curve_type: ClassVar[type[RocCurve | PrecisionRecallCurve]]
    higher_is_better = True
    value_range = (0, 1)
    # Whether a long stream keeps its highest scores, since the value rests on their order.
    _keeps_top = False
    # The share of the negatives, from the highest score down, that the value rests on.
    _max_fpr = 1.0
    _variant_options = ("average",)
    _ways_to_shrink = "pass a lower resolution=; each step down halves it"
    num_classes: int | None = setting(default=None)
    average: Averaging = setting(default="auto")
    multilabel: bool = setting(default=False)
    resolution: int = setting(
        default=_DEFAULT_RESOLUTION, least=score_bins.MIN_BITS, most=score_bins.MAX_BITS
    )
    exact: bool = setting(default=False)

    def _configure(self) -> None:
        if self.average == "samples":
            raise ValueError('a ranking has no average="samples"; see MeanAveragePrecision')
        self.average = averaging.resolve(self.average, self.inputs, has_one_score=True)
        self.inputs = dataclasses.replace(self.inputs, num_classes=self.inputs.num_classes or 2)
        self.default_name = averaging.variant_name(self.default_name, self.average)
        self._columns = 1 if self.average in ("binary", "micro") else self.inputs.class_limit
        is_one_score = self.inputs.multilabel or self.average == "binary"
        self._scores_per_row = 1 if is_one_score else self.inputs.class_limit
        self._bins = score_bins.num_bins(self.resolution)

    def _state_arguments(self) -> dict[str, object]:
        return averaging.resolved_arguments(self, self.average)

    @abc.abstractmethod
    def _area(self, ranked: Ranked) -> float:
        """The value for one class; NaN if it has none."""

    @abc.abstractmethod
    def _swing(self, ranked: Ranked) -> Floats:
        """How far the order within each bin could move that value either way."""

    @abc.abstractmethod
    def _points(self, true: Floats, false: Floats) -> tuple[Floats, Floats]:
        """The curve's x and y, from the positives and the negatives at or above each threshold."""

    def empty(self) -> Totals:
        if self.exact:
            return {"rows": KeptRows.empty(2 + verbatim.width(self._scores_per_row))}
        capacity = _ROWS_PER_STEP << self.resolution
        return {
            "weights": Histogram.empty(self._columns * self._bins * 2),
            "spans": Spans.empty(self._columns * self._bins),
            "top": TopRows.empty(self._columns, capacity, 1 + verbatim.width(1)),
        }

    def summarize(self, rows: ClassRows) -> Totals:
        (scores, origin), weights = self._scores(rows), rows.weights
        words, size = verbatim.encode(scores, origin), self._columns * self._bins
        if self.exact:
            words = xp.column_stack([as_words(rows.labels), as_words(rows.column), words])
            return {"rows": KeptRows.of(words, weights)}
        is_positive, column, rounded = rows.labels == 1, rows.column, order.widen(load(scores))
        if len(scores.shape) == 2:
            column = indices_along(rounded, 1)
            is_positive = rows.labels[:, None] == column
        if origin is not None:
            rounded = xp.where(column == 0, origin - rounded, rounded)
        bins = score_bins.score_bin(rounded, self.resolution)
        keys = (bins + 1 if self._keeps_top else xp.ones_like(bins)).reshape(-1, self._columns)
        entries = [
            x.astype("u4").reshape(keys.shape) for x in (is_positive, *verbatim.apart(words))
        ]
        bins += column % self._columns * self._bins
        return {
            "weights": Histogram.of(bins * 2 + is_positive.astype(np.int32), weights, size * 2),
            "spans": Spans.of(bins, score_bins.witness(scores), weights, size),
            "top": TopRows.of(entries, keys, weights),
        }

    def _scores(self, rows: ClassRows) -> tuple[wide.Numbers, int | None]:
        """The scores to rank, one for each row or each class, and what class 0's is taken from.

        Given one score for two classes, class 0 has `1 - score` or `-logit`. A float32 would round
        that, so the subtraction is left to the host.
        """
        if self.inputs.multilabel or self.average == "binary":
            return rows.score_of_class_1, None
        if rows.has_class_axis:
            return rows.log_odds if self.inputs.from_logits else rows.exact_scores, None
        twice = jax.tree.map(lambda x: xp.stack([x, x], 1), rows.exact_scores)
        return twice, 0 if self.inputs.from_logits else 1

    def _ranked(self, state: Totals) -> list[Ranked]:
        if self.exact:
            table, weights = state["rows"].read()
            return from_rows(table, weights, self._columns)
        tables = state["weights"].value.reshape(self._columns, -1, 2)
        lows, highs = (
            x.reshape(self._columns, -1) for x in (state["spans"].low, state["spans"].high)
        )
        edges, found = score_bins.lower_edges(self.resolution), []
        for column, (table, low, high) in enumerate(zip(tables, lows, highs, strict=True)):
            floor, words, weights = state["top"].read(column)
            kept = by_score(verbatim.decode(words[:, 1:])[:, 0], words[:, 0] > 0, weights)
            below = floor if self._keeps_top or not floor else np.inf
            rest = from_histogram(table, edges, low, high, below)
            found.append(Ranked(*map(np.append, kept, rest)))
        return found

    def _averaged(self, values: list[float], ranked: list[Ranked]) -> Value:
        if self.average in ("binary", "micro"):
            return values[0]
        support = np.array([each.positives.sum() for each in ranked])
        return averaging.over_classes(np.array(values), self.average, support, ~np.isnan(values))

    def finalize(self, state: Totals) -> Value:
        ranked = self._ranked(state)
        return self._averaged([self._area(each) for each in ranked], ranked)

    def _supports(self, state: Totals) -> dict[str, Support]:
        # One positive or one negative in the wrong place spoils all of its pairs.
        rows = np.array([[x.positives.sum(), x.negatives.sum()] for x in self._ranked(state)])
        rows[:, 1] *= self._max_fpr
        if self.average is None:
            return {"": Support.of_any(rows)}
        weights = rows[:, 0] if self.average == "weighted" else rows[:, 0] > 0
        return {"": Support(rows.ravel(), np.repeat(weights / weights.sum(), 2))}

    def _swings(self, ranked: Ranked) -> Floats:
        return np.where(ranked.steps > 1, self._swing(ranked), 0)

    def _objection(self, state: Totals) -> str | None:
        # Rows from a checkpoint of version 1 have an infinite count, and are read as they were.
        if self.exact or state["top"].is_whole or np.isinf(state["top"].count).any():
            return None
        ranked = self._ranked(state)
        values = [self._area(each) for each in ranked]
        row_weight = state["weights"].value.sum() / state["top"].count.sum()
        errors = np.array([likely_error(each, self._swings(each), row_weight) for each in ranked])
        shares = np.diag(~np.isnan(values)).astype(np.float64)
        if self.average in ("macro", "weighted"):
            support = [each.positives.sum() if self.average == "weighted" else 1 for each in ranked]
            shares = (support @ shares)[None] / (support @ shares).sum()
        bound, bias, variance = np.nan_to_num(errors).T
        error = np.minimum(shares @ bound, shares @ bias + 3 * np.sqrt(shares**2 @ variance)).max()
        if not error > _TOLERATED_ERROR * 2 ** max(_DEFAULT_RESOLUTION - self.resolution, 0):
            return None
        return (
            f"reads about {np.round(self._averaged(values, ranked), 4)} but may be off by "
            f"{error:.2g}, since positives and negatives with different scores share bins of its "
            f"histogram; pass exact=True, or a resolution above {self.resolution}"
        )

    def curve(self, *, local: bool = False) -> Any:
        """`(false_positive_rate, true_positive_rate, thresholds)` or `(recall, precision,
        thresholds)` since `reset()`, or over the window; with a value for each class, a list of
        them.

        Each point counts the scores above its threshold, as `Precision(threshold=)` does. That is a
        probability if the scores are logits. The first threshold is infinite.
        """
        state, curves = self._read(local=local), []
        scale = 1 if self._is_readable(state) else np.nan
        for edges, positives, negatives, *_ in self._ranked(state.totals):
            with np.errstate(all="ignore"):
                edges = _thresholds(edges, from_logits=self.inputs.from_logits)
                x, y = self._points(*(np.append(0, w.cumsum()) for w in (positives, negatives)))
            curves.append(self._curve_type(x * scale, y * scale, np.append(np.inf, edges)))
        return curves[0] if self.average in ("binary", "micro") else curves

    def _of_each_curve(self, read: Callable[[Any], object], *, local: bool) -> Any:
        curves = self.curve(local=local)
        return list(map(read, curves)) if isinstance(curves, list) else read(curves)


def _thresholds(edges: Floats, *, from_logits: bool) -> Floats:
    """For each bin's lower edge, the highest threshold that a score on the edge is above."""
    below = np.nextafter(edges.astype(np.float32), np.float32(-np.inf)).astype(np.float64)
    below[:-1] = np.maximum(below[:-1], edges[1:])  # Scores of 64 bits may lie closer than that.
    if not from_logits:
        return below
    probabilities = 1 / (1 + np.exp(-below))
    for _ in range(4):  # Near 0.5 and 1, rounding may bring a probability back onto the edge.
        is_too_high = logit(probabilities).astype(np.float32) >= edges
        probabilities = np.where(is_too_high, np.nextafter(probabilities, 0), probabilities)
    return np.asarray(probabilities)


@built_in("roc_auc")
@declared()
class AUROC(Ranking):
    """The area under the ROC curve: the chance that a positive scores above a negative.

    Scores are any real number for class 1, or a probability or logit for each class. The value is
    exact for up to 16,384 rows. More are counted in bins, and reading raises if that may move it by
    over 1e-3. A class with no positives or no negatives reads NaN, and is left out of averages.
    `curve` gives the false positive rate as x and the true positive rate as y.

    Reading raises when the scores crowd into few bins, as 100 ± 0.1 do. The error is estimated as
    the bias from the trend across the bins, plus three standard deviations of the chance order
    within them, plus the worst case for scores that crowd into a bin. Each step of `resolution`
    doubles the state and the rows that stay exact, and each step below 7 doubles the error that is
    tolerated. With `average="micro"`, each score counts as a row.

    The histogram needs no range. Each power of two has its bins, or a quarter as many below 2^-32
    and above 2^16, and so does each power of two of the distance from 0.5 and from 1.

    >>> metric = AUROC()
    >>> metric.update([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> metric.get(), metric.error_bound()
    (('auroc', 0.75), 0.0)

    Args:
        num_classes: rank each of this many classes against the rest. Two are a binary problem,
            unless `average` says otherwise.
        resolution: each power of two gets `2**resolution` bins. At 7, a class takes 1.5 MB.
        max_fpr: if given, only the area up to this false positive rate counts. As in scikit-learn,
            it is rescaled so that chance reads 0.5 and a perfect ranking 1.
        from_logits: whether scores along a class axis are logits, and not probabilities.
    """

    default_name = "auroc"
    _curve_type = RocCurve
    max_fpr: float | None = setting(default=None, least=1e-12, most=1)

    def _configure(self) -> None:
        super()._configure()
        if self.max_fpr is not None and self.max_fpr < 1:
            self._max_fpr, self._keeps_top = self.max_fpr, True
            self.default_name += f"_to_fpr_{self.max_fpr:.12g}"

    def _counted(self, ranked: Ranked) -> tuple[Floats, Floats | float]:
        """The weight of each bin's negatives that lie within `max_fpr`, and their share of it."""
        negatives = ranked.negatives
        if self._max_fpr == 1:
            return negatives, 1.0
        room = self._max_fpr * negatives.sum() - (negatives.cumsum() - negatives)
        counted = np.clip(room, 0, negatives)
        return counted, ratio_or_zero(counted, negatives)

    def _area(self, ranked: Ranked) -> float:
        positives, (counted, share), fpr = ranked.positives, self._counted(ranked), self._max_fpr
        ahead = positives.cumsum() - positives * (1 - share / 2)
        area = float(ahead @ counted / (positives.sum() * ranked.negatives.sum()))
        return area if fpr == 1 else 1 - (fpr - area) / (fpr * (2 - fpr))

    def _points(self, true: Floats, false: Floats) -> tuple[Floats, Floats]:
        return false / false[-1], true / true[-1]

    def error_bound(self, *, local: bool = False) -> Value:
        """How far the value since `reset()`, or the window's, can be from the exact one.

        It holds for any data, as half the share of positive-negative pairs that lie in a bin of
        unequal scores.
        """
        state = self._read(local=local)
        ranked = self._ranked(state.totals)
        with np.errstate(all="ignore"):
            bounds = [self._swings(each).sum() + 0 * self._area(each) for each in ranked]
            bound = self._averaged(bounds, ranked) * (1 if self._has_value(state) else np.nan)
        return bound if np.ndim(bound) else float(bound)

    def _swing(self, ranked: Ranked) -> Floats:
        positives, (counted, share), fpr = ranked.positives, self._counted(ranked), self._max_fpr
        pairs = positives.sum() * ranked.negatives.sum() * fpr * (2 - fpr)
        return np.asarray(positives * counted * (1 - share / 2) / pairs)

    def at(self, *, fpr: float | None = None, tpr: float | None = None, local: bool = False) -> Any:
        """The best point of `curve` that meets one bound. Nothing is interpolated.

        Args:
            fpr: the highest false positive rate to accept.
            tpr: the lowest true positive rate to accept.
            local: whether to read the window, and not everything since `reset()`.

        Returns:
            The named tuple `(false_positive_rate, true_positive_rate, threshold)`, or a list with
            one for each class. It is NaN for a class without positives or negatives.
        """
        bound = one_bound(fpr=fpr, tpr=tpr)
        return self._of_each_curve(
            lambda x: roc_point(x, bound, is_on_fpr=tpr is None), local=local
        )

    def equal_error_rate(self, *, local: bool = False) -> Value:
        """The false positive rate where it equals the false negative rate, between the points of
        `curve`; with `num_classes`, an array with one for each class.
        """

        def crossing(curve: RocCurve) -> float:
            fpr, both = curve[0], curve[0] + curve[1]
            return np.nan if np.isnan(both).any() else float(np.interp(1, both, fpr))

        found = self._of_each_curve(crossing, local=local)
        return np.array(found) if isinstance(found, list) else float(found)


@built_in()
class AveragePrecision(Ranking):
    """The mean, over the positives, of the precision at each one's score.

    Scores are read and counted as for `AUROC`, but the highest 8,000 or so always stay exact. Equal
    ones are one threshold, as in scikit-learn. A class with no positives reads NaN, and is left out
    of averages. `curve` gives recall as x and precision as y.

    >>> metric = AveragePrecision()
    >>> metric.update([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> round(metric.get()[1], 4)
    0.8333

    Args:
        num_classes: rank each of this many classes against the rest. Two are a binary problem,
            unless `average` says otherwise.
        resolution: each power of two gets `2**resolution` bins.
        from_logits: whether scores along a class axis are logits, and not probabilities.
    """

    default_name = "average_precision"
    _keeps_top = True
    _curve_type = PrecisionRecallCurve

    def _area(self, ranked: Ranked) -> float:
        _, positives, negatives, steps, _ = ranked
        if not positives.any():
            return np.nan
        # A positive counts itself and its ties. The lightest bin stands in for one row's weight.
        own = np.clip(positives[positives > 0].min(), positives / steps, positives)
        other_positives = positives - own
        others = other_positives + (negatives - negatives / steps)
        found, seen = positives.cumsum(), (positives + negatives).cumsum()
        # The mean of the precision as it moves evenly from the top of a bin to its bottom.
        growth = others / (seen - others)
        inertia = np.where(growth > 0, np.log1p(growth) / growth, 1)
        at_top = (found - other_positives) / (seen - others)
        mixed = at_top * inertia + np.where(growth > 0, other_positives / others, 0) * (1 - inertia)
        return float(np.where(positives > 0, mixed, 0) @ positives / positives.sum())

    def _swing(self, ranked: Ranked) -> Floats:
        positives, negatives = ranked.positives, ranked.negatives
        # The middle one of a bin's positives has none of its negatives ahead of it, or all.
        found, seen = positives.cumsum(), (positives + negatives).cumsum()
        behind = np.where(
            positives > 0, (positives - positives[positives > 0].min(initial=np.inf)) / 2, 0
        )
        found, seen = found - behind, seen - behind
        spread = np.where(positives > 0, found / (seen - negatives) - found / seen, 0)
        return np.asarray(spread / 2 * positives / positives.sum())

    def _points(self, true: Floats, false: Floats) -> tuple[Floats, Floats]:
        return true / true[-1], np.append(1, true[1:] / (true + false)[1:])

    def at(
        self, *, precision: float | None = None, recall: float | None = None, local: bool = False
    ) -> Any:
        """The best point of `curve` that meets one bound. Nothing is interpolated.

        Args:
            precision: the lowest precision to accept. If no threshold reaches it, the point has a
                recall of 0, a precision of NaN and an infinite threshold.
            recall: the lowest recall to accept.
            local: whether to read the window, and not everything since `reset()`.

        Returns:
            The named tuple `(recall, precision, threshold)`, or a list with one for each class. It
            is NaN for a class without positives.
        """
        bound = one_bound(precision=precision, recall=recall)
        return self._of_each_curve(
            lambda x: precision_recall_point(x, bound, is_on_recall=precision is None), local=local
        )

    def best_threshold(self, *, beta: float = 1.0, local: bool = False) -> Value:
        """The threshold with the highest F-score, to pass on as in `F1(threshold=...)`.

        Of equally good ones it is the highest. It is NaN for a class without positives.

        Args:
            beta: how many times as much recall counts as precision.
            local: whether to read the window, and not everything since `reset()`.

        Returns:
            The threshold, or with `num_classes`, an array with one for each class.
        """
        square, curves = (
            checks.number("beta", beta, least=0, most=1e100) ** 2,
            self.curve(local=local),
        )

        def best(recall: Floats, precision: Floats, thresholds: Floats) -> float:
            scores = np.nan_to_num(ratio_or_zero(precision * recall, square * precision + recall))
            return float(thresholds[scores.argmax()]) if scores.any() else np.nan

        return (
            np.array([best(*each) for each in curves])
            if isinstance(curves, list)
            else best(*curves)
        )

"""How well scores put the positives ahead of the negatives, from a histogram of fixed size."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._core.metric import Metric, Options
from metrix._core.registry import built_in
from metrix._kernels import score_bins
from metrix._metrics.classification import averaging
from metrix._metrics.classification.averaging import Averaging
from metrix._metrics.classification.outcomes import ratio_or_zero
from metrix._util import checks
from metrix._util.typing import Floats, HostArray, Totals, Value
from metrix.accumulators import Histogram
from metrix.accumulators._kept import KeptRows
from metrix.accumulators._spans import Spans
from metrix.inputs import Classes
from metrix.inputs._class_names import class_count
from metrix.inputs._classes import ClassRows, logit

_TOLERATED_ERROR = 0.01


class Ranked(NamedTuple):
    """One class against the rest: the bins that hold any weight, highest scores first.

    If the rows were kept, each different score is a bin.

    Attributes:
        edges: each bin's lower edge.
        positives: the weight of its positives.
        negatives: that of its negatives.
        low: its lowest score, or its edge if that is not known.
        high: its highest score, likewise.
    """

    edges: HostArray
    positives: Floats
    negatives: Floats
    low: HostArray
    high: HostArray


class RocCurve(NamedTuple):
    false_positive_rate: Floats
    true_positive_rate: Floats
    thresholds: Floats


class PrecisionRecallCurve(NamedTuple):
    recall: Floats
    precision: Floats
    thresholds: Floats


class Ranking(Metric):
    """The base of metrics that count each class's positives and negatives in bins of scores."""

    inputs: Classes
    default_name: str
    _curve_type: type[RocCurve | PrecisionRecallCurve]
    higher_is_better = True
    _variant_options = ("average",)
    _ways_to_shrink = "pass a lower resolution=; each step down halves it"

    def __init__(
        self,
        *,
        num_classes: int | None = None,
        average: Averaging = "auto",
        multilabel: bool = False,
        resolution: int = 7,
        exact: bool = False,
        from_logits: bool = False,
        axis: int = -1,
        one_hot: bool = False,
        class_names: Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.resolution = checks.whole(
            "resolution", resolution, least=score_bins.MIN_BITS, most=score_bins.MAX_BITS
        )
        self.exact = checks.flag("exact", exact)
        if average == "samples":
            raise ValueError('a ranking has no average="samples"; see MeanAveragePrecision')
        num_classes = class_count(num_classes, class_names)
        self.inputs = Classes(
            uses=("scores",),
            num_classes=2 if num_classes is None and not multilabel else num_classes,
            multilabel=multilabel,
            from_logits=from_logits,
            axis=axis,
            one_hot=one_hot,
            class_names=class_names,
        )
        self.average = averaging.resolve(average, num_classes, multilabel)
        self.default_name = averaging.variant_name(self.default_name, self.average)
        self._columns = 1 if self.average in ("binary", "micro") else self.inputs._class_limit
        self._bins = score_bins.num_bins(self.resolution)
        super().__init__(**options)

    def _state_arguments(self) -> dict[str, object]:
        return averaging.resolved_arguments(self, self.average)

    @abc.abstractmethod
    def _area(self, ranked: Ranked) -> float:
        """The value for one class; NaN if it has none."""

    @abc.abstractmethod
    def _uncertainty(self, ranked: Ranked) -> float:
        """How far the order within bins could move that value."""

    @abc.abstractmethod
    def _points(self, true: Floats, false: Floats) -> tuple[Floats, Floats]:
        """The curve's x and y, from the positives and the negatives at or above each threshold."""

    def empty(self) -> Totals:
        if self.exact:
            is_one_score = self.inputs.multilabel or self.average == "binary"
            return {"rows": KeptRows.empty(2 + (1 if is_one_score else self.inputs._class_limit))}
        return {"weights": Histogram.empty(self._columns * self._bins * 2)}

    def summarize(self, rows: ClassRows) -> Totals:
        if self.exact:
            table = jnp.column_stack(
                [x.astype("f4") for x in (rows.labels, rows.column, self._scores(rows))]
            )
            return {"rows": KeptRows.of(table, rows.weights, per_example=rows._entries_per_row)}
        _, bins, is_positive = self._binned(rows)
        size = self._columns * self._bins * 2
        return {"weights": Histogram.of(bins * 2 + is_positive, rows.weights, size)}

    def _scores(self, rows: ClassRows) -> Array:
        """The scores to rank: one for each row, or one for each class."""
        scores = rows.scores
        if scores.ndim == 2 and self.inputs.from_logits:
            scores = rows._log_odds
        if self.inputs.multilabel or self.average == "binary":
            return scores[:, 1] if scores.ndim == 2 else scores
        if scores.ndim == 1:
            return jnp.stack([-scores if self.inputs.from_logits else 1 - scores, scores], 1)
        return scores

    def _binned(self, rows: ClassRows) -> tuple[Array, Array, Array]:
        """The scores to rank, their bins among those of all classes, and which are positives."""
        scores, is_positive, column = self._scores(rows), rows.labels == 1, rows.column
        if scores.ndim == 2:
            column = jnp.arange(scores.shape[1], dtype=jnp.int32)[None]
            is_positive = rows.labels[:, None] == column
        bins = score_bins.score_bin(scores, self.resolution) + column % self._columns * self._bins
        return scores, bins, is_positive.astype(jnp.int32)

    def _ranked(self, state: Totals) -> list[Ranked]:
        if self.exact:
            return self._ranked_rows(*state["rows"].read())
        found = []
        for column, table in enumerate(state["weights"].value.reshape(self._columns, -1, 2)):
            bins = np.flatnonzero(table[:, 0] + table[:, 1])[::-1]
            negatives, positives = table[bins].T.astype(np.float64)
            low = high = edges = score_bins.lower_edges(self.resolution)[bins]
            if spans := state.get("spans"):
                low, high = (x[column * self._bins + bins] for x in (spans.low, spans.high))
            found.append(Ranked(edges, positives, negatives, low, high))
        return found

    def _ranked_rows(self, table: HostArray, weights: Floats) -> list[Ranked]:
        labels, columns, scores = table[:, :1], table[:, 1], table[:, 2:]
        is_positive = labels == (np.arange(scores.shape[1]) if scores.shape[1] > 1 else 1)
        spread = np.broadcast_to(weights[:, None], scores.shape)
        picks: Sequence[Any] = [...]
        if self._columns > 1 and self.inputs.multilabel:
            order = np.argsort(columns)
            picks = np.split(order, np.searchsorted(columns[order], range(1, self._columns)))
        elif self._columns > 1:
            picks = [(..., column) for column in range(self._columns)]
        return [
            _by_score(*(x[pick].ravel() for x in (scores, is_positive, spread))) for pick in picks
        ]

    def _averaged(self, values: list[float], ranked: list[Ranked]) -> Value:
        if self.average in ("binary", "micro"):
            return values[0]
        support = np.array([each.positives.sum() for each in ranked])
        return averaging.over_classes(np.array(values), self.average, support, ~np.isnan(values))

    def finalize(self, state: Totals) -> Value:
        ranked = self._ranked(state)
        return self._averaged([self._area(each) for each in ranked], ranked)

    def _error_bound(self, state: Totals) -> Value:
        ranked = self._ranked(state)
        with np.errstate(all="ignore"):
            return self._averaged([self._uncertainty(each) for each in ranked], ranked) * (
                not self.exact
            )

    def _caveat(self, state: Totals) -> str | None:
        bound = 0 if self.exact else np.nan_to_num(self._error_bound(state)).max()
        if bound <= _TOLERATED_ERROR:
            return None
        return (
            f"may be off by up to {bound:.2g}, since many positives share a bin with negatives; "
            f"unless those scores are really equal, pass exact=True, a resolution above "
            f"{self.resolution}, or logits in place of probabilities that round to 1"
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


def _by_score(scores: HostArray, is_positive: HostArray, weights: Floats) -> Ranked:
    different, place = np.unique(-scores, return_inverse=True)
    positives, negatives = (
        np.bincount(place, weights * x).astype(np.float64) for x in (is_positive, ~is_positive)
    )
    return Ranked(-different, positives, negatives, -different, -different)


def _thresholds(edges: Floats, *, from_logits: bool) -> Floats:
    """For each bin's lower edge, the highest threshold that a score on the edge is above."""
    below = np.nextafter(edges.astype(np.float32), np.float32(-np.inf)).astype(np.float64)
    if not from_logits:
        return below
    probabilities = 1 / (1 + np.exp(-below))
    for _ in range(4):  # Near 0.5 and 1, rounding may bring a probability back onto the edge.
        is_too_high = logit(probabilities).astype(np.float32) >= edges
        probabilities = np.where(is_too_high, np.nextafter(probabilities, 0), probabilities)
    return np.asarray(probabilities)


@built_in("roc_auc")
class AUROC(Ranking):
    """The area under the ROC curve: the chance that a positive scores above a negative.

    Scores are any real numbers: one for class 1, or one for each class. They are counted in bins,
    and two in one bin count as a tie; `error_bound` says how much that can matter. A class with no
    positives or no negatives reads NaN, and is left out of averages. `curve` gives the false
    positive rate as x and the true positive rate as y.

    >>> metric = AUROC()
    >>> metric.update([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> metric.get(), metric.error_bound()
    (('auroc', 0.75), 0.0)

    Args:
        num_classes: rank each of this many classes against the rest; None for a binary problem.
        resolution: each power of two gets `2**resolution` bins. At 7, a class takes 0.8 MB.
        from_logits: whether scores along a class axis must go through a softmax to be compared
            between rows.
    """

    default_name = "auroc"
    _curve_type = RocCurve

    def _area(self, ranked: Ranked) -> float:
        positives, negatives = ranked.positives, ranked.negatives
        ahead = positives.cumsum() - positives / 2
        return float(ahead @ negatives / (positives.sum() * negatives.sum()))

    def _points(self, true: Floats, false: Floats) -> tuple[Floats, Floats]:
        return false / false[-1], true / true[-1]

    def error_bound(self, *, local: bool = False) -> Value:
        """How far the value since `reset()`, or the window's, can be from the exact one."""
        state = self._read(local=local)
        bound = self._error_bound(state.totals) * (1 if self._is_readable(state) else np.nan)
        return bound if np.ndim(bound) else float(bound)

    def _uncertainty(self, ranked: Ranked) -> float:
        positives, negatives = ranked.positives, ranked.negatives
        return float(positives @ negatives / (2 * positives.sum() * negatives.sum()))


@built_in()
class AveragePrecision(Ranking):
    """The mean, over the positives, of the precision at each one's score.

    Scores are counted in bins. Equal scores are one threshold, as in scikit-learn; different ones
    in one bin are taken to be evenly mixed. A class with no positives reads NaN, and is left out of
    averages. `curve` gives recall as x and precision as y.

    >>> metric = AveragePrecision()
    >>> metric.update([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> round(metric.get()[1], 4)
    0.8333

    Args:
        num_classes: rank each of this many classes against the rest; None for a binary problem.
        resolution: each power of two gets `2**resolution` bins.
        from_logits: whether scores along a class axis must go through a softmax to be compared
            between rows.
    """

    default_name = "average_precision"
    _curve_type = PrecisionRecallCurve

    def empty(self) -> Totals:
        spans = {} if self.exact else {"spans": Spans.empty(self._columns * self._bins)}
        return super().empty() | spans

    def summarize(self, rows: ClassRows) -> Totals:
        if self.exact:
            return super().summarize(rows)
        scores, bins, _ = self._binned(rows)
        spans = Spans.of(bins, scores, rows.weights, self._columns * self._bins)
        return super().summarize(rows) | {"spans": spans}

    def _area(self, ranked: Ranked) -> float:
        _, positives, negatives, low, high = ranked
        if not positives.any():
            return np.nan
        steps = score_bins.floats_between(low, high)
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

    def _uncertainty(self, ranked: Ranked) -> float:
        _, positives, negatives, low, high = ranked
        is_tie = (low == high) & ((low != 1) | (len(low) <= 2))  # Many probabilities round to 1.
        found, seen = positives.cumsum(), (positives + negatives).cumsum()
        spread = found / (seen - negatives) - found / seen
        return float(np.where(is_tie | (positives == 0), 0, spread) @ positives / positives.sum())

    def _points(self, true: Floats, false: Floats) -> tuple[Floats, Floats]:
        return true / true[-1], np.append(1, true[1:] / (true + false)[1:])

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

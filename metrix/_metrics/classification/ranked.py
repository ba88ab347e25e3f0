"""Positives and negatives in the order of their scores, from kept rows or from a histogram."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from metrix._kernels import verbatim
from metrix._util.typing import Floats, HostArray


class Ranked(NamedTuple):
    """One class against the rest: the bins that hold any weight, highest scores first.

    If the rows were kept, each different score is a bin.

    Attributes:
        edges: each bin's lower edge.
        positives: the weight of its positives.
        negatives: that of its negatives.
        steps: how many different scores it may hold.
        beside: the weight of the lighter of the two bins next to it.
    """

    edges: Floats
    positives: Floats
    negatives: Floats
    steps: HostArray
    beside: Floats


def from_rows(table: HostArray, weights: Floats, count: int) -> list[Ranked]:
    """Rank rows of a label, a column and verbatim scores, for `count` classes or pooled for 1."""
    labels, columns, scores = table[:, :1], table[:, 1], verbatim.decode(table[:, 2:])
    is_positive = labels == (np.arange(scores.shape[1]) if scores.shape[1] > 1 else 1)
    spread = np.broadcast_to(weights[:, None], scores.shape)
    picks: Sequence[Any] = [...]
    if count > scores.shape[1]:  # Each row is one of an example's several labels.
        order = np.argsort(columns)
        picks = np.split(order, np.searchsorted(columns[order], range(1, count)))
    elif count > 1:
        picks = [(..., column) for column in range(count)]
    return [by_score(*(x[pick].ravel() for x in (scores, is_positive, spread))) for pick in picks]


def by_score(scores: HostArray, is_positive: HostArray, weights: Floats) -> Ranked:
    if np.all(weights == weights[:1]):
        # NumPy sorts values several times as fast as it orders them, and merges two runs at once.
        runs = [np.sort(scores.compress(flags)) for flags in (~is_positive, is_positive)]
        scores = np.concatenate(runs)
        order = scores.argsort(kind="stable")[::-1]
        is_positive = order >= len(runs[0])
    else:
        order = scores.argsort()[::-1]
        is_positive, weights = is_positive[order], weights[order]
    scores, positives, negatives = scores[order], weights * is_positive, weights * ~is_positive
    if (is_tied := scores[1:] == scores[:-1]).any():
        starts = np.append(True, ~is_tied)
        place, scores = starts.cumsum() - 1, scores[starts]
        positives, negatives = (np.bincount(place, x).astype("f8") for x in (positives, negatives))
    steps, beside = (np.broadcast_to(x, scores.shape) for x in (1.0, 0.0))
    return Ranked(scores.real, positives, negatives, steps, beside)


def from_histogram(
    table: HostArray, edges: Floats, low: HostArray, high: HostArray, count: float
) -> Ranked:
    """Rank the lowest `count` bins of negatives and positives, given the bounds of their scores."""
    totals = np.pad(table.sum(axis=1, dtype=np.float64), 1)
    bins = np.flatnonzero(totals[1:-1][: int(min(count, len(table)))])[::-1]
    negatives, positives = table[bins].T.astype(np.float64)
    first, last = (abs(x[bins]).view(np.int32).astype(np.int64) for x in (low, high))
    steps = np.where(low[bins] <= high[bins], abs(last - first) + 1, np.inf)
    return Ranked(
        edges[bins], positives, negatives, steps, np.minimum(totals[bins], totals[bins + 2])
    )


def likely_error(ranked: Ranked, swing: Floats, row_weight: float) -> tuple[float, ...]:
    """What the unknown order within bins does to a value: its bound, bias and variance.

    Where neighbouring bins are as full, the scores spread smoothly. A bin's positives then lie as
    far ahead of its negatives as the trend across the bins implies, give or take the variance of
    Mann and Whitney's statistic. Scores that crowd into a bin beyond that may lie in any order.

    Args:
        ranked: the bins.
        swing: how far the order within each bin could move the value either way.
        row_weight: the mean weight of a row.
    """
    positives, negatives, beside = (
        x / row_weight for x in (ranked.positives, ranked.negatives, ranked.beside)
    )
    rows = positives + negatives
    crowded = np.maximum(rows - beside - 3 * np.sqrt(rows), 0) / rows
    log_odds = np.log((positives + 0.5) / (negatives + 0.5))
    trend = np.gradient(log_odds) if len(rows) > 1 else 0 * rows
    variance = swing**2 @ ((rows + 1) / (3 * np.maximum(positives * negatives, 1)))
    return float(swing.sum()), float(swing @ crowded + abs(swing @ trend) / 6), float(variance)

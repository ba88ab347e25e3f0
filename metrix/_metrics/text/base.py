"""What the text metrics share: a sum of each row's counts, and n-grams."""

import collections
from collections.abc import Hashable, Sequence

from metrix._core.metric import Metric
from metrix.accumulators import Average
from metrix.inputs._texts import TextRows, Texts

Ngrams = collections.Counter[Hashable]


class FromTextCounts(Metric):
    """The base of metrics that are worked out from the sums, or the means, of `Texts.count`."""

    inputs: Texts
    higher_is_better = True

    def empty(self) -> Average:
        return Average.empty((self.inputs.width,))

    def summarize(self, rows: TextRows) -> Average:
        return Average.of(rows.counts, rows.weights)


def ngrams(tokens: Sequence[str], order: int) -> Ngrams:
    return collections.Counter(zip(*(tokens[start:] for start in range(order)), strict=False))


def matches(a: Ngrams, b: Ngrams) -> int:
    """How many n-grams both have. One that repeats counts as often as the rarer side has it."""
    return sum(min(a[each], b[each]) for each in a.keys() & b.keys())


def f_score(precision: float, recall: float, beta: float = 1) -> float:
    return precision * recall and (1 + beta**2) * precision * recall / (
        beta**2 * precision + recall
    )

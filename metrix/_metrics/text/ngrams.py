"""Counts the n-grams that hypotheses share with their references, for all rows at once."""

from collections.abc import Sequence

import numpy as np

from metrix._metrics.text.tokens import Tokens, representatives
from metrix._util.typing import HostArray


def num_ngrams(lengths: HostArray, max_order: int) -> HostArray:
    """How many n-grams texts of these lengths have, shaped `(texts, orders)`."""
    return np.maximum(lengths[:, None] - np.arange(max_order), 0)


def shared_ngrams(tokens: Tokens, num_references: Sequence[int], max_order: int) -> HostArray:
    """How many of each hypothesis's n-grams its references have, shaped `(rows, orders)`.

    An n-gram counts at most as often as one reference has it.

    Args:
        tokens: those of all hypotheses, and then those of each row's references.
        num_references: how many each row has.
        max_order: the length of the longest n-grams.
    """
    texts = [(row, 0) for row in range(len(num_references))]
    texts += [(row, at + 1) for row, count in enumerate(num_references) for at in range(count)]
    rows, sides = np.array(texts).T.repeat(tokens.lengths, axis=1)
    has_next = tokens.lengths.cumsum().repeat(tokens.lengths) > np.arange(1, len(rows) + 1)
    shared = np.zeros((len(num_references), max_order))
    # An n-gram is numbered by the shorter one that it extends, and by its last token. The empty one
    # has its row's number, so rows share nothing.
    starts, ngrams = np.arange(len(rows)), rows
    for order in range(max_order):
        ngrams = representatives(ngrams << 32 | tokens.ids[order:][starts])
        side = sides[starts]
        found, allowed = (np.bincount(ngrams[side == x], minlength=len(side)) for x in (0, 1))
        for x in range(2, max(num_references) + 1):
            allowed = np.maximum(allowed, np.bincount(ngrams[side == x], minlength=len(side)))
        both = np.minimum(found, allowed)
        shared[:, order] = np.bincount(rows[starts], both, len(shared))
        # Only an n-gram that is shared can begin a longer one that is.
        goes_on = ((both[ngrams] > 0) & has_next[order:][starts]).nonzero()[0]
        starts, ngrams = starts[goes_on], ngrams[goes_on]
    return shared

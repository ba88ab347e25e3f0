"""A distribution over a vocabulary in about 1 KB, from which a KL divergence can be estimated.

It keeps the likeliest tokens, and draws others from the rest by their probability, one from each
equal share of it. The estimate is unbiased, also if the other model moves its mass elsewhere.
"""

from typing import NamedTuple, Self

import numpy as np

from metrix._util.typing import Floats, HostArray

TOP = DRAWS = 64
SMALLEST_VOCABULARY = 2 * (TOP + DRAWS) + 1  # All logits of a smaller one take no more room.
# A row is searched by blocks of tokens, since sorting or summing along all of it is slow.
_BLOCK = 64
_VALUES_AT_ONCE = 2**18


class Sketch(NamedTuple):
    """Arrays with an entry for each position, along any leading axes.

    Attributes:
        ids: the likeliest tokens, best first, then the draws, then the label.
        log_probabilities: theirs.
        rest: the probability of all tokens but the likeliest.
    """

    ids: HostArray
    log_probabilities: HostArray
    rest: HostArray

    @classmethod
    def of(cls, logits: HostArray, labels: HostArray, keep: HostArray, seed: int) -> Self:
        """Sketch the positions that `keep` marks. The others hold zeros."""
        size, random = logits.shape[-1], np.random.default_rng(seed)
        ids = np.zeros((keep.size, TOP + DRAWS + 1), np.min_scalar_type(size - 1))
        logs, rest = np.zeros(ids.shape, np.float32), np.zeros(keep.size, np.float32)
        rows, at = logits.reshape(-1, size), np.flatnonzero(keep)
        parts = np.array_split(at, len(at) * size // _VALUES_AT_ONCE + 1)
        # All parts share one buffer, since fresh pages for each would double the time.
        buffer = np.empty((2, len(parts[0]), -(-size // _BLOCK), _BLOCK), np.float32)
        for part in parts:
            if len(part):
                found = _sketched(rows[part], labels.ravel()[part], random, buffer[:, : len(part)])
                ids[part], logs[part], rest[part] = found
        return cls(*(x.reshape(keep.shape + x.shape[1:]) for x in (ids, logs, rest)))

    @np.errstate(all="ignore")
    def as_logits(self, size: int) -> HostArray:
        """Log-probabilities that are right for the likeliest tokens and the label, and even
        elsewhere. They serve perplexity, and any top-k accuracy up to the number that are kept.
        """
        is_among_top = (self.ids[..., :TOP] == self.ids[..., -1:]).any(axis=-1)
        others = self.rest - np.where(is_among_top, 0, np.exp(self.log_probabilities[..., -1]))
        each = np.log(np.maximum(others, 0) / (size - TOP - ~is_among_top)).astype(np.float32)
        logits = np.repeat(each[..., None], size, axis=-1)
        for known in (np.s_[..., :TOP], np.s_[..., -1:]):
            np.put_along_axis(logits, self.ids[known], self.log_probabilities[known], -1)
        return logits

    @np.errstate(all="ignore")
    def divergences(self, other: Floats) -> Floats:
        """KL(this || other), given the other's log-probabilities of `ids`. Chance may take a
        single position's below zero.
        """
        own = self.log_probabilities[..., :-1].astype(np.float64)
        weights = np.exp(own)
        weights[..., TOP:] = self.rest[..., None] / DRAWS
        return np.asarray(np.where(weights == 0, 0, weights * (own - other[..., :-1])).sum(axis=-1))


@np.errstate(all="ignore")
def _sketched(
    logits: HostArray, labels: HostArray, random: np.random.Generator, buffer: HostArray
) -> Sketch:
    count, size = logits.shape
    blocks, odds = buffer
    flat, row = blocks.reshape(count, -1), np.arange(count)[:, None]
    flat[:, :size], flat[:, size:] = logits, -np.inf
    flat -= flat.max(axis=1, keepdims=True)

    # The likeliest tokens lie in the blocks with the highest peaks. Ties go to the lowest id.
    best = np.sort(np.argsort(-blocks.max(axis=2), axis=1, kind="stable")[:, :TOP], axis=1)
    values = blocks[row, best].reshape(count, -1)
    places = np.argpartition(values, -TOP, axis=1)[:, -TOP:]
    places = np.take_along_axis(places, np.lexsort((places, -values[row, places])), 1)
    top = best[row, places // _BLOCK] * _BLOCK + places % _BLOCK

    np.exp(blocks, out=odds)
    leading = odds.reshape(count, -1)[row, top].sum(axis=1, dtype=np.float64)
    odds.reshape(count, -1)[row, top] = 0
    below = np.pad(odds.sum(axis=2).cumsum(axis=1, dtype=np.float64), [(0, 0), (1, 0)])
    rest = below[:, -1]
    points = (np.arange(DRAWS) + random.random((count, DRAWS))) / DRAWS * rest[:, None]
    block = np.array(
        [x[1:-1].searchsorted(at, "right") for x, at in zip(below, points, strict=True)]
    )
    within = odds[row, block].cumsum(axis=2, dtype=np.float64)
    # Rounding must not carry a point past the block's last token that has any probability.
    left = np.minimum(points - below[row, block], np.nextafter(within[..., -1], 0))
    draws = np.minimum(block * _BLOCK + (within <= left[..., None]).sum(axis=2), size - 1)

    ids, total = np.hstack([np.minimum(top, size - 1), draws, labels[:, None]]), leading + rest
    return Sketch(ids, flat[row, ids] - np.log(total)[:, None], rest / total)

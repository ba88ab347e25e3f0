"""The rules of `_kernels/matching.py` for boxes on the host.

Few pairs of boxes have one class and overlap. A compiled program must visit all pairs, since its
shapes are fixed, whereas NumPy can list those few.
"""

import collections

import numpy as np

from metrix._kernels.matching import SIZES, THRESHOLDS, Boxes, overlap, place_key
from metrix._metrics.detection.ordering import best_first
from metrix._util.typing import HostArray

# A class takes 24 of the 31 bits by which detections are grouped, and its picture the others.
_MAX_PICTURES = 2**7
# A listed pair takes about 100 bytes, so a picture with more is left to the compiled program.
MAX_PAIRS = 2**20
# A case is a range of sizes with a threshold. A set of cases is an integer with a bit for each.
_SHIFTS = np.arange(len(SIZES)) * len(THRESHOLDS)
_ALL_THRESHOLDS = 2 ** len(THRESHOLDS) - 1
_WITHIN_SIZE = _ALL_THRESHOLDS << _SHIFTS
# The cases of an overlap that reaches none of the thresholds, the first, the first two, and so on.
_UP_TO_LEVEL = (2 ** np.arange(len(THRESHOLDS) + 1) - 1) * (1 << _SHIFTS).sum()


def match(
    truth: Boxes, is_crowd: HostArray, found: Boxes, scores: HostArray, limit: int, cuts: HostArray
) -> HostArray:
    """Each detection's rank and its flags for each range of sizes, along the last axis.

    `scores` has the parts of each score along its last axis.
    """
    outcomes = np.zeros((*found.label.shape, 1 + len(SIZES)), np.float32)
    step = min(MAX_PAIRS // (found.label.shape[1] * is_crowd.shape[1]), _MAX_PICTURES)
    for start in range(0, len(outcomes), step):
        part = slice(start, start + step)
        outcomes[part] = _match_some(
            _at(truth, part), is_crowd[part], _at(found, part), scores[part], limit, cuts
        )
    return outcomes


def _match_some(
    truth: Boxes, is_crowd: HostArray, found: Boxes, scores: HostArray, limit: int, cuts: HostArray
) -> HostArray:
    (pictures, slots), (own, true) = found.label.shape, _touching(truth, found)
    truth, found = (Boxes(*(x.ravel() for x in boxes)) for boxes in (truth, found))
    is_crowd, best = is_crowd.ravel(), np.zeros(pictures * slots, np.float32)
    overlaps = overlap(_at(found, own), _at(truth, true), is_crowd[true])
    np.maximum.at(best, own, overlaps)
    rank = _ranks(found, slots, scores.reshape(len(best), -1), best)

    pairs = ((overlaps >= cuts[0]) & (rank[own] < limit)).nonzero()[0]
    pairs = pairs[(true[pairs] * limit + rank[own[pairs]]).argsort()]
    own, true, overlaps = own[pairs], true[pairs], overlaps[pairs]
    wanted = (_WITHIN_SIZE @ truth.has_size * ~is_crowd)[true]
    won = _won(own, true, rank[own], overlaps, wanted, is_crowd[true], cuts)
    hits, matched = np.zeros((2, len(rank)), np.int64)
    np.bitwise_or.at(hits, own, won & wanted)
    np.bitwise_or.at(matched, own, won)
    counts = hits | _WITHIN_SIZE @ found.has_size & ~matched
    hits, counts = (x >> _SHIFTS[:, None] & _ALL_THRESHOLDS for x in (hits, counts))
    flags = hits | counts << len(THRESHOLDS)
    return np.concatenate([rank[None], flags]).T.reshape(pictures, slots, -1)


def _touching(truth: Boxes, found: Boxes) -> tuple[HostArray, HostArray]:
    """The flat places of each detection and true box of one picture and class that touch."""
    pictures, slots = np.nonzero(truth.label >= 0)
    a = _at(truth, (pictures, slots, None))
    is_pair = found.label[pictures] == a.label
    for start, size, other, other_size in (
        (a.x, a.width, found.x, found.width),
        (a.y, a.height, found.y, found.height),
    ):
        is_pair &= (other[pictures] <= start + size) & ((other + other_size)[pictures] >= start)
    true, own = np.divmod(is_pair.ravel().nonzero()[0], is_pair.shape[1])
    return own + (pictures * is_pair.shape[1])[true], (pictures * truth.x.shape[1] + slots)[true]


def _ranks(found: Boxes, slots: int, scores: HostArray, best: HostArray) -> HostArray:
    boxes = (found.label >= 0).nonzero()[0]

    def tie_breakers(tied: HostArray) -> list[HostArray]:
        tied = boxes[tied]
        return [*-scores[tied, 1:].T, best[tied], ~place_key(_at(found, tied)), tied]

    groups = boxes // slots << 24 | np.minimum(found.label[boxes], 2**24 - 1).astype(np.int64)
    order = best_first(groups, scores[:, 0][boxes], tie_breakers)
    groups, places, rank = groups[order], np.arange(len(order)), np.zeros(len(best), np.int64)
    places[1:] -= np.maximum.accumulate(places[1:] * (groups[1:] != groups[:-1]))
    rank[boxes[order]] = places
    return rank


def _won(
    own: HostArray,
    true: HostArray,
    rank: HostArray,
    overlaps: HostArray,
    wanted: HostArray,
    is_crowd: HostArray,
    cuts: HostArray,
) -> HostArray:
    """For pairs in order of box and then rank, the cases in which the detection takes the box.

    Args:
        own: each pair's detection.
        true: its true box.
        rank: the detection's rank.
        overlaps: how much the two overlap.
        wanted: the cases in which the box counts.
        is_crowd: whether the box is a crowd, which stays free.
        cuts: the least overlap for each threshold.
    """
    # A detection without a choice wins the thresholds that none before it has reached.
    levels, floors = cuts.searchsorted(overlaps, "right"), true * len(_UP_TO_LEVEL)
    before = np.zeros_like(levels)
    before[1:] = np.maximum.accumulate((floors + levels)[:-1])
    reached = _UP_TO_LEVEL[levels]
    won: HostArray = reached & ~_UP_TO_LEVEL[np.maximum(before - floors, 0) * ~is_crowd]

    # The boxes among which some detection has a choice are handed out one by one.
    is_in_a_choice = np.bincount(true, np.bincount(own)[own] > 1) > 0
    pairs = is_in_a_choice[true].nonzero()[0]
    # A detection prefers the box that it overlaps most, and of two such, the later.
    pairs = pairs[np.lexsort([-true[pairs], -overlaps[pairs], rank[pairs]])]
    won[pairs] = 0
    taken, matched = collections.defaultdict[int, int](int), collections.defaultdict[int, int](int)
    # A detection takes an unwanted box only if it gets no other. No box is wanted and unwanted in
    # the same case, so all the wanted ones can go first.
    for cases in (reached & wanted, reached & ~wanted):
        columns, wins = (x[pairs].tolist() for x in (own, true, cases, is_crowd)), []
        for detection, box, possible, stays_free in zip(*columns, strict=True):
            wins.append(win := possible & ~(taken[box] | matched[detection]))
            matched[detection] |= win
            taken[box] |= 0 if stays_free else win
        won[pairs] |= np.array(wins, np.int64)
    return won


def _at(boxes: Boxes, places: HostArray | slice | tuple[HostArray | None, ...]) -> Boxes:
    return Boxes(*(x[places] for x in boxes))

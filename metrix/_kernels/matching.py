"""Matches detections to true boxes by COCO's rules, for all pictures and thresholds at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce, sort_keys
from metrix._util.arrays import xp
from metrix._util.typing import AnyArray, HostArray

THRESHOLDS = np.linspace(0.5, 0.95, 10)
# The least and the greatest size of all objects, and of small, medium and large ones.
SIZES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]], np.float32)
BITS = 1 << np.arange(2 * len(THRESHOLDS), dtype=np.int32)
# Pictures with more pairs of boxes are matched one at a time, which takes only one's memory.
_MAX_PAIRS_OF_MANY = 2**18


class Boxes(NamedTuple):
    """Arrays shaped `(pictures, boxes)`. A negative label marks padding.

    `size` decides whether an object is small or large. In COCO, that is the area of its outline.
    """

    x: AnyArray
    y: AnyArray
    width: AnyArray
    height: AnyArray
    label: AnyArray
    size: AnyArray

    @property
    def area(self) -> AnyArray:
        return self.width * self.height

    @property
    def has_size(self) -> AnyArray:
        """Whether each box lies in each range of `SIZES`, which is the first axis."""
        low, high = SIZES.T.reshape(2, -1, *[1] * self.size.ndim)
        return (self.size[None] >= low) & (self.size[None] <= high)


def cuts_for(thresholds: tuple[float, ...]) -> HostArray:
    """The least overlap for each of the ten bits. The last threshold fills those that are spare."""
    padded = np.pad(thresholds, (0, len(THRESHOLDS) - len(thresholds)), "edge")
    # Whole coordinates often give an overlap right on a threshold. Rounding must not undercut it.
    return np.asarray(padded - 2e-7, np.float32)


def match(
    truth: Boxes,
    is_crowd: Array,
    found: Boxes,
    scores: sort_keys.Keys,
    limit: int,
    thresholds: tuple[float, ...],
) -> tuple[Array, ...]:
    """Each detection's rank and outcomes, for the best `limit` of each class in each picture.

    Returns:
        How many detections of its class in its picture come before each, and then flags for each
        range of sizes. Those have a bit for each threshold at which the detection is a hit, and
        then one for each at which it counts.
    """

    cuts = cuts_for(thresholds)

    def together(pictures: tuple[Boxes, Array, Boxes, sort_keys.Keys]) -> tuple[Array, ...]:
        truth, is_crowd, found, scores = pictures
        a, b = Boxes(*(x[:, :, None] for x in found)), Boxes(*(x[:, None] for x in truth))
        overlaps = overlap(a, b, is_crowd[:, None])
        best = reduce.alone(reduce.maximum(overlaps), 2)
        rank = _ranks(found, scores, best)
        flags = _take_turns(
            truth, is_crowd, found, rank, overlaps, (best >= cuts[0]) & (rank < limit), cuts
        )
        bits = jnp.where(jnp.concatenate(flags, axis=1), BITS[None, :, None, None], 0)
        return rank, *jnp.unstack(bits.sum(axis=1))

    pictures, slots = (truth, is_crowd, found, scores), found.label.shape[1]
    if slots * max(slots, is_crowd.shape[1]) <= _MAX_PAIRS_OF_MANY:
        return together(pictures)
    return tuple(x[:, 0] for x in lax.map(together, jax.tree.map(lambda x: x[:, None], pictures)))


def _ranks(found: Boxes, scores: sort_keys.Keys, best_overlap: Array) -> Array:
    """Of equal scores, the worse box comes first, so that ties never flatter.

    Boxes that are as good are ordered by where they lie, so the order given never matters.
    """
    index = lax.broadcasted_iota(jnp.int32, best_overlap.shape, 1)
    keys = *scores, -order.bits(best_overlap), place_key(found), -index
    is_ahead = sort_keys.above(tuple(x[:, :, None] for x in keys), tuple(x[:, None] for x in keys))
    is_alike = found.label[:, :, None] == found.label[:, None]
    return reduce.alone(reduce.total(is_ahead & is_alike), 1)


def place_key(boxes: Boxes) -> AnyArray:
    """An integer that depends only on where each box lies."""
    x, y, width, height = (each.view(np.int32) for each in boxes[:4])
    return 3 * x + 5 * y + 7 * width + 11 * height


def _take_turns(
    truth: Boxes,
    is_crowd: Array,
    found: Boxes,
    rank: Array,
    overlaps: Array,
    may_match: Array,
    cuts: HostArray,
) -> tuple[Array, Array]:
    """Which detections are hits, and which count, shaped (sizes, thresholds, pictures, boxes).

    In the order of `rank`, each takes the free box of its class that it overlaps most. It takes a
    crowd, or a box of another size, only if there is no other, and then it does not count. A crowd
    stays free.
    """
    # Most detections overlap no box enough, so only the others are visited.
    turns = jnp.argsort(jnp.where(may_match, rank, 2**30), axis=1).astype(jnp.int32)
    is_wanted = truth.has_size & ~is_crowd[None]
    slots = jnp.arange(is_crowd.shape[1], dtype=jnp.int32)[None, None, None]

    def take_turn(turn: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        is_free, outcomes = carried
        own = jnp.take_along_axis(overlaps, turns[:, turn, None, None], axis=1)[None, None, :, 0]
        # The bits of a float up to 1 are ordered as it is, and leave room for a flag above them.
        merit = order.bits(own) + is_wanted[:, None].astype(jnp.int32) * 2**30
        merit = jnp.where(is_free & (own >= cuts[None, :, None, None]), merit, 0)
        best = reduce.alone(reduce.maximum(merit), 3)[..., None]
        last = reduce.alone(reduce.maximum(jnp.where((merit == best) & (best > 0), slots, -1)), 3)
        is_free &= (slots != last[..., None]) | is_crowd[None, None]
        outcome = jnp.sign(best[..., 0]) + (best[..., 0] >> 30)
        return is_free, outcomes.at[turn].set(outcome.astype(jnp.int8))

    cases = len(SIZES), len(THRESHOLDS), len(rank)
    start = jnp.ones((*cases, is_crowd.shape[1]), bool), jnp.zeros((rank.shape[1], *cases), "i1")
    steps = may_match.sum(axis=1, dtype=jnp.int32).max()
    _, by_turn = lax.fori_loop(jnp.int32(0), steps, take_turn, start)
    outcomes = jax.vmap(lambda x, at: x[at], (3, 0), 0)(by_turn, jnp.argsort(turns, axis=1))
    outcomes = outcomes.transpose(2, 3, 0, 1)
    return outcomes == 2, (outcomes == 2) | ((outcomes == 0) & found.has_size[:, None])


def overlap(a: Boxes, b: Boxes, is_crowd: AnyArray) -> AnyArray:
    """A detection's IoU with a true box of its class; for a crowd, the share that is inside."""

    def shared(
        start_a: AnyArray, size_a: AnyArray, start_b: AnyArray, size_b: AnyArray
    ) -> AnyArray:
        shift = start_a - start_b
        return xp.maximum(
            xp.minimum(size_a + xp.minimum(shift, 0), size_b - xp.maximum(shift, 0)), 0
        )

    inside = shared(a.x, a.width, b.x, b.width) * shared(a.y, a.height, b.y, b.height)
    union = xp.where(is_crowd, a.area, a.area + b.area - inside)
    is_pair = (a.label == b.label) & (b.label >= 0) & (inside > 0)
    return xp.where(is_pair, xp.minimum(inside / union, 1), 0)

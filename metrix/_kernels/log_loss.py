"""Minus the log of the label's softmax probability, from logits, in one read of them."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce, shards
from metrix._kernels.exponential import SATURATED, saturating_exp
from metrix._kernels.scores import Columns, Jobs, Scores, Stats
from metrix._util.typing import AnyArray


def with_log_loss(scores: Scores, jobs: Jobs, labels: Array, own: Array, live: Array) -> Stats:
    """What `jobs` find, and "log_loss" for the `live` rows. `own` is the label's logit."""
    if scores.is_on_cpu:
        return _from_the_label(scores, jobs, labels, own, live)
    return _from_the_peak(scores, jobs, labels, own)


def _from_the_label(scores: Scores, jobs: Jobs, labels: Array, own: Array, live: Array) -> Stats:
    """Sums `exp(logit - the label's logit)`, which needs no maximum and so vectorizes on a CPU.

    A NaN or an overflow shows in the sum, and then the batch is done again in the other way. On a
    GPU, the host would have to wait for the device to learn which.
    """

    def with_odds(part: Columns) -> dict[str, reduce.Reduction]:
        # The label's gap from itself is zero, or NaN if its logit is not finite.
        gaps = scores.logits(part) - part.spread(own)
        terms = jnp.where(_is_label(part, labels), gaps, saturating_exp(gaps))
        return jobs(part) | {"odds": reduce.total(terms)}

    def again() -> AnyArray:
        # Reading `own` here makes XLA store it first, which helps all but an unrolled sweep.
        logit = order.widen(scores.pick(labels)) if scores.unrolled_run else own
        return _from_the_peak(scores, lambda _: {}, labels, logit)["log_loss"]

    stats = scores.sweep(with_odds, is_costly=True)
    odds = stats.pop("odds")
    is_unsettled = live & ~(odds < SATURATED)
    flags = [is_unsettled.ravel().astype(np.int32)]
    (unsettled,) = shards.summed(lambda x: reduce.fused([reduce.total(*x)], 0), flags)
    return stats | {"log_loss": lax.cond(unsettled == 0, lambda: jnp.log1p(odds), again)}


def _from_the_peak(scores: Scores, jobs: Jobs, labels: Array, own: Array) -> Stats:
    """Carries the highest of the other logits, and the sum of their `exp(logit - highest)`.

    This is the online softmax of Milakov and Gimelshein (2018). The loss is NaN only if a logit is.
    """

    def with_others(part: Columns) -> dict[str, reduce.Reduction]:
        logits = jnp.where(_is_label(part, labels), -np.inf, scores.logits(part))
        others = reduce.Reduction((logits, lax.full_like(logits, 1)), _rescaled_sum, (-np.inf, 0))
        return jobs(part) | {"others": others}

    stats = scores.sweep(with_others, is_serial=bool(scores.is_on_cpu))
    peak, odds = stats.pop("others")
    lead = _minus(own, peak)
    shrink = jnp.exp(-abs(lead))
    loss = jnp.log1p(jnp.where(lead > 0, odds * shrink, odds - 1 + shrink)) - jnp.minimum(lead, 0)
    return stats | {"log_loss": jnp.where((own == -np.inf) & ~jnp.isnan(peak), np.inf, loss)}


def _rescaled_sum(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    shrink, a_leads = lax.exp(lax.neg(lax.abs(_minus(a[0], b[0])))), lax.gt(a[0], b[0])
    larger, smaller = lax.select(a_leads, a[1], b[1]), lax.select(a_leads, b[1], a[1])
    return lax.max(a[0], b[0]), lax.add(larger, lax.mul(smaller, shrink))


def _is_label(part: Columns, labels: Array) -> Array:
    """Without the label's own term, the sum keeps the digits of a tiny loss."""
    return part.number == part.number_of(labels)


def _minus(a: Array, b: Array) -> Array:
    """`a - b`, which is zero for equal infinities too."""
    return lax.select(lax.eq(a, b), lax.full_like(a, 0), lax.sub(a, b))

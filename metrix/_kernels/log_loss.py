"""Minus the log of the label's softmax probability, from logits."""

import jax.numpy as jnp
from jax import Array, lax

from metrix._kernels import reduce
from metrix._kernels.exponential import SATURATED, saturating_exp
from metrix._kernels.scores import Columns, Jobs, Scores, Stats


def with_log_loss(scores: Scores, jobs: Jobs, labels: Array, own: Array, live: Array) -> Stats:
    """What `jobs` find, and "log_loss" for the `live` rows. `own` is the label's logit."""
    stats: Stats = lax.platform_dependent(
        cpu=lambda: _quick(scores, jobs, labels, own, live),
        default=lambda: _branchless(scores, jobs, labels, own),
    )
    return stats


def _quick(scores: Scores, jobs: Jobs, labels: Array, own: Array, live: Array) -> Stats:
    """Measured from the label's score, the sum needs no row maximum first. A NaN or an
    overflow shows in it, and then the batch is done again.
    """

    def with_odds(part: Columns) -> dict[str, reduce.Reduction]:
        terms = saturating_exp(scores.logits(part) - part.spread(own))
        return jobs(part) | {"odds": _odds(part, labels, terms)}

    def find_peak() -> Array:
        return scores.sweep(lambda part: {"peak": reduce.maximum(scores.logits(part))})["peak"]

    def again() -> Array:
        # XLA would store the widened scores for two passes to share; a branch keeps them apart.
        peak = lax.cond(jnp.all(jnp.isnan(own)), lambda: own, find_peak)
        return _shifted(scores, labels, own, peak)

    stats = scores.sweep(with_odds, is_costly=True)
    odds = stats.pop("odds")
    settled = (odds < SATURATED) & jnp.isfinite(own)
    unsettled = reduce.alone(reduce.total((live & ~settled).ravel()), 0)
    return stats | {"log_loss": lax.cond(unsettled == 0, lambda: jnp.log1p(odds), again)}


def _branchless(scores: Scores, jobs: Jobs, labels: Array, own: Array) -> Stats:
    """In two passes, since the host would have to wait for a GPU to learn a branch's condition."""
    stats = scores.sweep(lambda part: jobs(part) | {"peak": reduce.maximum(scores.logits(part))})
    peak = stats.pop("peak")
    return stats | {"log_loss": _shifted(scores, labels, own, peak)}


def _shifted(scores: Scores, labels: Array, own: Array, peak: Array) -> Array:
    """The loss, measured from each row's highest score. It is NaN only if a score is."""

    def jobs(part: Columns) -> dict[str, reduce.Reduction]:
        terms = jnp.exp(_below(scores.logits(part), part.spread(peak)))
        return {"odds": _odds(part, labels, terms)}

    odds, gap = scores.sweep(jobs)["odds"], _below(own, peak)
    loss = jnp.log1p(odds + jnp.expm1(gap)) - gap
    return jnp.where((own == -jnp.inf) & ~jnp.isnan(odds), jnp.inf, loss)


def _odds(part: Columns, labels: Array, terms: Array) -> reduce.Reduction:
    """Without the label's own term, the sum keeps the digits of a tiny loss."""
    return reduce.total(jnp.where(part.number == part.number_of(labels), 0, terms))


def _below(x: Array, peak: Array) -> Array:
    """`x - peak`, which is zero for equal infinities too."""
    return jnp.where(x == peak, 0, x - peak)

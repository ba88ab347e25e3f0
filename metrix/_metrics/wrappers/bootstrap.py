"""A confidence interval for any metric, from resamples that are drawn as the rows stream by."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._core.metric import Options
from metrix._core.registry import MetricLike, built_in
from metrix._kernels import limbs
from metrix._metrics.wrappers.base import Wrapper, unstacked
from metrix._util import checks
from metrix._util.typing import AnyArray, PyTree, Totals
from metrix.accumulators import Accumulator, Count
from metrix.accumulators._base import map_parts
from metrix.accumulators._kept import KeptRows
from metrix.inputs._base import Rows

# Poisson(1) as cut-offs on a uniform 32-bit integer; the tail past 12 is under 2**-32.
_POISSON_CUTS = (np.cumsum([1 / math.e / math.factorial(k) for k in range(12)]) * 2**32).astype(
    "u4"
)
_ROWS_AT_ONCE = 2**18
_DIGIT = 2**24
_SAMPLED_WORDS = 4096


class Clock(Accumulator):
    """Counts batches, so that each draws new weights: two digits in base 2**24, as float32."""

    digits: AnyArray

    def merge(self, other: Self) -> Self:
        xp = limbs.namespace(self.digits, other.digits)
        return type(self)(xp.maximum(self.digits, other.digits))

    def ticked(self) -> Self:
        high, low = self.digits
        wraps = low == _DIGIT - 1
        return type(self)(
            jnp.where(wraps, jnp.stack([high + 1, 0 * low]), jnp.stack([high, low + 1]))
        )


@built_in()
class Bootstrap(Wrapper):
    """A metric that also gives a confidence `interval`. Its value is the inner metric's.

    In each replicate, every row counts a Poisson(1) number of times. Rows are taken to be
    independent, and a weight says how much a row counts, not how many rows it stands for.

    >>> metric = Bootstrap("mean")
    >>> metric.update(None, np.arange(1000) % 2)
    >>> np.round(metric.interval(0.95), 1).tolist()
    [0.5, 0.5]

    Args:
        metric: one compiled metric, in any form that `create` takes. It is not changed.
        replicates: how many resamples are kept. Time and memory grow with it.
        seed: the same seed, rows and calls give the same interval.
    """

    _ways_to_shrink = "use fewer replicates"

    def __init__(
        self, metric: MetricLike, replicates: int = 200, seed: int = 0, **options: Unpack[Options]
    ) -> None:
        self.replicates = checks.whole("replicates", replicates, least=2)
        self.seed = checks.whole("seed", seed, least=0, most=2**32 - 1)
        super().__init__(metric, **options)
        # Rows that are kept can be resampled when they are read, which takes no more memory.
        self._reads_own_state = not self._inner._store.spec.grows
        self._num_groups = self._inner._num_groups
        if isinstance(self._inner, Bootstrap):
            raise TypeError("this metric is already a Bootstrap; pass the one inside it")

    def empty(self) -> Totals:
        if not self._reads_own_state:
            return {"whole": self._inner.empty()}
        return {
            "whole": self._inner.empty(),
            "replicates": self._stacked_empty(self.replicates),
            "weights": Count.empty((self.replicates,)),
            "clock": Clock(np.zeros(2, np.float32)),
        }

    def summarize(self, rows: Rows) -> Totals:
        if not self._reads_own_state:
            return {"whole": self._inner.summarize(rows)}
        return self._absorb(self.empty(), rows)

    def _absorb(self, state: Totals, rows: Rows) -> Totals:
        key = jax.random.key(np.uint32(self.seed), impl="threefry2x32")
        # States that start from `init()` side by side share a clock, so the data takes part too.
        for word in (*jnp.asarray(state["clock"].digits, jnp.uint32), _fingerprint(rows)):
            key = jax.random.fold_in(key, word)
        count = len(rows.weights.keep)
        entries = rows._entries_per_row

        def resample(replicate: tuple[PyTree, Count, Array]) -> tuple[PyTree, Count]:
            totals, weight, own_key = replicate
            uniform = jax.random.bits(own_key, (count // entries,), jnp.uint32)
            times = sum(((uniform >= cut).astype(jnp.int32) for cut in _POISSON_CUTS), jnp.int32(0))
            weights = rows.weights.times(jnp.repeat(times, entries))
            totals = self._inner._absorb(totals, rows._with_weights(weights))
            return totals, weight.merge(Count.of(weights.keep, weights))

        replicates, weights = lax.map(
            resample,
            (state["replicates"], state["weights"], jax.random.split(key, self.replicates)),
            batch_size=_divisor_up_to(self.replicates, _ROWS_AT_ONCE // max(count, 1)),
        )
        return {
            "whole": self._inner._absorb(state["whole"], rows),
            "replicates": replicates,
            "weights": weights,
            "clock": state["clock"].ticked(),
        }

    def _next_window(self, closed: Totals) -> Totals:
        return self.empty() | {"clock": closed["clock"]}

    def _whole(self, state: Totals) -> PyTree:
        return state["whole"]

    def finalize(self, state: Totals) -> Any:
        return self._inner.finalize(state["whole"])

    def interval(self, level: float = 0.95, *, local: bool = False) -> tuple[Any, Any]:
        """The percentile interval `(low, high)` since `reset()`, or over the window.

        Each end is shaped like the value that `get` gives. Replicates that have no value, such
        as an AUROC that drew no positive, are left out.
        """
        if not 0 < checks.number("level", level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}")
        state = self._read(local=local)
        scale = 1 if self._is_readable(state) else np.nan
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            drawn = [self._inner._finalize_all(x).values() for x in self._resamples(state.totals)]
            # Weibull's positions make the chance of falling between the two ends `level`.
            tails = [(1 - level) / 2, (1 + level) / 2]
            ends = [
                np.nanquantile(np.array(each, np.float64), tails, axis=0, method="weibull") * scale
                for each in zip(*drawn, strict=True)
            ]
        low, high = ([e[side] if e.ndim > 1 else float(e[side]) for e in ends] for side in (0, 1))
        return (low[0], high[0]) if len(ends) == 1 else (low, high)

    def _resamples(self, state: Totals) -> Iterator[PyTree]:
        if self._reads_own_state:
            drew_rows = np.flatnonzero((state["weights"].value > 0) | self.is_total).tolist()
            replicates = unstacked(state["replicates"], self.replicates)
            return (replicates[index] for index in drew_rows or [0])
        rng = np.random.default_rng(self.seed)

        def draw(part: Accumulator) -> Accumulator:
            return part.resampled(rng) if isinstance(part, KeptRows) else part

        return (map_parts(draw, state["whole"]) for _ in range(self.replicates))


def _fingerprint(rows: Rows) -> Array:
    """A word that depends on a sample of the batch's labels and predictions."""
    word: Array = jnp.uint32(0)
    for leaf in jax.tree.leaves(rows._batch.arrays[:2]):
        sample = leaf.ravel()[:: -(-leaf.size // _SAMPLED_WORDS) or 1].astype(jnp.float32)
        bits = lax.bitcast_convert_type(sample, jnp.uint32)
        mixers = np.random.default_rng(0).integers(2**32, size=len(bits), dtype=np.uint32) | 1
        word = word * 31 + jnp.sum((bits ^ bits >> 16) * mixers, dtype=jnp.uint32)
    return word


def _divisor_up_to(number: int, limit: int) -> int:
    """A batch size that leaves no remainder, which would be compiled apart."""
    return next(size for size in range(max(1, min(number, limit)), 0, -1) if number % size == 0)

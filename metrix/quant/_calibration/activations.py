"""A fixed-size summary of the values that flow into a layer."""

import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from metrix._kernels import bins, limbs, reduce, totals
from metrix._models import Mask
from metrix._util.typing import AnyArray
from metrix.accumulators import Accumulator, Extremes, Histogram

MANTISSA_BITS = 7  # A bin's width is then under 1% of the values in it.
BINS = bins.num_bins(MANTISSA_BITS)
ZEROS, NON_FINITE, CELLS = BINS, BINS + 1, BINS + 2
_NARROW = 64  # The products of more channels would take too much time and room.


class Activations(Accumulator):
    """Each channel's finite extremes and sums, and a histogram of all the values.

    The first row of `sums` has each channel's sum. A narrow input has one more row for each
    channel, with the sums of its products with all the channels.

    The histogram's last two cells count the exact zeros and the values that are not finite.
    """

    channels: Extremes
    sums: AnyArray
    histogram: Histogram

    @classmethod
    def empty(cls, channels: int) -> Self:
        sums = jnp.zeros((1 + channels * (channels <= _NARROW), channels), jnp.float32)
        return cls(Extremes.empty((channels,)), sums, Histogram.empty(CELLS))

    @classmethod
    def of(cls, x: ArrayLike, channel_axis: int, mask: Mask = None) -> "Activations":
        """Summarize `x` in one compiled call.

        `mask` leaves positions out, such as padding tokens. It applies where it can be `fitted` to
        the shape of `x` less the channel axis.
        """
        summary: Activations = _summarize(x, channel_axis % np.ndim(x), mask)
        return summary

    def merge(self, other: Self) -> Self:
        channels, sums = self.channels.merge(other.channels), self.sums + other.sums
        return type(self)(channels, sums, self.histogram.merge(other.histogram))

    @property
    def counts(self) -> NDArray[np.int64]:
        """The count in each cell."""
        return np.asarray(self.histogram.value, np.int64)


_add_histograms = jax.jit(Histogram.merge)


def added(totals: dict[str, Activations], seen: dict[str, Activations]) -> dict[str, Activations]:
    """The totals with one more batch's summaries. The first batch decides which names there are.

    This waits for the batch. Otherwise batches would queue up, and a loader might overwrite one.
    """
    # The channels are merged on the host, since each count of them would compile a program.
    on_host = jax.device_get({name: (each.channels, each.sums) for name, each in seen.items()})

    def add(name: str) -> Activations:
        extremes, sums = on_host[name]
        if (total := totals.get(name)) is None:
            return Activations(extremes, sums.astype(np.float64), seen[name].histogram)
        if (before := len(total.channels.low)) != (now := len(extremes.low)):
            raise ValueError(
                f"the input of {name!r} had {before} channels, and now has {now}; "
                "pad the batches to one shape"
            )
        histogram = _add_histograms(total.histogram, seen[name].histogram)
        return Activations(total.channels.merge(extremes), total.sums + sums, histogram)

    return {name: add(name) if name in seen else totals[name] for name in totals or seen}


def fitted(mask: Array | Mask, positions: tuple[int, ...]) -> Array | None:
    """A mask of `(examples, tokens)` in the shape `positions`, or None if that is not by token.

    A model may have flattened the two axes, swapped them, or added an axis of attention heads.
    """
    if mask is None:
        return None
    keep = jnp.asarray(mask, bool)
    if len(positions) == 1 and positions[0] % keep.size == 0:
        return keep.ravel().repeat(positions[0] // keep.size)
    for each in (keep, keep.T):
        if positions[: each.ndim] == each.shape:
            heads = (1,) * (len(positions) - each.ndim)
            return jnp.broadcast_to(each.reshape(each.shape + heads), positions)
    return None


@functools.partial(jax.jit, static_argnums=1)
def _summarize(x: Array, axis: int, mask: Array | None) -> Activations:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    x = x.astype(jnp.float32).reshape(math.prod(before), x.shape[axis], math.prod(after))
    good = jnp.isfinite(x)
    cell = jnp.where(good, jnp.where(x == 0, ZEROS, bins.float_bin(x, MANTISSA_BITS)), NON_FINITE)
    if (keep := fitted(mask, before + after)) is not None:
        keep = keep.reshape(x.shape[0], 1, x.shape[2])
        good, cell = good & keep, jnp.where(keep, cell, -1)
    low, high, x = (jnp.where(good, x, other) for other in (jnp.inf, -jnp.inf, 0))
    sums = [x.sum(axis=(0, 2))[None]]
    if x.shape[1] <= _NARROW:
        sums.append(jnp.einsum("aib,ajb->ij", x, x, precision="highest"))
    for along in (0, 1):
        low, high = reduce.fused([reduce.minimum(low), reduce.maximum(high)], along)
    counts = limbs.of(
        *totals.sums([jnp.ones(cell.size, bool)], totals.Segments(cell.ravel(), CELLS))
    )
    return Activations(Extremes(low, high), jnp.concatenate(sums), Histogram(counts))

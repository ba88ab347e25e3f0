"""SmoothQuant (Xiao et al., 2023): moves the size of an input's large channels into the weight."""

from collections.abc import Mapping, Sequence

import numpy as np

from metrix._util.typing import HostArray
from metrix.quant._jax.graph import Site, constant
from metrix.quant._kernels.integer import Matrices

# No channel counts as smaller than this share of the mean. One that calibration left idle would
# otherwise be magnified without bound.
_FLOOR = 0.01


def smoothing_factors(
    sites: Sequence[Site],
    owners: Mapping[str, str],
    peaks: Mapping[str, HostArray],
    strengths: Mapping[str, float],
) -> dict[str, HostArray]:
    """`max|input| ** strength / max|weight| ** (1 - strength)` for each channel of each layer.

    `peaks` has each layer's `max|input|`. Layers with the same owner share a weight, and so get the
    same factors.
    """
    factors: dict[str, HostArray] = {}
    for site in sites:
        sharers = [name for name, owner in owners.items() if owner == site.name]
        if not (seen := [peaks[name] for name in sharers if name in peaks]):
            continue
        by_term = abs(np.asarray(smoothed(site, np.asarray(constant(site.weight)), None))).max(
            axis=2
        )
        weights = np.zeros(site.channels)
        channels = np.broadcast_to(site.layout.term_channels(), by_term.shape)
        np.maximum.at(weights, channels, by_term)
        strength = strengths[site.name]
        found = _floored(np.max(seen, axis=0)) ** strength / _floored(weights) ** (1 - strength)
        factors |= dict.fromkeys(sharers, found)
    return factors


def smoothed(site: Site, weight: Matrices, factors: Matrices | None) -> Matrices:
    """The layer's float32 matrices, with each term multiplied by the factor of its channel."""
    matrices = site.layout.matrices(weight).astype(np.float32, copy=False)
    return matrices if factors is None else matrices * factors[site.layout.term_channels(), None]


def _floored(peaks: HostArray) -> HostArray:
    floored: HostArray = np.maximum(peaks, _FLOOR * peaks.mean() or 1)
    return floored

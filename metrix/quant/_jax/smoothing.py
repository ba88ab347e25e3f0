"""SmoothQuant (Xiao et al., 2023): moves the size of an input's large channels into the weight."""

from collections.abc import Mapping

import numpy as np

from metrix._util.typing import HostArray
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._jax.graph import constant
from metrix.quant._jax.program import Executable

# No channel counts as smaller than this share of the mean. One that calibration left idle would
# otherwise be magnified without bound.
_FLOOR = 0.01
# Smoothing makes the codes of a weight's quiet channels coarser, and look-ups read all channels.
_MAX_TIED_SMOOTHING = 0.5


def smoothing_factors(
    program: Executable, seen: Mapping[str, Distribution], strength: float
) -> dict[str, tuple[float, ...]]:
    """`max|input| ** strength / max|weight| ** (1 - strength)` for each channel of each layer.

    Layers that share a weight get the same factors. Four digits keep a plan's file small.
    """
    factors: dict[str, tuple[float, ...]] = {}
    for site in program.sites:
        sharers = [name for name, owner in program.owners.items() if owner == site.name]
        if not (ends := [seen[name].channel_ranges() for name in sharers if name in seen]):
            continue
        inputs, weights = np.nan_to_num(np.abs(ends)).max(axis=(0, 1)), np.zeros(site.channels)
        by_term = np.abs(site.matrices(np.asarray(constant(site.weight)), None)).max(axis=2)
        np.maximum.at(weights, np.broadcast_to(site.layout.term_channels(), by_term.shape), by_term)
        own = min(strength, _MAX_TIED_SMOOTHING) if program.layers[site.name].is_tied else strength
        found = _floored(inputs) ** own / _floored(weights) ** (1 - own)
        factors |= dict.fromkeys(sharers, tuple(float(f"{each:.4g}") for each in found))
    return factors


def _floored(peaks: HostArray) -> HostArray:
    floored: HostArray = np.maximum(peaks, _FLOOR * peaks.mean() or 1)
    return floored

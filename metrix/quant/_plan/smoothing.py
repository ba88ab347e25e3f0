"""SmoothQuant (Xiao et al., 2023): moves the size of an input's large channels into the weight."""

from collections.abc import Mapping, Sequence

import numpy as np

from metrix._util.typing import HostArray
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._layers import Layer
from metrix.quant._quantizable import Quantizable

# No channel counts as smaller than this share of the mean. One that calibration left idle would
# otherwise be magnified without bound.
_FLOOR = 0.01
# Smoothing makes the codes of a weight's quiet channels coarser, and look-ups read all channels.
_MAX_TIED_SMOOTHING = 0.5


def smoothing_factors(
    model: Quantizable, layers: Sequence[Layer], seen: Mapping[str, Distribution]
) -> dict[str, tuple[float, ...]]:
    """`max|input| ** strength / max|weight| ** (1 - strength)` for each channel of each layer.

    The strength is that of the layer's scheme, and a layer without one gets no factors.
    Layers that share a weight get the same factors.
    """
    factors: dict[str, tuple[float, ...]] = {}
    for layer in layers:
        strength = model.scheme.for_layer(layer.name).smooth
        if strength is None or layer.name not in seen or layer.name in factors or layer.obstacle:
            continue
        matrices, term_channels, sharers = model.weight(layer.name)
        ends = [seen[name].channel_ranges() for name in sharers if name in seen]
        inputs, by_term = np.nan_to_num(np.abs(ends)).max(axis=(0, 1)), abs(matrices).max(axis=2)
        weights = np.zeros(len(inputs))
        np.maximum.at(weights, np.broadcast_to(term_channels, by_term.shape), by_term)
        own = min(strength, _MAX_TIED_SMOOTHING) if layer.is_tied else strength
        found = _floored(inputs) ** own / _floored(weights) ** (1 - own)
        factors |= dict.fromkeys(sharers, shortened(found))
    return factors


def shortened(values: HostArray) -> tuple[float, ...]:
    """The values to four digits, which keeps a plan's file small."""
    return tuple(float(f"{each:.4g}") for each in values)


def _floored(peaks: HostArray) -> HostArray:
    floored: HostArray = np.maximum(peaks, _FLOOR * peaks.mean() or 1)
    return floored

"""Each layer's own error under any scheme, worked out on the host from one run of the model."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from metrix._data.batch import Batch
from metrix._data.padding import position_mask
from metrix._util.typing import HostArray
from metrix.quant._kernels.integer import InputQuantizer
from metrix.quant._kernels.packed import WeightGrid
from metrix.quant._layers import Layer, Range
from metrix.quant._quantizable import Quantizable
from metrix.quant._scheme import Scheme

_ROWS = 64
# A vocabulary has far more channels than an estimate needs.
_MOST_CHANNELS = 2048


class LocalErrors:
    """Simulates one layer at a time on rows of its float input, so no graph is quantized for it.

    Weights are rounded to nearest here, so GPTQ does better than is said.
    """

    def __init__(self, model: Quantizable, batch: Batch) -> None:
        self._model = model
        self._rows: Mapping[str, HostArray] = model.sample_rows(
            batch.inputs, position_mask(batch), _ROWS
        )

    @np.errstate(all="ignore")
    def snr_db(
        self, layer: Layer, scheme: Scheme, bounds: Range | None, factors: Sequence[float] | None
    ) -> float:
        """The signal-to-noise ratio of the layer's output, or NaN if the batch didn't reach it.

        Each row counts alike. Otherwise the few huge ones that set a range would hide what that
        range does to all the others.

        Args:
            layer: a layer or a table without an obstacle.
            scheme: the model's scheme.
            bounds: the fixed range of its input, or None for a range for each row.
            factors: SmoothQuant's factor for each channel of its input, if it is smoothed.
        """
        matrices, term_channels, _ = self._model.weight(layer.name)
        matrices = matrices[..., :: math.ceil(matrices.shape[2] / _MOST_CHANNELS)]
        if layer.kind == "embedding":
            return _snr_db(matrices.mT, _rounded(matrices, layer, scheme).mT)
        if (rows := self._rows.get(layer.name)) is None:
            return math.nan
        if factors is not None:
            by_term = np.asarray(factors, np.float32)[term_channels]
            rows, matrices = rows / by_term[:, None], matrices * by_term[..., None]
        own, given = scheme.for_layer(layer.name), rows
        if own.activations:
            ends = bounds or (x(axis=(0, 2), keepdims=True) for x in (rows.min, rows.max))
            grid = InputQuantizer(own.activations, own.symmetric).grid_over(*map(np.asarray, ends))
            codes = own.activations.round(rows / grid.scale, grid.zero_point)
            given = ((codes - grid.zero_point) * grid.scale).astype(np.float32)
        return _snr_db(rows @ matrices, given @ _rounded(matrices, layer, scheme))


def _rounded(matrices: HostArray, layer: Layer, scheme: Scheme) -> HostArray:
    format, terms = layer.format(scheme), matrices.shape[1]
    size = layer.block_size(scheme, terms)
    scale, zero_point = WeightGrid.spanning(matrices, format, size).for_each_term(size, terms)
    rounded: HostArray = (format.round(matrices / scale, zero_point) - zero_point) * scale
    return rounded


def _snr_db(wanted: HostArray, found: HostArray) -> float:
    """For outputs shaped `(groups, rows, channels)`."""
    signal, noise = (np.square(x, dtype=np.float64).sum((0, 2)) for x in (wanted, found - wanted))
    shares = (noise / signal)[signal > 0]
    return float(-10 * np.log10(shares.mean())) if len(shares) else math.nan

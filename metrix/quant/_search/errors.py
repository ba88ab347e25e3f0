"""Each layer's own error under any scheme, worked out on the host from a few rows of its input."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from metrix._data.batch import Batch
from metrix._data.padding import position_mask
from metrix._util.typing import HostArray
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._calibration.observations import Observations
from metrix.quant._kernels.integer import InputQuantizer
from metrix.quant._kernels.packed import WeightGrid
from metrix.quant._layers import Layer, Range, Ranges, Smoothing
from metrix.quant._quantizable import Quantizable, Weight
from metrix.quant._scheme import Scheme

_ROWS = 64
# Most layers have far more channels than an estimate needs.
_MOST_CHANNELS = 128


class LocalErrors:
    """Simulates one layer at a time on rows of its float input, so no graph is quantized for it.

    Weights are rounded to nearest here, so the other roundings do better than is said.
    """

    def __init__(self, model: Quantizable, rows: Callable[[str], HostArray | None]) -> None:
        self._model, self._rows = model, rows
        self._weights: dict[str, Weight] = {}

    @classmethod
    def on_batch(cls, model: Quantizable, batch: Batch) -> Self:
        """With rows from one run of the model."""
        return cls(model, model.sample_rows(batch.inputs, position_mask(batch), _ROWS).get)

    @classmethod
    def from_statistics(cls, model: Quantizable, found: Observations) -> Self:
        """With rows that are drawn to fit the statistics, so that it takes no examples."""

        @functools.cache
        def rows(name: str) -> HostArray | None:
            if name not in found.tensors or not found.tensors[name].finite:
                return None
            drawn = _drawn_rows(found.tensors[name])
            return drawn[:, errors.weight(name).term_channels].transpose(1, 0, 2)

        errors = cls(model, rows)
        return errors

    def weight(self, name: str) -> Weight:
        """The layer's weight, with evenly spaced output channels in place of all."""
        if name not in self._weights:
            weight = self._model.weight(name)
            step = math.ceil(weight.matrices.shape[2] / _MOST_CHANNELS)
            self._weights[name] = weight._replace(matrices=weight.matrices[..., ::step].copy())
        return self._weights[name]

    def by_layer(
        self, layers: Sequence[Layer], scheme: Scheme, ranges: Ranges, smoothing: Smoothing
    ) -> dict[str, float]:
        """`snr_db` for each layer in `ranges` that the rows reach, with the worst first."""
        found = {
            it.name: self.snr_db(it, scheme, ranges[it.name], smoothing.get(it.name))
            for it in layers
            if it.name in ranges and not it.obstacle
        }
        reached = [name for name in found if not math.isnan(found[name])]
        return {name: found[name] for name in sorted(reached, key=found.__getitem__)}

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
        matrices, term_channels, _ = self.weight(layer.name)
        if layer.kind == "embedding":
            return _snr_db(matrices.mT, _rounded(matrices, layer, scheme).mT)
        if (rows := self._rows(layer.name)) is None:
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
        outputs = [rows @ matrices, given @ _rounded(matrices, layer, scheme)]
        if layer.is_tied:  # These are logits, and a shift that they all share changes nothing.
            outputs = [each - each.mean(axis=2, keepdims=True) for each in outputs]
        return _snr_db(*outputs)


def _drawn_rows(seen: Distribution) -> HostArray:
    """Rows of values from the histogram, the larger ones in the channels with larger extremes."""
    random, (lows, highs) = np.random.default_rng(0), np.nan_to_num(seen.channel_ranges())
    values, counts = np.append(np.mean(seen.spans(), axis=0), 0), np.append(seen.counts, seen.zeros)
    drawn = random.choice(values, (_ROWS, len(lows)), p=counts / counts.sum())
    drawn = np.take_along_axis(drawn, abs(drawn).argsort(axis=1), axis=1)
    peaks = np.maximum(-lows, highs)
    ranks = (peaks * random.random(drawn.shape)).argsort(axis=1).argsort(axis=1)
    rows = np.take_along_axis(drawn, ranks, axis=1).clip(lows, highs)
    # A language model may rest on a few huge values, too rare to be drawn, that a range would clip.
    rows[0, peaks.argmax()] = max(seen.extremes, key=abs)
    return np.asarray(rows, np.float32)


def _rounded(matrices: HostArray, layer: Layer, scheme: Scheme) -> HostArray:
    format, terms = layer.format(scheme), matrices.shape[1]
    size = layer.block_size(scheme, terms)
    scale, zero_point = WeightGrid.spanning(matrices, format, size).for_each_term(size, terms)
    rounded: HostArray = (format.round(matrices / scale, zero_point) - zero_point) * scale
    return rounded


def _snr_db(wanted: HostArray, found: HostArray) -> float:
    """For outputs shaped `(groups, rows, channels)`. The signal is what varies from row to row."""
    reached = wanted.any(axis=(0, 2))
    if not reached.any():
        return math.nan
    wanted, errors = wanted[:, reached], (found - wanted)[:, reached]
    varying = wanted - np.median(wanted, axis=1, keepdims=True)
    whole, signal, noise = (
        np.square(x, dtype=np.float64).sum((0, 2)) for x in (wanted, varying, errors)
    )
    # A row may lie near the median by chance, and a lone row is the median.
    signal = np.maximum(signal, np.median(signal) / 10) if np.median(signal) else whole
    return float(-10 * np.log10(np.mean(noise / signal)))

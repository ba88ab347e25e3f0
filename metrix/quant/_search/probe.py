"""The errors and the inputs of a quantized model's layers, for a report's page."""

import dataclasses
import functools
import math

import numpy as np

from metrix._data.padding import position_mask
from metrix._scoring.layers import FirstExamples, InputHistogram
from metrix._util import progress
from metrix.quant._calibration.activations import Activations, added
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._layers import Layer, Range, Ranges, Smoothing
from metrix.quant._quantizable import Quantizable
from metrix.quant._scheme import Scheme
from metrix.quant._search.errors import LocalErrors

_BARS = 70


@dataclasses.dataclass(eq=False)
class LayerProbe:
    """Runs only the float `model`, on a sample. Nothing runs until it is asked for."""

    model: Quantizable
    scheme: Scheme
    ranges: Ranges
    smoothing: Smoothing
    sample: FirstExamples

    @property
    def num_examples(self) -> int:
        return self.sample.num_examples

    @property
    def precisions(self) -> dict[str, str]:
        return {it.name: it.format(self.scheme).name for it in self._layers}

    @functools.cached_property
    def snr_db(self) -> dict[str, float]:
        progress.step("finding each layer's error")
        errors = LocalErrors.on_batch(self._source, self.sample.batches[0])
        return errors.by_layer(self._layers, self.scheme, self.ranges, self.smoothing)

    @functools.cached_property
    def inputs(self) -> dict[str, InputHistogram]:
        totals: dict[str, Activations] = {}
        for batch in self.sample.batches:
            totals = added(totals, self._source.observe(batch.inputs, position_mask(batch))[1])
        # An embedding's inputs are ids, and a smoothed layer's range is not that of these values.
        seen = [name for name in self.snr_db if name in totals and name not in self.smoothing]
        return {name: _histogram(totals[name], self.ranges[name]) for name in seen}

    @functools.cached_property
    def _source(self) -> Quantizable:
        return self.model.with_scheme(self.scheme)

    @functools.cached_property
    def _layers(self) -> tuple[Layer, ...]:
        return self._source.layers(self.sample.batches[0].inputs)


def _histogram(summary: Activations, chosen: Range | None) -> InputHistogram:
    seen = Distribution.of(summary)
    ends = [0, *(chosen or ()), *(seen.extremes if seen.finite else ())]
    edges = np.linspace(min(ends), max(ends) if any(ends) else 1, _BARS + 1)
    low, high = chosen or (-math.inf, math.inf)
    # A value that equals a bound is not clipped, even if it is alone in its bin.
    inside = np.diff(seen.count_below(np.nextafter([low, high], [-math.inf, math.inf])))[0]
    counts = np.diff(seen.count_below(edges[1:-1]), prepend=0, append=seen.counts.sum())
    total = max(seen.finite + seen.non_finite, 1)
    clipped = (seen.counts.sum() - inside) / total
    return InputHistogram(counts, edges, chosen, clipped, seen.zeros / total, seen.non_finite)

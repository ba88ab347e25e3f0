"""What each layer adds to a quantized model's error, measured on a few examples."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from metrix._core.base import EvalMetric
from metrix._data.batch import Batch
from metrix._data.outputs import main_output, on_host
from metrix._data.padding import position_mask
from metrix._models.base import Forward
from metrix._scoring.fidelity import Fidelity
from metrix._scoring.layers import FirstExamples, InputHistogram
from metrix._util.trees import copied
from metrix._util.typing import HostArray
from metrix.quant._calibration.activations import Activations, added
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._layers import Range, Ranges
from metrix.quant._quantizable import Quantizable
from metrix.quant._search.layers import without

_BARS = 70


@dataclasses.dataclass(eq=False)
class LayerProbe:
    """Runs `model` on a sample with chosen layers quantized. Nothing runs until it is asked for.

    `members` and `from_logits` tell whether the outputs are logits, as they do for `Fidelity`.
    """

    model: Quantizable
    ranges: Ranges
    sample: FirstExamples
    members: Sequence[EvalMetric]
    from_logits: bool | None = None
    in_float: frozenset[str] = frozenset()
    _alone: dict[str, float] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def names(self) -> list[str]:
        layers = self.model.layers(self.sample.batches[0].inputs)
        return [layer.name for layer in layers if layer.name in self.ranges]

    @property
    def num_examples(self) -> int:
        return self.sample.num_examples

    def measure(self, ranges: Ranges) -> float:
        """The outputs' signal-to-noise ratio in dB under these ranges, with logits centred."""
        found, trial = Fidelity(self.members, self.from_logits), self.model.trial(ranges)
        for expected, batch in zip(self._reference, self.sample.batches, strict=True):
            found.add(expected, output_of(trial, batch), batch)
        return next((x for x in (found.logit_snr_db, found.snr_db) if x is not None), math.nan)

    def alone(self, name: str) -> float:
        """The signal-to-noise ratio with only this layer quantized."""
        if name not in self._alone:
            self._alone[name] = self.measure(without(self.ranges, set(self.names) - {name}))
        return self._alone[name]

    @property
    def snr_db(self) -> dict[str, float]:
        return {name: self.alone(name) for name in self.names}

    @functools.cached_property
    def inputs(self) -> dict[str, InputHistogram]:
        totals: dict[str, Activations] = {}
        for batch in self.sample.batches:
            totals = added(totals, self.model.observe(batch.inputs, position_mask(batch))[1])
        seen = [name for name in self.names if name in totals]  # An embedding's inputs are ids.
        return {name: _histogram(totals[name], self.ranges[name]) for name in seen}

    @functools.cached_property
    def _reference(self) -> list[HostArray]:
        in_float = self.model.compiled()
        return [output_of(in_float, batch) for batch in self.sample.batches]


def output_of(model: Forward, batch: Batch) -> HostArray:
    return on_host(main_output(model(copied(batch.inputs))))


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

"""What each layer adds to a quantized model's error, measured on a few examples."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from metrix._core.base import EvalMetric
from metrix._kernels import bins
from metrix._models.base import Forward
from metrix._scoring.fidelity import Fidelity
from metrix._scoring.layers import FirstExamples, InputHistogram
from metrix._scoring.outputs import main_output, on_host
from metrix._scoring.padding import position_mask
from metrix._util.trees import copied
from metrix._util.typing import HostArray
from metrix.quant._calibration import activations
from metrix.quant._calibration.activations import Activations
from metrix.quant._layers import Range, Ranges
from metrix.quant._quantizable import Quantizable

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
        for each in zip(self._reference, self._outputs(trial), self.sample.batches, strict=True):
            found.add(*each)
        return next((x for x in (found.logit_snr_db, found.snr_db) if x is not None), math.nan)

    def alone(self, name: str) -> float:
        """The signal-to-noise ratio with only this layer quantized."""
        if name not in self._alone:
            others = set(self.names) - {name}  # The ranges of tensors that are no layer stay.
            ranges = {key: each for key, each in self.ranges.items() if key not in others}
            self._alone[name] = self.measure(ranges)
        return self._alone[name]

    @property
    def snr_db(self) -> dict[str, float]:
        return {name: self.alone(name) for name in self.names}

    @functools.cached_property
    def inputs(self) -> dict[str, InputHistogram]:
        totals: dict[str, Activations] = {}
        for batch in self.sample.batches:
            for name, summary in self.model.observe(batch.inputs, position_mask(batch))[1].items():
                totals[name] = totals[name].merge(summary) if name in totals else summary
        seen = [name for name in self.names if name in totals]  # An embedding's inputs are ids.
        return {name: _histogram(totals[name], self.ranges[name]) for name in seen}

    @functools.cached_property
    def _reference(self) -> list[HostArray]:
        return self._outputs(self.model.compiled())

    def _outputs(self, run: Forward) -> list[HostArray]:
        return [on_host(main_output(run(copied(batch.inputs)))) for batch in self.sample.batches]


def _histogram(summary: Activations, chosen: Range | None) -> InputHistogram:
    cells = summary.counts
    extremes = [summary.channels.minimum, summary.channels.maximum, chosen or (), [0]]
    low, high = (bound(np.concatenate(extremes)) for bound in (np.nanmin, np.nanmax))
    fine_edges = np.clip(bins.float_bin_edges(activations.MANTISSA_BITS), low, high)
    below = np.concatenate([[0], np.cumsum(cells[: activations.BINS])])
    edges = np.linspace(low, high if high > low else 1, _BARS + 1)
    inside = np.diff(np.interp(chosen or (low, high), fine_edges, below))[0]
    total = max(cells.sum(), 1)
    return InputHistogram(
        np.diff(np.interp(edges, fine_edges, below)),
        edges,
        chosen,
        (below[-1] - inside) / total,
        cells[activations.ZEROS] / total,
        int(cells[activations.NON_FINITE]),
    )

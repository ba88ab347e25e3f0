"""What each layer adds to a quantized model's error, measured on a few examples."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from metrix._core.base import EvalMetric
from metrix._kernels import bins
from metrix._models import Activations, Model, Range, Ranges, activations
from metrix._models.base import Forward
from metrix._scoring.batch import Batch, kept_rows, num_rows, take_rows
from metrix._scoring.fidelity import Fidelity
from metrix._scoring.outputs import main_output, on_host
from metrix._scoring.padding import position_mask
from metrix._util.trees import copied
from metrix._util.typing import Floats, HostArray

_BARS = 70


@dataclasses.dataclass(frozen=True)
class InputHistogram:
    """A layer's inputs in even bins, and the shares that are zero and outside its `range`."""

    counts: Floats
    edges: Floats
    range: Range | None
    clipped: float
    zeros: float
    non_finite: int

    @classmethod
    def of(cls, summary: Activations, chosen: Range | None) -> Self:
        cells = summary.counts
        extremes = [summary.channels.minimum, summary.channels.maximum, chosen or (), [0]]
        low, high = (bound(np.concatenate(extremes)) for bound in (np.nanmin, np.nanmax))
        fine_edges = np.clip(bins.float_bin_edges(activations.MANTISSA_BITS), low, high)
        below = np.concatenate([[0], np.cumsum(cells[: activations.BINS])])
        edges = np.linspace(low, high if high > low else 1, _BARS + 1)
        inside = np.diff(np.interp(chosen or (low, high), fine_edges, below))[0]
        total = max(cells.sum(), 1)
        return cls(
            np.diff(np.interp(edges, fine_edges, below)),
            edges,
            chosen,
            (below[-1] - inside) / total,
            cells[activations.ZEROS] / total,
            int(cells[activations.NON_FINITE]),
        )


class Sample:
    """A stream's first few examples."""

    def __init__(self, examples: int) -> None:
        self.batches: list[Batch] = []
        self.num_examples = 0
        self._wanted = examples

    @property
    def is_full(self) -> bool:
        return self.num_examples >= self._wanted

    def offer(self, batch: Batch) -> None:
        if not self.is_full and len(rows := np.flatnonzero(kept_rows(batch))):
            self.num_examples += len(rows)
            # Masked rows may hold anything. Real ones take their place, so that the shape stays.
            kept = Batch(batch.inputs, batch.labels, mask=batch.mask)
            self.batches.append(take_rows(kept, np.resize(rows, num_rows(batch))))


@dataclasses.dataclass(eq=False)
class LayerProbe:
    """Runs `model` on a sample with chosen layers quantized. Nothing runs until it is asked for.

    `members` and `from_logits` tell whether the outputs are logits, as they do for `Fidelity`.
    """

    model: Model
    ranges: Ranges
    sample: Sample
    members: Sequence[EvalMetric]
    from_logits: bool | None = None
    in_float: frozenset[str] = frozenset()
    _alone: dict[str, float] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def names(self) -> list[str]:
        layers = self.model.layers(self.sample.batches[0].inputs)
        return [layer.name for layer in layers if layer.name in self.ranges]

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
        return {name: InputHistogram.of(totals[name], self.ranges[name]) for name in seen}

    @functools.cached_property
    def _reference(self) -> list[HostArray]:
        return self._outputs(self.model.compiled())

    def _outputs(self, run: Forward) -> list[HostArray]:
        return [on_host(main_output(run(copied(batch.inputs)))) for batch in self.sample.batches]

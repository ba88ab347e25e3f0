"""All that scoring knows of quantized models: how they are timed, and their errors by layer."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from metrix._core.base import EvalMetric
from metrix._models import Model
from metrix._models.base import Forward
from metrix._scoring.batch import Batch, kept_rows, num_rows, take_rows
from metrix._util.typing import Floats


class Precompiled(Model):
    """A model that is always compiled, so those that it is timed against must be too."""

    @abc.abstractmethod
    def compile_alike(self, other: Model) -> Forward:
        """`other`, compiled as this model is, if it can be."""


class FirstExamples:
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


@dataclasses.dataclass(frozen=True)
class InputHistogram:
    """A layer's inputs in even bins, and the shares that are zero and outside its `range`."""

    counts: Floats
    edges: Floats
    range: tuple[float, float] | None
    clipped: float
    zeros: float
    non_finite: int


class LayerErrors(Protocol):
    """What each quantized layer adds to a candidate's error. Nothing runs until it is asked for."""

    in_float: frozenset[str]  # The layers that `tune` returned to float.

    @property
    def num_examples(self) -> int: ...

    @property
    def snr_db(self) -> Mapping[str, float]:
        """By layer, the outputs' signal-to-noise ratio with only that layer quantized."""

    @property
    def inputs(self) -> Mapping[str, InputHistogram]: ...


# `metrix.quant` adds itself here, since a candidate that it wrote may arrive as a plain file. Each
# is given the candidate, the baseline, a sample, the metrics and `from_logits`.
layer_probes: list[
    Callable[[Model, Model, FirstExamples, Sequence[EvalMetric], bool | None], LayerErrors | None]
] = []

"""All that scoring knows of quantized models: how they are timed, and their errors by layer."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, Self

import jax
import numpy as np

from metrix._data.batch import Batch, kept_rows, num_rows, take_rows
from metrix._models import Model
from metrix._models.base import Forward
from metrix._util.trees import is_array
from metrix._util.typing import Floats

_MAX_BATCHES = 256


class Precompiled(Model):
    """A model that is always compiled, so those that it is timed against must be too."""

    @abc.abstractmethod
    def compile_alike(self, other: Model) -> Forward:
        """`other`, compiled as this model is, if it can be."""


class FirstExamples:
    """Copies of a stream's first batches, until they hold enough `examples` and enough `values`."""

    def __init__(self, examples: int, values: int = 0) -> None:
        self.batches: list[Batch] = []
        self.num_examples = 0
        self._wanted, self._values_wanted = examples, values

    @property
    def is_full(self) -> bool:
        has_values = self._values_wanted <= 0 or len(self.batches) >= _MAX_BATCHES
        return has_values and self.num_examples >= self._wanted

    def offer(self, batch: Batch) -> None:
        if not self.is_full and len(rows := np.flatnonzero(kept_rows(batch))):
            parts = batch.inputs, batch.labels
            arrays = filter(is_array, jax.tree.leaves(parts))
            self.num_examples += len(rows)
            self._values_wanted -= sum(math.prod(it.shape) for it in arrays)
            # Masked rows may hold anything, so kept rows are repeated to fill the batch's shape.
            rows = np.resize(rows, num_rows(batch))
            self.batches.append(take_rows(Batch(*parts, mask=batch.mask), rows))

    def fill(self, batches: Iterable[Batch]) -> Self:
        """Offer these batches, and draw no more of them than are needed."""
        for batch in batches:
            self.offer(batch)
            if self.is_full:
                break
        return self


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

    @property
    def precisions(self) -> Mapping[str, str]: ...

    @property
    def num_examples(self) -> int: ...

    @property
    def snr_db(self) -> Mapping[str, float]:
        """The signal-to-noise ratio of each layer's own output, with the worst first."""

    @property
    def inputs(self) -> Mapping[str, InputHistogram]: ...


# Finding a quantized ONNX file's errors by layer takes `metrix.quant`, which scoring can't import.
# So `quant` adds its function here on import, and `metrix.compare` imports `quant` when first used.
# A function gets the candidate, the baseline and a sample.
layer_probes: list[Callable[[Model, Model, FirstExamples], LayerErrors | None]] = []

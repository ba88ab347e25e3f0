"""What quantizing asks of a float model, whichever backend it has."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from metrix._models import Handle, Mask, Model, ModelInputs, Outputs
from metrix._models.base import Forward
from metrix._util.typing import HostArray
from metrix.quant._calibration.activations import Activations
from metrix.quant._layers import Layer, Ranges, Smoothing
from metrix.quant._scheme import Scheme

TORCH_ADVICE = (
    "metrix can score and compare a PyTorch module, but it calibrates and quantizes only JAX "
    "functions and ONNX files; export the module with torch.onnx.export, and pass an ONNX file"
)


@dataclasses.dataclass(frozen=True)
class Calibration:
    """What a scheme may need beside the ranges, to quantize the weights.

    Attributes:
        smoothing: for each smoothed layer, the factors that its input's channels are divided by.
        examples: the batches that GPTQ rounds for, each with its mask as for `Quantizable.observe`.
        directions: for each layer whose bias is corrected, the main directions of its input.
        packed: what `packed_weights` gave, to be used in place of quantizing again.
    """

    smoothing: Smoothing = dataclasses.field(default_factory=dict)
    examples: Sequence[tuple[ModelInputs, Mask]] = ()
    directions: Mapping[str, Sequence[Sequence[float]]] = dataclasses.field(default_factory=dict)
    packed: Mapping[str, HostArray] = dataclasses.field(default_factory=dict)

    def factors(self, name: str, channels: int) -> HostArray | None:
        if name not in self.smoothing:
            return None
        return _checked([self.smoothing[name]], "smoothing factors", name, channels).ravel()

    def directions_by_term(self, name: str, term_channels: HostArray) -> HostArray | None:
        if name not in self.directions:
            return None
        channels = term_channels.max() + 1
        rows = _checked(self.directions[name], "values in a direction", name, channels)
        return np.take(rows, term_channels, axis=1)


def _checked(rows: Sequence[Sequence[float]], what: str, name: str, channels: int) -> HostArray:
    if wrong := [len(row) for row in rows if len(row) != channels]:
        raise ValueError(
            f"the plan has {wrong[0]} {what} for {name!r}, whose input has {channels} channels; "
            "calibrate and quantize the model again"
        )
    return np.array(rows, np.float32)


class Weight(NamedTuple):
    """A layer's weight in float, in one form for every kind of layer and every backend.

    Attributes:
        matrices: shaped `(groups, terms, channels)`. A table's rows are its channels.
        term_channels: the channel of the input that each term multiplies, `(groups or 1, terms)`.
        sharers: the layers that have these same matrices, itself included.
    """

    matrices: HostArray
    term_channels: HostArray
    sharers: tuple[str, ...]


class InputsNeededError(ValueError):
    """A model's layers are only found by running it, and it has had no inputs yet."""


class Quantizable(Handle, abc.ABC):
    """A float model under a scheme, which is INT8 until `with_scheme` sets another.

    Where a method takes `inputs` only to find the layers, their shapes and types are enough. A
    backend that needs them and has had none raises `InputsNeededError`.
    """

    scheme = Scheme()
    # GPTQ's scales of 4-bit blocks are exact in bfloat16, so a backend may hold them in 2 bytes.
    gptq_scale_bytes = 4

    @property
    def model(self) -> Model:
        return self._model

    def __call__(self, inputs: ModelInputs) -> Outputs:
        return self._model(inputs)

    @abc.abstractmethod
    def with_scheme(self, scheme: Scheme, calibration: Calibration | None = None) -> Self:
        """The same model under `scheme`. A backend that cannot run it raises `ValueError`."""

    @abc.abstractmethod
    def layers(self, inputs: ModelInputs = None) -> tuple[Layer, ...]:
        """The layers in order of execution, with any embedding tables that the scheme covers."""

    @abc.abstractmethod
    def parameters(self, inputs: ModelInputs = None) -> tuple[Layer, ...]:
        """Its other arrays, such as biases, by which it is told from a model that differs there."""

    @abc.abstractmethod
    def remarks(self, inputs: ModelInputs = None) -> tuple[str, ...]:
        """Sentences to print below the table of layers, such as what else stays in float."""

    @abc.abstractmethod
    def observe(
        self, inputs: ModelInputs, mask: Mask = None
    ) -> tuple[Outputs, dict[str, Activations]]:
        """The outputs for one batch, and a summary of the input of each layer without an obstacle.

        `mask` marks the positions within examples that count, as for `Activations.of`. A backend
        that needs the ranges of other tensors adds their summaries, under names that no layer has.
        """

    @abc.abstractmethod
    def weight(self, name: str) -> Weight:
        """That of a layer or a table which has no obstacle. The layers must be known already."""

    @abc.abstractmethod
    def sample_rows(self, inputs: ModelInputs, mask: Mask, count: int) -> dict[str, HostArray]:
        """For each product without an obstacle, up to `count` rows of what its matrices multiply.

        They come from one run, are spread over the batch, and are shaped `(groups or 1, rows,
        terms)`. A row of zeros stands for none.
        """

    @abc.abstractmethod
    def quantized(self, ranges: Ranges) -> Model:
        """A copy with the layers in `ranges` quantized. `ranges` is keyed as for `observe`."""

    def compiled(self) -> Forward:
        """The float model, compiled as its quantized copies are, so that their times compare."""
        return self._model

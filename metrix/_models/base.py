"""What scoring and quantization ask of a model, whichever backend runs it."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from metrix._kernels.formats import Format
from metrix._models.activations import Activations, Mask
from metrix._models.fingerprint import Fingerprint
from metrix._models.scheme import Scheme
from metrix._util.files import PathLike
from metrix._util.typing import HostArray

# One batch as a user's model takes it and returns it: an array, or any nesting of arrays.
Inputs: TypeAlias = Any
Outputs: TypeAlias = Any
Forward: TypeAlias = Callable[[Inputs], Outputs]
ModelLike: TypeAlias = Forward | PathLike

Range: TypeAlias = tuple[float, float]
# The layers to quantize, each with the range of its input. None means that it has no fixed range:
# the range is dynamic, or the input stays in float.
Ranges: TypeAlias = Mapping[str, Range | None]

# The names under which a dict of inputs usually holds labels.
LABEL_KEYS = ("label", "labels", "label_ids", "target", "targets", "y")

_SAMPLED = 32


def packed_bytes(count: int, dtype: np.dtype[Any]) -> int:
    """The size of `count` values, where those narrower than a byte share bytes."""
    bits = 8 * dtype.itemsize
    if jnp.issubdtype(dtype, jnp.integer):
        bits = jnp.iinfo(dtype).bits
    elif bits == 8 and dtype.kind != "b":
        bits = jnp.finfo(dtype).bits
    return int(-(-count * bits // 8))


@dataclasses.dataclass(frozen=True)
class Input:
    """An input that a model declares. None stands for any size, or for an undeclared shape."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    has_default: bool = False

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else [str(size or "any") for size in self.shape]
        return f"{self.name!r} ({self.dtype}, {' x '.join(sizes) or 'a scalar'})"


@dataclasses.dataclass(frozen=True)
class Layer:
    """A matrix product ("linear"), convolution ("conv") or look-up ("embedding") with a weight.

    Its `fingerprint` tells the weight from another. Older files have only the `checksum`, which is
    the sum of its magnitudes, and perhaps a `sample` of evenly spaced values. If the layer cannot
    be quantized, `obstacle` says why. A layer `is_tied` if it is a product whose weight is also an
    embedding table. `terms` is the length of the axis that blocks lie along, or 0 if the backend
    checks block sizes itself.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    checksum: float
    obstacle: str | None = dataclasses.field(default=None, compare=False)
    is_tied: bool = dataclasses.field(default=False, compare=False)
    terms: int = dataclasses.field(default=0, compare=False)
    sample: tuple[float, ...] = dataclasses.field(default=(), compare=False, repr=False)
    fingerprint: Fingerprint | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, name: str, kind: str, weight: ArrayLike, obstacle: str | None = None) -> "Layer":
        values = np.asarray(weight)
        flat = values.ravel()
        sizes = np.abs(flat).astype(np.float32, copy=False)
        checksum = float(np.sum(sizes, dtype=np.float64))
        if not math.isfinite(checksum):
            checksum, obstacle = 0.0, "its weight is not finite"
        places = np.linspace(0, values.size - 1, min(values.size, _SAMPLED), dtype=np.int64)
        sample = np.nan_to_num(flat[places].real.astype(np.float32), posinf=0, neginf=0)
        return cls(
            name,
            kind,
            values.shape,
            checksum,
            obstacle,
            sample=tuple(sample.tolist()),
            fingerprint=Fingerprint.of(flat),
        )

    @property
    def is_table(self) -> bool:
        return self.kind == "embedding" or self.is_tied

    def format(self, scheme: Scheme) -> Format:
        """The format of this layer's weight, if it is quantized."""
        return scheme.embeddings if self.is_table and scheme.embeddings else scheme.weights

    def matches(self, other: "Layer") -> bool:
        """Whether both have the same weight, but for the way that two devices round.

        Rounding n values to bfloat16 moves the checksum by about 2^-9 / sqrt(n) of itself, and
        replacing them moves it by about 1 / sqrt(n). The tolerance lies between the two. Its floor
        allows for an error that all values share, such as a rounded factor.
        """
        if self.fingerprint and other.fingerprint:
            return self.shape == other.shape and self.fingerprint.matches(other.fingerprint)
        tolerance = max(2**-6 / math.sqrt(math.prod(self.shape) or 1), 2e-4)
        close = math.isclose(self.checksum, other.checksum, rel_tol=tolerance)
        return self.shape == other.shape and close


@dataclasses.dataclass(frozen=True)
class Calibration:
    """What a scheme may need beside the ranges, to quantize the weights.

    Attributes:
        smoothing: for each smoothed layer, the factors that its input's channels are divided by.
        examples: the batches that GPTQ rounds for, each with its mask as for `Model.observe`.
        packed: what `Model.packed_weights` gave, to be used in place of quantizing again.
    """

    smoothing: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    examples: Sequence[tuple[Inputs, Mask]] = ()
    packed: Mapping[str, HostArray] = dataclasses.field(default_factory=dict)


class InputsNeededError(ValueError):
    """A model's layers are only found by running it, and it has had no inputs yet."""


class Model(abc.ABC):
    """A function of one batch. Unless it has an `obstacle`, it can be calibrated and quantized.

    Attributes:
        obstacle: why this model cannot be calibrated or quantized, with the remedy.
        files: the files that it was read from.
        inputs: the inputs that it declares, if it declares any.
        provider: the execution provider that runs it, if onnxruntime does.
        takes_devices: whether it runs where its inputs lie, so that they can be split over devices.
    """

    obstacle: str | None = None
    files: Sequence[Path] = ()
    inputs: tuple[Input, ...] = ()
    provider: str | None = None
    takes_devices = False

    @abc.abstractmethod
    def __call__(self, inputs: Inputs) -> Outputs:
        """The outputs for one batch."""

    @abc.abstractmethod
    def weight_bytes(self, inputs: Inputs = None) -> int | None:
        """The size of all the weights that the model runs on, or None if that can't be known."""

    def layers(self, inputs: Inputs = None) -> tuple[Layer, ...]:
        """The layers, in order of execution.

        Only the shapes and types of `inputs` matter. A model that needs them and has had none
        raises `InputsNeededError`.
        """
        raise TypeError(self.obstacle)

    def observe(self, inputs: Inputs, mask: Mask = None) -> tuple[Outputs, dict[str, Activations]]:
        """The outputs for one batch, and a summary of the input of each layer without an obstacle.

        `mask` marks the positions within examples that count, as for `Activations.of`. A backend
        that needs the ranges of other tensors adds their summaries, under names that no layer has.
        """
        raise TypeError(self.obstacle)

    def with_scheme(self, scheme: Scheme) -> "Model":
        """This float model, with `layers`, `quantized` and `trial` following `scheme`.

        Its `layers` give the obstacles under that scheme, and may include embedding tables, which
        statistics need not cover. A backend that cannot run the scheme raises `ValueError`.
        """
        if scheme != Scheme():
            raise ValueError(f"this kind of model can't be quantized with {scheme}")
        return self

    def smoothing_factors(self, peaks: Mapping[str, HostArray]) -> dict[str, HostArray]:
        """SmoothQuant's factors, for layers whose input channels reach these magnitudes.

        Only a backend whose `with_scheme` accepts smoothing is asked.
        """
        raise NotImplementedError

    def calibrated(self, calibration: Calibration) -> "Model":
        """This float model, with `quantized` and `trial` using `calibration` where it applies."""
        return self

    def quantized(self, ranges: Ranges) -> "Model":
        """A copy with the layers in `ranges` quantized. Those other tensors' ranges come too."""
        raise TypeError(self.obstacle)

    def trial(self, ranges: Ranges) -> Forward:
        """The same function as `quantized(ranges)`, perhaps quicker to build and slower to run."""
        return self.quantized(ranges)

    def compiled(self) -> Forward:
        """This model, compiled as its quantized copies are, so that their times are comparable."""
        return self

    def on(self, provider: str) -> "Model":
        """This model on another execution provider, if onnxruntime runs it."""
        return self

    @property
    def source(self) -> "Model | None":
        """The float model that this one was quantized from, if it is at hand."""
        return None

    @property
    def ranges(self) -> Ranges | None:
        """The ranges that this model was quantized with, if metrix quantized it."""
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        """What a report must say about how this model runs on this machine."""
        return ()

    def remarks(self, inputs: Inputs = None) -> tuple[str, ...]:
        """Sentences to print below the table of layers, such as what else stays in float."""
        return ()

    def has_effects(self, inputs: Inputs) -> bool:
        """Whether a call does more than give outputs, so that it must not be repeated unasked."""
        return False

    def parameters(self, inputs: Inputs = None) -> tuple[Layer, ...]:
        """Its other arrays, such as biases, by which it is told from a model that differs there."""
        return ()

    def packed_weights(self) -> dict[str, HostArray]:
        """The arrays of the quantized weights, by names such as "layer/codes"."""
        raise TypeError(
            "an ONNX file holds its own weights; write it with `save(path)`, and use that path as "
            "the model"
        )

    def save(self, path: PathLike) -> None:
        """Write the model to a file."""
        raise TypeError(
            "a JAX model is code, and has no file format; save its plan with "
            "`model.plan.save(path)`, and rebuild it with `quantize_model(model, plan=path)`, or "
            "save its packed weights with `model.save_weights(path)`"
        )


class Handle:
    """The base of public classes that wrap a `Model`, whose own members are not public."""

    _model: Model

"""What scoring and quantization ask of a model, whatever runs it."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from metrix._models.activations import Activations

Range: TypeAlias = tuple[float, float]
# The layers to run in int8, each with the range of its input. None finds it anew for each row.
Ranges: TypeAlias = Mapping[str, Range | None]

ALREADY_QUANTIZED = "this model is already quantized; start from the float model"


@dataclasses.dataclass(frozen=True)
class Layer:
    """A matrix product ("linear") or a convolution ("conv") with a weight.

    `checksum` tells this weight from a retrained one. `obstacle` says why the layer cannot run in
    int8, if it can't.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    checksum: float
    obstacle: str | None = None

    @classmethod
    def of(cls, name: str, kind: str, weight: ArrayLike, obstacle: str | None = None) -> "Layer":
        values = np.asarray(weight)
        # A norm and not a hash: a derived weight's last bits may differ between machines.
        sizes = np.abs(values.ravel()).astype(np.float32, copy=False)
        checksum = float(np.sum(sizes, dtype=np.float64))
        if not math.isfinite(checksum):
            checksum, obstacle = 0.0, "its weight is not finite"
        return cls(name, kind, values.shape, checksum, obstacle)

    def matches(self, other: "Layer") -> bool:
        """Whether both have the same weight."""
        return self.shape == other.shape and math.isclose(
            self.checksum, other.checksum, rel_tol=1e-6
        )


class InputsNeededError(ValueError):
    """A model's layers are only found by running it, and it has had no inputs yet."""


class Model(abc.ABC):
    """A function of one batch, whose layers can be listed, watched and run in int8."""

    @abc.abstractmethod
    def __call__(self, inputs: Any) -> Any:
        """The outputs for one batch."""

    @abc.abstractmethod
    def layers(self, inputs: Any = None) -> tuple[Layer, ...]:
        """The layers, in order of execution.

        Only the shapes and types of `inputs` matter. A model that needs them and has had none
        raises `InputsNeededError`.
        """

    @abc.abstractmethod
    def observe(self, inputs: Any, mask: Any = None) -> tuple[Any, dict[str, Activations]]:
        """The outputs for one batch, and a summary of the input of each layer without an obstacle.

        Every example counts. `mask` marks positions within examples, for `Activations.of`. A model
        that needs the ranges of other tensors too adds those, under names that no layer has;
        `quantized` then gets them all, whichever layers are in int8.
        """

    @abc.abstractmethod
    def weight_bytes(self, inputs: Any = None) -> int | None:
        """The size of all the weights that the model runs on; None if that can't be known."""

    @abc.abstractmethod
    def quantized(self, ranges: Ranges) -> "Model":
        """This model with the layers in `ranges` in int8."""

    @property
    def takes_devices(self) -> bool:
        """Whether it runs where its inputs lie, so that they may be split over devices."""
        return False

    @property
    def source(self) -> "Model | None":
        """The float model that this one was quantized from, if it is at hand."""
        return None

    @property
    def ranges(self) -> Ranges | None:
        """What `quantized` was given to make this model; None if it didn't make it."""
        return None

    def trial(self, ranges: Ranges) -> Callable[[Any], Any]:
        """Computes what `quantized(ranges)` does, but may be quicker to build and slower to run."""
        return self.quantized(ranges)

    def compiled(self) -> Callable[[Any], Any]:
        """This model, compiled as its quantized copies are: the fair one to time them against."""
        return self

    def remarks(self, inputs: Any = None) -> tuple[str, ...]:
        """What else a reader of the list of layers should know."""
        return ()

    def save(self, path: Any) -> None:
        """Write the model to a file."""
        raise TypeError(
            "a JAX model is code, and has no file format; save its plan with "
            "`model.plan.save(path)`, and rebuild it with `quantize_model(model, plan=path)`"
        )


class QuantizedCopy(Model):
    """A model made from a float one, which alone can be calibrated and quantized."""

    _source: Model

    def remarks(self, inputs: Any = None) -> tuple[str, ...]:
        return self._source.remarks(inputs)

    def observe(self, inputs: Any, mask: Any = None) -> tuple[Any, dict[str, Activations]]:
        raise TypeError("this model is quantized; collect statistics on the float model")

    def quantized(self, ranges: Ranges) -> Model:
        raise TypeError(ALREADY_QUANTIZED)


class Handle:
    """What a user holds in place of a `Model`, whose members are not public."""

    _model: Model

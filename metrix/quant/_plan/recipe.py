"""Each layer's precision and range: all that it takes to rebuild a quantized model."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Self

from metrix._util.text import table
from metrix.quant._layers import Range, Ranges
from metrix.quant._matching import ModelRecord
from metrix.quant._scheme import Scheme


@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """How one layer is quantized. `Plan.layers` holds these.

    Attributes:
        name: the path of the layer's weight in a JAX model, or its node's name in an ONNX one.
        kind: one of "linear", "conv" and "embedding".
        precision: the format of its weight, such as "int8", or "float32" if that is left as it is.
        range: the `(low, high)` that the codes of its input span. It is None if the input stays
            in float, or if the layer finds a range for each row as it runs. With smoothing, it is
            the range of the smoothed input.
        reason: why the layer is in float, or None if it is quantized.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> weight = np.eye(2, dtype="float32")
        >>> int8 = quant.quantize_model(lambda x: x @ weight)
        >>> _ = int8(np.ones((1, 2), "float32"))
        >>> [(layer.name, layer.kind, layer.precision, layer.range) for layer in int8.plan.layers]
        [('weight', 'linear', 'int8', None)]
    """

    name: str
    kind: str
    precision: str
    range: Range | None = None
    reason: str | None = None


def in_float(layer: LayerPlan, reason: str) -> LayerPlan:
    """The layer in float. If it is so already, it keeps its own reason."""
    return LayerPlan(layer.name, layer.kind, "float32", reason=layer.reason or reason)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that a `Plan` holds.

    Attributes:
        model: the model that it is for. Its layers line up with `layers`.
        tensors: the ranges of tensors other than layers' inputs, which ONNX models need.
        smoothing: for each smoothed layer, the factors that its input's channels are divided by.
    """

    model: ModelRecord
    layers: tuple[LayerPlan, ...]
    method: str
    scheme: Scheme
    tensors: Mapping[str, Range]
    smoothing: Mapping[str, tuple[float, ...]]

    @property
    def ranges(self) -> Ranges:
        """The range of each tensor that is quantized."""
        return {it.name: it.range for it in self.layers if it.reason is None} | dict(self.tensors)

    @property
    def summary(self) -> str:
        """Such as "3 of 4 layers in int8"."""
        formats = [it.precision for it in self.layers if it.reason is None]
        named = " or ".join(dict.fromkeys(formats or [self.scheme.weights.name]))
        return f"{len(formats)} of {len(self.layers)} layers in {named}"

    def in_float(self, names: Collection[str], reason: str) -> Self:
        """This recipe with these layers in float too."""
        layers = (in_float(it, reason) if it.name in names else it for it in self.layers)
        return dataclasses.replace(self, layers=tuple(layers))

    def __str__(self) -> str:
        rows = [(it.name, it.kind, it.precision, self._detail(it)) for it in self.layers]
        text = table([("layer", "type", "precision", "input range, or why in float"), *rows])
        return text if self.scheme == Scheme() else f"{text}\nQuantized with {self.scheme}."

    def _detail(self, layer: LayerPlan) -> str:
        if layer.reason is not None:
            return layer.reason
        if self.scheme.activations is None or layer.kind == "embedding":
            return "only the weight is quantized"
        return "dynamic" if layer.range is None else "{:.4g} to {:.4g}".format(*layer.range)

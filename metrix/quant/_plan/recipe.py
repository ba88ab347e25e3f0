"""Each layer's precision and range: all that it takes to rebuild a quantized model."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Self

from metrix._util.text import printable, table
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
        activations: the format of its input, or None if that stays in float.
        block_size: how many weights share a scale, or None for one scale for each channel.
        smooth: SmoothQuant's strength, or None if the layer is not smoothed.
        rounding: "nearest", "bias_corrected" or "gptq".
        note: why metrix chose this form for a quantized layer, if it departs from the usual one.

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
    activations: str | None = None
    block_size: int | None = None
    smooth: float | None = None
    rounding: str = "nearest"
    note: str | None = None


def quantized_as(layer: LayerPlan, scheme: Scheme) -> LayerPlan:
    """The layer, with what its own scheme says of it."""
    own = scheme.for_layer(layer.name)
    block_size = own.block_size if layer.precision == own.weights.name else None
    if layer.kind == "embedding":
        return dataclasses.replace(layer, block_size=block_size)
    inputs = own.activations.name if own.activations else None
    return dataclasses.replace(
        layer, activations=inputs, block_size=block_size, smooth=own.smooth, rounding=own.rounding
    )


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
        directions: for each layer whose bias is corrected, the main directions of its input.
        note: a sentence on how metrix chose the formats, if the user left them open.
    """

    model: ModelRecord
    layers: tuple[LayerPlan, ...]
    method: str
    scheme: Scheme
    tensors: Mapping[str, Range]
    smoothing: Mapping[str, tuple[float, ...]]
    directions: Mapping[str, tuple[tuple[float, ...], ...]]
    note: str | None = None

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
        if self.note:
            return f"{text}\n{printable(self.note)}"
        is_usual = self.scheme.exceptions or self.scheme == Scheme()
        return text if is_usual else f"{text}\nQuantized with {self.scheme}."

    def _detail(self, layer: LayerPlan) -> str:
        if layer.reason is not None:
            return layer.reason
        parts = ["dynamic" if layer.activations else "only the weight is quantized"]
        if layer.range is not None:
            parts = ["{:.4g} to {:.4g}".format(*layer.range)]
        if self.note or self.scheme.exceptions:  # Otherwise one line gives these for all layers.
            parts += [f"blocks of {layer.block_size}"] * (layer.block_size is not None)
            parts += [f"smoothed by {layer.smooth}"] * (layer.smooth is not None)
            parts += ["bias corrected"] * (layer.rounding == "bias_corrected")
            parts += ["GPTQ"] * (layer.rounding == "gptq")
        return ", ".join(parts) + (f" ({layer.note})" if layer.note else "")


def mixed(
    recipes: Sequence[Recipe], chosen: Mapping[str, Recipe], note: str | None = None
) -> Recipe:
    """The first of a model's `recipes`, but with each `chosen` layer as another of them has it."""
    first = recipes[0]
    sources = {it.name: chosen.get(it.name, first) for it in first.layers}
    layers = tuple(sources[it.name].layers[at] for at, it in enumerate(first.layers))
    schemes = {it.name: sources[it.name].scheme for it in layers if it.reason is None}
    usual = collections.Counter(schemes.values()).most_common(1)[0][0]
    exceptions = {name: each for name, each in schemes.items() if each != usual}
    used = [each for each in recipes if each.scheme in schemes.values()]
    # The ranges between layers come from a recipe that has any, as does the record of the biases.
    ranged = next((each for each in used if each.scheme.activations), used[0])
    record = next((each.model for each in used if each.model.parameters), first.model)
    smoothing = {it: own for it in schemes if (own := sources[it].smoothing.get(it))}
    directions = {it: rows for it in schemes if (rows := sources[it].directions.get(it))}
    scheme = dataclasses.replace(usual, exceptions=exceptions)
    return Recipe(
        record, layers, ranged.method, scheme, ranged.tensors, smoothing, directions, note
    )

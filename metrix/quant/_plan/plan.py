"""Each layer's precision and range: all that it takes to rebuild a quantized model."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Self

from metrix._models import ModelInputs
from metrix._util.files import PathLike, write_atomically
from metrix._util.text import table
from metrix.quant import _stored
from metrix.quant._layers import Layer, Range, Ranges
from metrix.quant._scheme import Scheme
from metrix.quant._stored import Json, check, decode_range, field


@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """How one layer is quantized. `Plan.layers` holds these.

    Attributes:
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

    _layer: Layer = dataclasses.field(repr=False)
    range: Range | None = None
    reason: str | None = None
    _format: str = dataclasses.field(default="int8", repr=False)

    @property
    def name(self) -> str:
        """The path of the layer's weight in a JAX model, or its node's name in an ONNX one."""
        return self._layer.name

    @property
    def kind(self) -> str:
        """One of "linear", "conv" and "embedding"."""
        return self._layer.kind

    @property
    def precision(self) -> str:
        """The format of the layer's weight, such as "int8", or "float32" if it is left as it is."""
        return self._format if self.reason is None else "float32"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a model is quantized. `quantize_model(model, plan=plan)` rebuilds the model from it.

    Attributes:
        layers: a `LayerPlan` for each layer, in order of execution.
        method: how the ranges were chosen: a method of `Statistics.range`, "dynamic", or
            "weight-only" if the layers' inputs stay in float.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> weight = np.eye(2, dtype="float32")
        >>> int8 = quant.quantize_model(lambda x: x @ weight)
        >>> _ = int8(np.ones((1, 2), "float32"))
        >>> print(quant.quantize_model(lambda x: x @ weight, plan=int8.plan).plan)
        layer   type    precision  input range, or why in float
        weight  linear  int8       dynamic
    """

    layers: tuple[LayerPlan, ...]
    method: str
    # The ranges of tensors other than layers' inputs, which ONNX models need.
    _tensors: Mapping[str, Range] = dataclasses.field(default_factory=dict)
    _inputs: ModelInputs = dataclasses.field(default=None, compare=False)
    _scheme: Scheme = dataclasses.field(default_factory=Scheme)
    # For each smoothed layer, the factors that its input's channels are divided by.
    _smoothing: Mapping[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    # The model's other arrays, such as its biases, if the ranges or the smoothing depend on them.
    _parameters: tuple[Layer, ...] = dataclasses.field(default=(), compare=False)

    @property
    def precisions(self) -> dict[str, str]:
        """Each layer's precision, by the layer's name, in order of execution."""
        return {layer.name: layer.precision for layer in self.layers}

    @property
    def _ranges(self) -> Ranges:
        """The range of each tensor that is quantized."""
        quantized = {it.name: it.range for it in self.layers if it.reason is None}
        return {**quantized, **self._tensors}

    @property
    def _summary(self) -> str:
        """Such as "3 of 4 layers in int8"."""
        formats = [it.precision for it in self.layers if it.reason is None]
        named = " or ".join(dict.fromkeys(formats or [self._scheme.weights.name]))
        return f"{len(formats)} of {len(self.layers)} layers in {named}"

    def _in_float(self, names: Iterable[str], reason: str) -> Self:
        """This plan with these layers in float too."""
        names = set(names)
        layers = (
            LayerPlan(it._layer, None, reason) if it.name in names and it.reason is None else it
            for it in self.layers
        )
        return dataclasses.replace(self, layers=tuple(layers))

    def save(self, path: PathLike) -> None:
        """Write a versioned JSON file, atomically. It has a line for each layer, to edit by hand.

        Args:
            path: the file to write.
        """
        write_atomically(path, self._to_json())

    def _to_json(self) -> str:
        head = _stored.header("plan") | {
            "method": self.method,
            "inputs": _stored.encode_inputs(self._inputs),
            "tensors": dict(self._tensors),
            "scheme": self._scheme.arguments(),
            "smoothing": dict(self._smoothing),
            "parameters": list(map(_stored.encode_layer, self._parameters)),
        }
        fields = "".join(f"  {json.dumps(key)}: {json.dumps(head[key])},\n" for key in head)
        layers = ",\n".join(f"    {json.dumps(_encode_layer(layer))}" for layer in self.layers)
        return f'{{\n{fields}  "layers": [\n{layers}\n  ]\n}}\n'

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote.

        Args:
            path: the file to read.

        Returns:
            The plan.

        Raises:
            ValueError: if the file is damaged, of another kind, or from a newer metrix.
        """
        return _stored.read(path, "plan", cls._decode)

    @classmethod
    def _decode(cls, document: dict[str, Json]) -> Self:
        method = field(document, "method", str)
        scheme, smoothing = Scheme(), {}
        if document["version"] > 1:
            scheme, smoothing = _decode_scheme(document), _decode_smoothing(document)
        scheme = dataclasses.replace(scheme, dynamic=method == "dynamic")
        layers = tuple(_decode_layer(each, scheme) for each in field(document, "layers", list))
        tensors = {k: decode_range(v, k) for k, v in field(document, "tensors", dict).items()}
        names = [layer.name for layer in layers] + list(tensors)
        check(len(set(names)) == len(names), "two layers share a name")
        inputs = _stored.decode_inputs(document.get("inputs"))
        return cls(
            layers, method, tensors, inputs, scheme, smoothing, _stored.decode_parameters(document)
        )

    def __repr__(self) -> str:
        return f"<Plan: {self._summary}>"

    def __str__(self) -> str:
        rows = [(it.name, it.kind, it.precision, _detail(it, self._scheme)) for it in self.layers]
        text = table([("layer", "type", "precision", "input range, or why in float"), *rows])
        return text if self._scheme == Scheme() else f"{text}\nQuantized with {self._scheme}."


def _detail(layer: LayerPlan, scheme: Scheme) -> str:
    if layer.reason is not None:
        return layer.reason
    if scheme.activations is None or layer.kind == "embedding":
        return "only the weight is quantized"
    return "dynamic" if layer.range is None else "{:.4g} to {:.4g}".format(*layer.range)


def _encode_layer(layer: LayerPlan) -> dict[str, Json]:
    detail = {"range": layer.range} if layer.reason is None else {"reason": layer.reason}
    choice = {"name": layer.name, "precision": layer.precision}
    return choice | detail | _stored.encode_layer(layer._layer)


def _decode_scheme(document: dict[str, Json]) -> Scheme:
    arguments = field(document, "scheme", dict)
    check(arguments.keys() == Scheme().arguments().keys(), "'scheme' has other fields than it must")
    try:
        return Scheme.of(**arguments)
    except (TypeError, ValueError, OverflowError) as error:
        raise _stored.DamagedError(f"in 'scheme', {error!s:.200}") from None


def _decode_smoothing(document: dict[str, Json]) -> dict[str, tuple[float, ...]]:
    records = field(document, "smoothing", dict)
    smoothing = {
        name: tuple(_stored.real(each, name) for each in field(records, name, list))
        for name in records
    }
    for name, factors in smoothing.items():
        check(
            min(factors, default=0) > 1e-37, f"the smoothing factors of {name!r} are not positive"
        )
    return smoothing


def _decode_layer(record: Json, scheme: Scheme) -> LayerPlan:
    layer, precision = _stored.decode_layer(record), field(record, "precision", str)
    if precision == "float32":
        reason = field(record, "reason", str) if "reason" in record else "the plan says so"
        return LayerPlan(layer, None, reason)
    formats = {each.name for each in (scheme.weights, scheme.embeddings) if each}
    check(precision in formats, f"{layer.name!r} has precision {precision!r:.40}")
    check(
        "range" in record, f"{layer.name!r} is in {precision}, and needs a range (null for dynamic)"
    )
    bounds = record["range"]
    bounds = None if bounds is None else decode_range(bounds, layer.name)
    return LayerPlan(layer, bounds, None, precision)

"""Calibrates and quantizes an ONNX file."""

import copy
import functools
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from metrix._models import Mask, Model, ModelInputs, Outputs
from metrix._models.onnx import file, saturation
from metrix._models.onnx.model import OnnxModel
from metrix.accumulators import Extremes
from metrix.quant._calibration.activations import Activations, added
from metrix.quant._layers import Layer, Ranges
from metrix.quant._onnx import schemes
from metrix.quant._onnx.graph import FloatGraph
from metrix.quant._onnx.observer import Observer
from metrix.quant._onnx.region import Region
from metrix.quant._quantizable import Calibration, Quantizable, Weight
from metrix.quant._scheme import Scheme


class QuantizableOnnx(Quantizable):
    """Its graph is read and optimized on first use."""

    _model: OnnxModel

    def __init__(self, model: OnnxModel) -> None:
        self._model = model

    def with_scheme(self, scheme: Scheme, calibration: Calibration | None = None) -> Self:
        schemes.check(scheme)
        other = copy.copy(self)  # It shares the graph and the sessions that are already loaded.
        other.scheme = scheme
        return other

    def parameters(self, inputs: ModelInputs = None) -> tuple[Layer, ...]:
        return self._graph.parameters

    def layers(self, inputs: ModelInputs = None) -> tuple[Layer, ...]:
        return schemes.layers(self._graph, self.scheme)

    def remarks(self, inputs: ModelInputs = None) -> tuple[str, ...]:
        narrow = "weights keep to 7 bits, since 8 would overflow in this processor's int8 kernels"
        is_narrow = self.scheme.activations is not None and saturation.kernels_saturate()
        return (*self._graph.remarks(), *[narrow] * is_narrow)

    def observe(
        self, inputs: ModelInputs, mask: Mask = None
    ) -> tuple[Outputs, dict[str, Activations]]:
        """The summaries include, under "tensor:" keys, the other tensors that need a range."""
        layers = {node.name: (node.input[0], _channel_axis(node)) for node in self._region.layers}
        others = {key: (tensor, 1) for key, tensor in self._region.sources().items()}
        outputs, watched = self._model.outputs, {*layers.values(), *others.values()}
        answers: dict[str, list[Any]] = {name: [] for name in outputs}
        totals: dict[str, Activations] = {}
        for rows, feeds in self._observer.slices(inputs, outputs):
            results = self._observer.watch(feeds, outputs)
            kept = None if mask is None else mask[rows]
            for name, parts in answers.items():
                parts += results[name]
            found = {key: _summarize(results[key[0]], key[1], kept) for key in watched}
            seen = {name: found[key] for name, key in layers.items()}
            seen |= {name: _as_one_channel(found[key]) for name, key in others.items()}
            totals = added(totals, seen)
            del results  # Otherwise two slices' tensors would be held at once.
        return self._model.answer({name: _joined(parts) for name, parts in answers.items()}), totals

    def weight(self, name: str) -> Weight:
        raise NotImplementedError

    def sample_rows(self, inputs: ModelInputs, mask: Mask, count: int) -> dict[str, NDArray[Any]]:
        raise NotImplementedError

    def quantized(self, ranges: Ranges) -> Model:
        proto = schemes.quantize(self._graph, self.scheme, ranges)
        return self._model.copy(self._model.provider, proto)

    @functools.cached_property
    def _graph(self) -> FloatGraph:
        return FloatGraph(self._model.loaded(), self._model.title)

    @functools.cached_property
    def _region(self) -> Region:
        """The region with every possible layer in int8, which includes that of any other choice."""
        return Region(self._graph, {each.name for each in self._graph.layers if not each.obstacle})

    @functools.cached_property
    def _observer(self) -> Observer:
        """A session that also gives the tensors that need a range."""
        watched = [
            *(node.input[0] for node in self._region.layers),
            *self._region.sources().values(),
        ]
        outputs = self._graph.model.graph.output
        try:
            for tensor in dict.fromkeys(
                name for name in watched if name not in self._model.outputs
            ):
                outputs.add(name=tensor)
            inputs = file.inputs(self._graph.model, self._model.title)
            return Observer(self._graph.model, inputs, self._model.title, self._model.provider)
        finally:
            del outputs[len(self._model.outputs) :]


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _channel_axis(layer: NodeProto) -> int:
    if layer.op_type == "MatMul":
        return -1
    return 0 if file.attribute(layer, "transA", 0) else 1


def _summarize(parts: list[NDArray[Any]], axis: int, mask: Mask) -> Activations:
    parts = [np.atleast_2d(part.T if axis == 0 else part) for part in parts]
    if len({part.shape[1:] for part in parts}) > 1:  # The examples are not on the first axis.
        parts = [np.moveaxis(part, axis or 1, -1) for part in parts]
        parts, axis, mask = [part.reshape(-1, part.shape[-1]) for part in parts], 1, None
    return Activations.of(_joined(parts), axis or 1, mask)


def _as_one_channel(summary: Activations) -> Activations:
    """Pool the channels of a tensor whose second axis may differ from batch to batch."""
    low, high = np.asarray(summary.channels.low), np.asarray(summary.channels.high)
    extremes = Extremes(low.min(keepdims=True), high.max(keepdims=True))
    return Activations(extremes, summary.histogram)

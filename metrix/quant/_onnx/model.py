"""Calibrates and quantizes an ONNX file."""

import copy
from typing import Self

from metrix._models import Mask, Model, ModelInputs, Outputs
from metrix._models.onnx import saturation
from metrix._models.onnx.model import OnnxModel
from metrix._util.typing import HostArray
from metrix.quant._calibration.activations import Activations
from metrix.quant._layers import Layer, Ranges
from metrix.quant._onnx import schemes
from metrix.quant._onnx.graph import FloatGraph
from metrix.quant._onnx.matrices import as_matrices
from metrix.quant._onnx.watcher import GraphWatcher
from metrix.quant._onnx.weights import GptqCache, GraphWeights
from metrix.quant._quantizable import Calibration, Quantizable, Weight
from metrix.quant._scheme import Scheme


class QuantizableOnnx(Quantizable):
    """Its graph is read and optimized on first use."""

    _model: OnnxModel
    gptq_scale_bytes = 2

    def __init__(self, model: OnnxModel) -> None:
        self._model, self._calibration = model, Calibration()
        # Copies under other schemes share these, whichever of them first needs one.
        self._watcher, self._cache = GraphWatcher(model), GptqCache()

    def with_scheme(self, scheme: Scheme, calibration: Calibration | None = None) -> Self:
        schemes.check(scheme, lambda: self._graph)
        other = copy.copy(self)
        other.scheme, other._calibration = scheme, calibration or Calibration()
        return other

    def parameters(self, inputs: ModelInputs = None) -> tuple[Layer, ...]:
        return self._graph.parameters

    def layers(self, inputs: ModelInputs = None) -> tuple[Layer, ...]:
        return schemes.layers(self._graph, self.scheme)

    def remarks(self, inputs: ModelInputs = None) -> tuple[str, ...]:
        narrow = "weights keep to 7 bits, since 8 would overflow in this processor's int8 kernels"
        rounds_inputs = (self.scheme.for_layer(it.name).activations for it in self._graph.layers)
        is_narrow = any(rounds_inputs) and saturation.kernels_saturate()
        return (*self._graph.remarks(), *[narrow] * is_narrow)

    def observe(
        self, inputs: ModelInputs, mask: Mask = None
    ) -> tuple[Outputs, dict[str, Activations]]:
        """The summaries include, under "tensor:" keys, the other tensors that need a range."""
        return self._watcher.summaries(inputs, mask)

    def weight(self, name: str) -> Weight:
        graph, key = self._graph, self._graph.weight_key(name)
        possible = (it.name for it in self.layers() if not it.obstacle or it.name == name)
        sharers = tuple(each for each in possible if graph.weight_key(each) == key)
        return Weight(*as_matrices(graph, name), sharers or (name,))

    def sample_rows(self, inputs: ModelInputs, mask: Mask, count: int) -> dict[str, HostArray]:
        return self._watcher.sample_rows(inputs, mask, count)

    def quantized(self, ranges: Ranges) -> Model:
        weights = GraphWeights(self._watcher, self._cache, self.scheme, self._calibration)
        proto = schemes.quantize(weights, ranges)
        self._watcher.unload()
        return self._model.copy(self._model.provider, proto)

    def compiled(self) -> Model:
        """Each session holds all the weights, so this has its own, which is freed with it."""
        self._watcher.unload()
        return self._model.copy(self._model.provider, None)

    @property
    def _graph(self) -> FloatGraph:
        return self._watcher.graph

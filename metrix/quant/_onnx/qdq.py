"""Hands a graph and our ranges to onnxruntime's quantizer, which writes the QDQ model."""

import collections
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, numpy_helper
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import QuantType, add_infer_metadata

from metrix.quant._layers import Range, Ranges
from metrix.quant._onnx.draft import CodeNames, Draft
from metrix.quant._onnx.graph import Graph, output_axis, take_constants
from metrix.quant._onnx.region import Region, data_inputs
from metrix.quant._onnx.weights import GraphWeights, integer_format


def quantize(
    draft: Draft, weights: GraphWeights, layers: Collection[str], ranges: Ranges, *, symmetric: bool
) -> None:
    """Make these layers int8 x int8, with fixed ranges.

    The `symmetric` form follows TensorRT's rules: all codes are int8 with a zero point of 0, and
    biases stay in float. It rounds only the layers' inputs, and leaves the fusing to the runtime.
    """
    graph = draft.snapshot()
    region = Region(graph, layers, inputs_only=symmetric)
    edits = _Rewrite(draft, graph, region, region.tensor_ranges(ranges))
    edits.branch_activations()
    edits.copy_shared_biases()
    edits.shield_float_layers()
    edits.quantize(weights, symmetric=symmetric)


def _weight_scales(
    weight: NDArray[Any], bias: NDArray[Any] | None, input_range: Range
) -> NDArray[np.float32]:
    """The scale of each row of `weight`, which has a row for each output channel.

    A channel's products and its bias are added in int32, in steps of the input's scale times the
    weight's. The scale is the finest at which the weights fit 8 bits and that sum fits 32. The
    second limit decides for a channel whose weights are tiny beside its bias, or zero.
    """
    top = integer_format().largest
    input_scale = (max(input_range[1], 0) - min(input_range[0], 0)) / 255 or 1
    sizes = np.abs(weight).reshape(len(weight), -1)
    largest_sum = 255 * sizes.sum(axis=1, dtype=np.float64)
    if bias is not None:
        largest_sum += np.abs(bias.ravel()) / np.float64(input_scale)
    # Rounding a weight can double it, so the sum keeps one bit spare.
    scales = np.maximum(sizes.max(axis=1) / top, largest_sum / 2**30)
    least = 2.0**-100 / min(input_scale, 1)  # The product of the two scales must not underflow.
    return np.asarray(np.maximum(scales, least), np.float32)


class _Rewrite:
    """Edits a draft so that quantizing `region` leaves everything else in float."""

    def __init__(
        self, draft: Draft, graph: Graph, region: Region, ranges: dict[str, Range]
    ) -> None:
        self._draft, self._region, self.ranges = draft, region, ranges
        self._graph, self._nodes = graph, draft.nodes
        self._layers = [self._nodes[node.name] for node in region.layers]

    def branch_activations(self) -> None:
        """The quantizer rounds a tensor for all its readers, so float readers get their own."""
        inside = self._region.nodes
        for tensor in [it for it in self.ranges if it not in self._region.outputs_in_8_bits]:
            readers = self._graph.readers[tensor]
            if all(name in inside for name in readers):
                continue
            branch = self._draft.add_node("Identity", tensor)
            self.ranges[branch] = self.ranges.pop(tensor)
            for node in (self._nodes[name] for name in readers if name and name in inside):
                for index, name in enumerate(data_inputs(node)):
                    node.input[index] = branch if name == tensor else name

    def copy_shared_biases(self) -> None:
        """A bias is rounded in its own layer's steps, so each layer gets its own, as a vector."""
        for layer in self._layers:
            if any(layer.input[2:]):
                bias = self._graph.constants[layer.input[2]].ravel()
                layer.input[2] = self._draft.add_constant(layer.input[2], bias)
            else:
                del layer.input[2:]

    def shield_float_layers(self) -> None:
        """On loading, onnxruntime quantizes a float layer that has 8-bit values on both sides.

        A sum of one term changes nothing, but hides that pattern.
        """
        region = self._region
        for node in (self._nodes[layer.name] for layer in self._draft.graph.layers):
            if node.name not in region.nodes and node.input[0] in region.outputs_in_8_bits:
                node.input[0] = self._draft.add_node("Sum", node.input[0])

    def quantize(self, weights: GraphWeights, *, symmetric: bool) -> None:
        """Run onnxruntime's quantizer, with these ranges and with weight scales that are safe.

        It is shown small stand-ins for the weights, and our own codes then replace those it made.
        """
        draft, nodes = self._draft, self._region.nodes
        groups = self._stand_ins(weights)
        for name, values in draft.read_constants().items():
            is_shown = values.ndim < 2 or name in groups
            shown = values if is_shown else values[(slice(1),) * values.ndim]
            draft.model.graph.initializer.append(numpy_helper.from_array(shown, name))
        scales = {name: self._scales(weights, layers) for name, layers in groups.items()}
        overrides = {
            name: [
                {"axis": output_axis(layers[0]), "scale": scale, "zero_point": np.int8(0)}
                for scale in scales[name]
            ]
            for name, layers in groups.items()
        }
        bounds = {name: tuple(map(np.float32, pair)) for name, pair in self.ranges.items()}
        draft.declare_float(self.ranges)
        options = {
            "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul", *["Conv"] * symmetric],
            "TensorQuantOverrides": overrides,
            "ActivationSymmetric": symmetric,
            "QuantizeBias": not symmetric,
        }
        with draft.in_onnxruntime():
            add_infer_metadata(draft.model)  # Tells the quantizer not to infer the types again.
            draft.model = QDQQuantizer(
                draft.model,
                per_channel=True,
                reduce_range=False,
                weight_qType=QuantType.QInt8,
                # Fast x86 kernels need unsigned inputs.
                activation_qType=QuantType.QInt8 if symmetric else QuantType.QUInt8,
                tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
                nodes_to_quantize=list(nodes),
                nodes_to_exclude=[],
                op_types_to_quantize=[node.op_type for node in nodes.values()],
                extra_options=options,
            ).quantize_model()
        made, makers = draft.nodes, {node.output[0]: node for node in draft.model.graph.node}
        # A bias that was rounded is now the output of a node.
        kept = {name: it for name, it in draft.constants.items() if name not in makers}
        draft.constants = take_constants(draft.model) | kept
        for name, (layer, *_) in groups.items():
            values, scale, zero_point = makers[made[layer.name].input[1]].input
            codes = CodeNames(values, scale, zero_point, output_axis(layer))
            packed = weights.for_integer_inputs(layer.name, scales[name])
            weights.store(draft, layer.name, packed, codes)

    def _stand_ins(self, weights: GraphWeights) -> dict[str, list[NodeProto]]:
        """Give each weight a stand-in with one value per channel, and list the layers of each."""
        names: dict[object, str] = {}
        groups = collections.defaultdict(list)
        for layer in self._layers:
            if (use := (layer.input[1], weights.key(layer.name))) not in names:
                shape = self._graph.constants[layer.input[1]].shape
                kept = [n if axis == output_axis(layer) else 1 for axis, n in enumerate(shape)]
                names[use] = self._draft.add_constant(layer.input[1], np.zeros(kept, np.float32))
            layer.input[1] = names[use]
            groups[names[use]].append(layer)
        return groups

    def _scales(self, weights: GraphWeights, layers: list[NodeProto]) -> NDArray[np.float32]:
        """The scales of a weight, which suit all the layers that share it."""
        matrices = weights.matrices(layers[0].name)
        rows, found = matrices.mT.reshape(-1, matrices.shape[1]), []
        for layer in layers:
            bias = self._draft.constants[layer.input[2]] if layer.input[2:] else None
            found.append(_weight_scales(rows, bias, self.ranges[layer.input[0]]))
        return np.asarray(np.max(found, axis=0))

"""Hands a graph and our ranges to onnxruntime's quantizer, which writes the QDQ model."""

import copy
import graphlib
import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import QuantType, add_infer_metadata

from metrix._models.base import Range, Ranges
from metrix._models.onnx import saturation
from metrix._models.onnx.file import explaining, note_ranges, reads
from metrix._models.onnx.graph import FloatGraph, output_axis, unused_name
from metrix._models.onnx.region import Region, data_inputs


def quantize(graph: FloatGraph, ranges: Ranges) -> ModelProto:
    """A copy of the graph's model in which the layers in `ranges` run in int8, and no others."""
    region = Region(graph, {layer.name for layer in graph.layers if layer.name in ranges})
    draft = _Draft(graph, region, region.tensor_ranges(ranges))
    if not region.layers:  # To the quantizer, no nodes means all of them.
        return draft.model
    draft.branch_activations()
    draft.copy_shared_weights()
    draft.shield_float_layers()
    draft.declare_types()
    draft.quantize()
    draft.share_tied_weights()
    if graph.was_float16:
        draft.narrow_float_weights()
    _sort_nodes(draft.model.graph)
    note_ranges(draft.model, ranges)
    return draft.model


def _weight_scales(
    weight: NDArray[Any], bias: NDArray[Any] | None, input_range: Range
) -> NDArray[np.float32]:
    """The scale of each row of `weight`, which has a row for each output channel.

    A channel's products and its bias are added in int32, in steps of the input's scale times the
    weight's. The scale is the finest at which the weights fit 8 bits and that sum fits 32. The
    second limit decides for a channel whose weights are tiny beside its bias, or zero.
    """
    top = saturation.SAFE_WEIGHT if saturation.kernels_saturate() else 127
    input_scale = (max(input_range[1], 0) - min(input_range[0], 0)) / 255 or 1
    sizes = np.abs(weight).reshape(len(weight), -1)
    largest_sum = 255 * sizes.sum(axis=1, dtype=np.float64)
    if bias is not None:
        largest_sum += np.abs(bias.ravel()) / np.float64(input_scale)
    # Rounding a weight can double it, so the sum keeps one bit spare.
    scales = np.maximum(sizes.max(axis=1) / top, largest_sum / 2**30)
    least = 2.0**-100 / min(input_scale, 1)  # The product of the two scales must not underflow.
    return np.asarray(np.maximum(scales, least), np.float32)


def _find_twin(weight: TensorProto, others: list[TensorProto]) -> tuple[str, str] | None:
    """The operator that makes `weight` out of one of the `others`, and the name of that one."""
    for other in others:
        if other.data_type == weight.data_type and sorted(other.dims) == sorted(weight.dims):
            wanted, values = numpy_helper.to_array(weight), numpy_helper.to_array(other)
            for op_type, made in (("Identity", values), ("Transpose", values.T)):
                if np.array_equal(made[:1], wanted[:1]) and np.array_equal(made, wanted):
                    return op_type, other.name
    return None


def _sort_nodes(graph: GraphProto) -> None:
    """Put each node after those that it reads. onnxruntime's sort misses what subgraphs read."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    before = {
        index: [makers[name] for name in reads(node) if name in makers]
        for index, node in enumerate(graph.node)
    }
    nodes = [graph.node[index] for index in graphlib.TopologicalSorter(before).static_order()]
    graph.ClearField("node")
    graph.node.extend(nodes)


class _Draft:
    """A copy of a graph, edited so that quantizing `region` leaves everything else in float."""

    def __init__(self, graph: FloatGraph, region: Region, ranges: dict[str, Range]) -> None:
        self.model, self.ranges = copy.deepcopy(graph.model), ranges
        self._graph, self._region = graph, region
        self._nodes = {node.name: node for node in self.model.graph.node}
        outputs = (name for node in graph.nodes.values() for name in node.output)
        self._taken = {*graph.nodes, *graph.readers, *graph.constants, *outputs}

    def branch_activations(self) -> None:
        """The quantizer rounds a tensor for all its readers, so float readers get their own."""
        inside = self._region.nodes
        for tensor in [
            tensor for tensor in self.ranges if tensor not in self._region.outputs_in_8_bits
        ]:
            readers = self._graph.readers[tensor]
            if all(name in inside for name in readers):
                continue
            branch = self._insert("Identity", tensor)
            self.ranges[branch] = self.ranges.pop(tensor)
            for node in (self._nodes[name] for name in readers if name in inside):
                for index, name in enumerate(data_inputs(node)):
                    node.input[index] = branch if name == tensor else name

    def copy_shared_weights(self) -> None:
        """Copy a shared weight or bias too, except among layers that quantize a weight alike."""
        copies: dict[tuple[str, object], str] = {}
        for layer in (self._nodes[node.name] for node in self._region.layers):
            if len(layer.input) == 3 and not layer.input[2]:
                del layer.input[2]
            for index, name in enumerate(layer.input[1:], start=1):
                use = name, output_axis(layer) if index == 1 else layer.name
                is_row = index == 2 and len(self._graph.constants[name].dims) == 2
                if use not in copies and (is_row or len(self._graph.readers[name]) > 1):
                    tensor = self.model.graph.initializer.add()
                    tensor.CopyFrom(self._graph.constants[name])
                    tensor.name = copies[use] = unused_name(name, self._taken)
                    del tensor.dims[:is_row]
                layer.input[index] = copies.get(use, name)

    def shield_float_layers(self) -> None:
        """On loading, onnxruntime quantizes a float layer that has 8-bit values on both sides.

        A sum of one term changes nothing, but hides that pattern.
        """
        for layer in self._graph.layers:
            node = self._nodes[layer.name]
            if (
                layer.name not in self._region.nodes
                and node.input[0] in self._region.outputs_in_8_bits
            ):
                node.input[0] = self._insert("Sum", node.input[0])

    def declare_types(self) -> None:
        """The quantizer passes over a tensor whose type shape inference didn't reach."""
        graph = self.model.graph
        declared = {value.name: value for value in [*graph.value_info, *graph.input, *graph.output]}
        for tensor in self.ranges:
            value = declared[tensor] if tensor in declared else graph.value_info.add(name=tensor)
            value.type.tensor_type.elem_type = TensorProto.FLOAT

    def quantize(self) -> None:
        """Run onnxruntime's quantizer, with these ranges and with weight scales that are safe."""
        nodes = self._region.nodes
        bounds = {name: tuple(map(np.float32, pair)) for name, pair in self.ranges.items()}
        # It logs to the root logger, which would configure itself if it had no handler.
        logging.root.addHandler(handler := logging.NullHandler())
        try:
            with explaining(f"onnxruntime can't quantize {self._graph.title}"):
                add_infer_metadata(self.model)  # The types are inferred.
                self.model = QDQQuantizer(
                    self.model,
                    per_channel=True,
                    reduce_range=False,
                    weight_qType=QuantType.QInt8,
                    activation_qType=QuantType.QUInt8,  # Fast x86 kernels need it.
                    tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
                    nodes_to_quantize=list(nodes),
                    nodes_to_exclude=[],
                    op_types_to_quantize=[node.op_type for node in nodes.values()],
                    extra_options={
                        "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
                        "TensorQuantOverrides": self._weight_overrides(),
                    },
                ).quantize_model()
        finally:
            logging.root.removeHandler(handler)

    def share_tied_weights(self) -> None:
        """Store a layer's weight as a recipe if the file holds it in float for another reader.

        That is so for an embedding table that is also the output layer. onnxruntime works out the
        recipe, a transposition and a quantization, once when it loads the model.
        """
        graph = self.model.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        makers = {node.output[0]: node for node in graph.node}
        layers = {layer.name for layer in self._graph.layers if not layer.obstacle}
        for node in [node for node in graph.node if node.name in layers]:
            dequantize = makers.get(node.input[1])
            name = dequantize.input[0] if dequantize else node.input[1]
            weight = self._graph.constants[self._graph.nodes[node.name].input[1]]
            twin = _find_twin(weight, [each for each in stored.values() if each.name != name])
            if name not in stored or twin is None:
                continue
            graph.initializer.remove(stored.pop(name))
            recipe = graph.node.add(op_type="Identity", input=[self._insert(*twin)], output=[name])
            if dequantize:
                recipe.op_type = "QuantizeLinear"
                recipe.input.extend(dequantize.input[1:])
                recipe.attribute.extend(dequantize.attribute)

    def narrow_float_weights(self) -> None:
        """Store the float matrices of a float16 model in float16 again, where that is exact."""
        graph = self.model.graph
        for tensor in graph.initializer:
            if tensor.data_type != TensorProto.FLOAT or len(tensor.dims) < 2:
                continue
            values = numpy_helper.to_array(tensor)
            with np.errstate(over="ignore"):
                narrow = values.astype(np.float16)
            if np.array_equal(values, narrow):
                name = unused_name(f"{tensor.name}_float16", self._taken)
                graph.node.append(
                    helper.make_node("Cast", [name], [tensor.name], to=TensorProto.FLOAT)
                )
                tensor.CopyFrom(numpy_helper.from_array(narrow, name))

    def _weight_overrides(self) -> dict[str, list[dict[str, object]]]:
        """Each weight's scales, as the quantizer takes them. A shared one suits all its layers."""
        constants = {tensor.name: tensor for tensor in self.model.graph.initializer}
        found: dict[tuple[str, int], NDArray[np.float32]] = {}
        for layer in (self._nodes[node.name] for node in self._region.layers):
            weight, *bias = (numpy_helper.to_array(constants[name]) for name in layer.input[1:])
            key = layer.input[1], output_axis(layer)
            rows, bounds = weight.swapaxes(0, key[1]), self.ranges[layer.input[0]]
            scales = _weight_scales(rows, next(iter(bias), None), bounds)
            found[key] = np.maximum(found.get(key, scales), scales)
        return {
            name: [{"axis": axis, "scale": scale, "zero_point": np.int8(0)} for scale in scales]
            for (name, axis), scales in found.items()
        }

    def _insert(self, op_type: str, tensor: str) -> str:
        """Add a node that reads `tensor`, and return the name of its output."""
        name = unused_name(f"{tensor}_{op_type}", self._taken)
        self.model.graph.node.add(op_type=op_type, name=name, input=[tensor], output=[name])
        return name

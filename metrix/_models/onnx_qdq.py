"""Hands a graph and our ranges to onnxruntime's quantizer, which writes the QDQ model."""

import copy
import graphlib
from typing import Any

import numpy as np

from metrix._models import onnx_saturation
from metrix._models.base import Range, Ranges
from metrix._models.onnx_graph import FloatGraph, output_axis, root_logger_kept, unused_name
from metrix._models.onnx_proto import note_ranges, onnx, reads
from metrix._models.onnx_region import Region, data_inputs
from metrix._models.onnx_session import explaining
from metrix._util.extras import require


def quantize(graph: FloatGraph, ranges: Ranges) -> Any:
    """A copy of the graph's model in which the layers in `ranges` run in int8, and no others."""
    region = Region(graph, {layer.name for layer in graph.layers if layer.name in ranges})
    draft = _Draft(graph, region, region.tensor_ranges(ranges))
    if not region.layers:  # To the quantizer, no nodes means all of them.
        return draft.model
    draft.branch_activations()
    draft.copy_shared_weights()
    draft.shield_float_layers()
    draft.declare_types()

    tools = require("onnxruntime.quantization", extra="onnx")
    bounds = {name: tuple(map(np.float32, pair)) for name, pair in draft.ranges.items()}
    with explaining(f"onnxruntime can't quantize {graph.title}"), root_logger_kept():
        tools.quant_utils.add_infer_metadata(draft.model)  # Pre-processing inferred the shapes.
        quantizer = tools.QDQQuantizer(
            draft.model,
            per_channel=True,
            reduce_range=onnx_saturation.kernels_saturate(),
            weight_qType=tools.QuantType.QInt8,
            activation_qType=tools.QuantType.QUInt8,  # Its fast x86 kernels take no other.
            tensors_range=tools.TensorsData(tools.CalibrationMethod.MinMax, bounds),
            nodes_to_quantize=list(region.nodes),
            nodes_to_exclude=[],
            op_types_to_quantize=[node.op_type for node in region.nodes.values()],
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )
        model = quantizer.quantize_model()
    _sort_nodes(model.graph)
    note_ranges(model, ranges)
    return model


def _sort_nodes(graph: Any) -> None:
    """Put each node after those that it reads. onnxruntime's sort misses what bodies read."""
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
        for tensor in [tensor for tensor in self.ranges if tensor not in self._region.made]:
            readers = self._graph.readers[tensor]
            if all(name in inside for name in readers):
                continue
            branch = self._insert("Identity", tensor, "int8")
            self.ranges[branch] = self.ranges.pop(tensor)
            for node in (self._nodes[name] for name in readers if name in inside):
                for index, name in enumerate(data_inputs(node)):
                    node.input[index] = branch if name == tensor else name

    def copy_shared_weights(self) -> None:
        """Likewise a weight or a bias. Layers that quantize a weight alike go on sharing it."""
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
            if layer.name not in self._region.nodes and node.input[0] in self._region.made:
                node.input[0] = self._insert("Sum", node.input[0], "float")

    def declare_types(self) -> None:
        """The quantizer passes over a tensor whose type shape inference didn't reach."""
        graph = self.model.graph
        declared = {value.name: value for value in [*graph.value_info, *graph.input, *graph.output]}
        for tensor in self.ranges:
            value = declared[tensor] if tensor in declared else graph.value_info.add(name=tensor)
            value.type.tensor_type.elem_type = onnx().TensorProto.FLOAT

    def _insert(self, op_type: str, tensor: str, suffix: str) -> str:
        name = unused_name(f"{tensor}_{suffix}", self._taken)
        self.model.graph.node.add(op_type=op_type, name=name, input=[tensor], output=[name])
        return name

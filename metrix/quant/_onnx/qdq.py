"""Hands a graph and our ranges to onnxruntime's quantizer, which writes the QDQ model."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import QuantType, add_infer_metadata

from metrix._models.onnx import saturation
from metrix.quant._layers import Range, Ranges
from metrix.quant._onnx.draft import CodeNames, Draft
from metrix.quant._onnx.graph import output_axis
from metrix.quant._onnx.region import Region, data_inputs


def quantize(draft: Draft, layers: Collection[str], ranges: Ranges, *, symmetric: bool) -> None:
    """Make these layers int8 x int8, with fixed ranges.

    The `symmetric` form follows TensorRT's rules: all codes are int8 with a zero point of 0, and
    biases stay in float. It rounds only the layers' inputs, and leaves the fusing to the runtime.
    """
    region = Region(draft.graph, layers, inputs_only=symmetric)
    edits = _Rewrite(draft, region, region.tensor_ranges(ranges))
    edits.branch_activations()
    edits.copy_shared_weights()
    edits.shield_float_layers()
    edits.quantize(symmetric=symmetric)
    edits.record_codes()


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


class _Rewrite:
    """Edits a draft so that quantizing `region` leaves everything else in float."""

    def __init__(self, draft: Draft, region: Region, ranges: dict[str, Range]) -> None:
        self._draft, self._region, self.ranges = draft, region, ranges
        self._graph, self._nodes = draft.graph, draft.nodes

    def branch_activations(self) -> None:
        """The quantizer rounds a tensor for all its readers, so float readers get their own."""
        inside = self._region.nodes
        for tensor in [
            tensor for tensor in self.ranges if tensor not in self._region.outputs_in_8_bits
        ]:
            readers = self._graph.readers[tensor]
            if all(name in inside for name in readers):
                continue
            branch = self._draft.add_node("Identity", tensor)
            self.ranges[branch] = self.ranges.pop(tensor)
            for node in (self._nodes[name] for name in readers if name and name in inside):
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
                    tensor = self._draft.model.graph.initializer.add()
                    tensor.CopyFrom(self._graph.constants[name])
                    tensor.name = copies[use] = self._draft.new_name(name)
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
                node.input[0] = self._draft.add_node("Sum", node.input[0])

    def quantize(self, *, symmetric: bool) -> None:
        """Run onnxruntime's quantizer, with these ranges and with weight scales that are safe."""
        draft, nodes = self._draft, self._region.nodes
        bounds = {name: tuple(map(np.float32, pair)) for name, pair in self.ranges.items()}
        draft.declare_float(self.ranges)
        options = {
            "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul", *["Conv"] * symmetric],
            "TensorQuantOverrides": self._weight_overrides(),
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

    def record_codes(self) -> None:
        nodes = self._draft.nodes
        makers = {node.output[0]: node for node in self._draft.model.graph.node}
        for layer in self._region.layers:
            values, scale, zero_point = makers[nodes[layer.name].input[1]].input
            codes = CodeNames(values, scale, zero_point, output_axis(layer))
            self._draft.codes[codes] = self._graph.constants[layer.input[1]]

    def _weight_overrides(self) -> dict[str, list[dict[str, object]]]:
        """Each weight's scales, as the quantizer takes them. A shared one suits all its layers."""
        constants = {tensor.name: tensor for tensor in self._draft.model.graph.initializer}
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

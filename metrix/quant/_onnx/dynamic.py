"""Has onnxruntime quantize matrix products whose inputs find their range as the model runs."""

import copy
from collections.abc import Collection

from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.quant_utils import QuantizationMode, QuantType, add_infer_metadata

from metrix._models.onnx import saturation
from metrix.quant._onnx.draft import CodeNames, Draft


def quantize(draft: Draft, layers: Collection[str]) -> None:
    """Make these layers int8 x int8, with a scale for each channel of a weight."""
    nodes = [draft.as_matmul(name) for name in layers]
    constants = {tensor.name: tensor for tensor in draft.model.graph.initializer}
    # The quantizer would round a weight for all its readers, so these layers get their own copy.
    weights = {name: copy.deepcopy(constants[name]) for name in [node.input[1] for node in nodes]}
    for weight in weights.values():
        weight.name = draft.new_name(weight.name)
    draft.model.graph.initializer.extend(weights.values())
    for node in nodes:
        node.input[1] = weights[node.input[1]].name
    draft.drop_unread_constants()
    draft.declare_float(name for node in nodes for name in (node.input[0], node.output[0]))
    with draft.in_onnxruntime():
        add_infer_metadata(draft.model)  # Tells the quantizer not to infer the types again.
        quantizer = ONNXQuantizer(
            draft.model,
            per_channel=True,
            reduce_range=saturation.kernels_saturate(),
            mode=QuantizationMode.IntegerOps,
            static=False,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=None,
            nodes_to_quantize=list(layers),
            nodes_to_exclude=[],
            op_types_to_quantize=["MatMul"],
        )
        draft.model = quantizer.quantize_model()
    for weight in weights.values():
        made = quantizer.quantized_value_map[weight.name]
        draft.codes[CodeNames(made.q_name, made.scale_name, made.zp_name, 1)] = weight

"""Quantizes matrix products whose inputs find their range as the model runs."""

from collections.abc import Hashable, Iterable

from onnx import TensorProto

from metrix.quant._onnx.draft import CodeNames, Draft
from metrix.quant._onnx.graph import output_axis
from metrix.quant._onnx.weights import GraphWeights


def quantize(draft: Draft, weights: GraphWeights, layers: Iterable[str]) -> None:
    """Make these layers int8 x int8, in the standard operators that onnxruntime fuses.

    Its own dynamic quantizer would rewrite every Gemm of the graph, those of other schemes too.
    """
    nodes, stored, inputs = draft.nodes, dict[Hashable, tuple[CodeNames, str]](), {}
    for name in layers:
        if (key := weights.key(name)) not in stored:
            codes = weights.store(draft, name, weights.for_integer_inputs(name))
            is_upright = output_axis(nodes[name]) == 1
            matrix = codes.values if is_upright else draft.add_node("Transpose", codes.values)
            stored[key] = codes, matrix
        node, (codes, matrix) = draft.as_matmul(nodes[name]), stored[key]
        if (x := node.input[0]) not in inputs:
            inputs[x] = [draft.new_name(f"{x}_{part}") for part in ("uint8", "scale", "zero_point")]
            draft.model.graph.node.add(op_type="DynamicQuantizeLinear", input=[x], output=inputs[x])
        values, scale, zero_point = inputs[x]
        sums = draft.add_node("MatMulInteger", values, matrix, zero_point, codes.zero_point)
        in_float = draft.add_node("Cast", sums, to=TensorProto.FLOAT)
        draft.rewrite(node, "Mul", in_float, draft.add_node("Mul", scale, codes.scale))

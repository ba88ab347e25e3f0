"""Finds out whether onnxruntime's int8 kernels overflow on this processor.

On x86 without VNNI, they add each pair of products in 16 bits, and 2 x 255 x 127 doesn't fit. The
answers are then wrong, with no error. Weights within 64 of zero are safe everywhere.
"""

import functools
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import ModelProto, TensorProto, numpy_helper

from metrix._models.onnx import file
from metrix._models.onnx.session import CPU, Session

SAFE_WEIGHT = 64


@functools.cache
def kernels_saturate() -> bool:
    """Run the largest products to find out, since onnxruntime doesn't say which kernels it uses."""
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["" : 13]>
        probe (uint8[32, 32] x) => (int32[32, 32] y) { y = MatMulInteger(x, weight) }
    """)
    model.graph.initializer.append(numpy_helper.from_array(np.full((32, 32), 127, "i1"), "weight"))
    session = Session(model, file.inputs(model, "a probe"), "a probe of the int8 kernels", CPU)
    return bool((session.run(np.full((32, 32), 255))["y"] != 32 * 255 * 127).any())


def has_unsafe_weights(model: ModelProto, path: Path) -> bool:
    """Whether an int8 weight of the model at `path` is large enough to overflow."""
    nodes = file.nodes(model)
    # Codes that are only looked up, or cast to float, reach no integer kernel.
    readers = (node for node in nodes if node.op_type not in ("Cast", "Gather"))
    multiplied = {name for node in readers for name in node.input}
    weights = [it for graph in file.graphs(model) for it in graph.initializer]
    weights = [it for it in weights if it.name in multiplied]
    weights += [it for node in nodes if multiplied & {*node.output} for it in file.tensors(node)]

    def is_unsafe(weight: TensorProto) -> bool:
        codes = file.values(weight, path)
        return bool(codes.min(initial=0) < -SAFE_WEIGHT or codes.max(initial=0) > SAFE_WEIGHT)

    return any(
        it.data_type == TensorProto.INT8 and len(it.dims) > 1 and is_unsafe(it) for it in weights
    )

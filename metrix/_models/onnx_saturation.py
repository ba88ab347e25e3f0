"""Finds out whether onnxruntime's int8 kernels overflow on this processor.

On x86 without VNNI, they add each pair of products in 16 bits, and 2 x 255 x 127 doesn't fit. The
answers are then wrong, with no error. Weights within 64 of zero are safe everywhere.
"""

import functools
from typing import Any

import numpy as np

from metrix._models import onnx_proto
from metrix._models.onnx_proto import onnx

SAFE_WEIGHT = 64


@functools.cache
def kernels_saturate() -> bool:
    """Tried, and not looked up: onnxruntime picks its kernels by rules of its own."""
    helper, types, size = onnx().helper, onnx().TensorProto, 32
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "weight"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", types.UINT8, [size, size])],
        [helper.make_tensor_value_info("y", types.INT32, [size, size])],
        [onnx().numpy_helper.from_array(np.full((size, size), 127, np.int8), "weight")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    session = onnx_proto.session(model, "a probe of the int8 kernels")
    y = session.run(np.full((size, size), 255, np.uint8), ["y"])["y"]
    return bool((y != size * 255 * 127).any())


def has_unsafe_weights(model: Any) -> bool:
    """Whether an int8 weight that the model holds in its own file is large enough to overflow."""
    weights = (
        onnx().numpy_helper.to_array(tensor)
        for tensor in model.graph.initializer
        if tensor.data_type == onnx().TensorProto.INT8
        and len(tensor.dims) > 1
        and not tensor.external_data
    )
    return any(w.min(initial=0) < -SAFE_WEIGHT or w.max(initial=0) > SAFE_WEIGHT for w in weights)

"""Small ONNX graphs for the tests."""

import collections

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """Each node is named as its output. An array among its inputs becomes a weight."""

    def __init__(self, **inputs):
        self.inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in inputs.items()
        ]
        self.nodes, self.weights = [], []
        self.rng = np.random.default_rng(0)

    def random(self, *shape):
        return (self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]) + 3)).astype(np.float32)

    def weight(self, values):
        self.weights.append(numpy_helper.from_array(np.asarray(values), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, op_type, name, *inputs, **attributes):
        inputs = [each if isinstance(each, str) else self.weight(each) for each in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def conv(self, name, x, channels=4):
        weight, bias = self.random(4, channels, 3, 3), self.random(4)
        return self.add("Conv", name, x, weight, bias, pads=[1] * 4)

    def model(self, *outputs, opset=17, dtype=TensorProto.FLOAT):
        outputs = [helper.make_tensor_value_info(name, dtype, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, outputs, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        model.ir_version = 8
        return onnx.shape_inference.infer_shapes(model)

    def save(self, path, *outputs, opset=17, **options):
        onnx.save(self.model(*outputs, opset=opset), path, **options)
        return path


def residual_net(path, batch="N", **options):
    """Takes (batch, 3, 8, 8) and gives (batch, 6). Its layers are stem, a, b and head."""
    net = Builder(image=[batch, 3, 8, 8])
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    x = net.add(
        "BatchNormalization", "bn", net.conv("stem", "image", 3), 2 * ones, zeros, zeros, ones
    )
    x = net.add("MaxPool", "pool", net.add("Relu", "r0", x), kernel_shape=[2, 2], strides=[2, 2])
    branch = net.conv("b", net.add("Relu", "r1", net.conv("a", x)))
    x = net.add("Relu", "r2", net.add("Add", "sum", x, branch))
    x = net.add("Flatten", "flat", net.add("GlobalAveragePool", "mean", x))
    net.add("Gemm", "head", x, net.random(6, 4), net.random(6), transB=1)
    return net.save(path, "head", **options)


def linear_net(path, weight, batch="N"):
    net = Builder(x=[batch, len(weight)])
    return net.save(path, net.add("MatMul", "dense", "x", np.asarray(weight, np.float32)))


def images(rows, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, 3, 8, 8)).astype(np.float32)


def run_plainly(path, **feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)


def kernels(path):
    """How often onnxruntime runs each operator, once it has fused the graph."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = f"{path}.fused.onnx"
    onnxruntime.InferenceSession(path, options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    return collections.Counter(node.op_type for node in nodes)


def decibels(reference, other):
    noise = np.sum((reference.astype(np.float64) - other) ** 2)
    return 10 * np.log10(np.sum(reference.astype(np.float64) ** 2) / max(noise, 1e-30))

"""A float ONNX graph, made ready for quantization: its layers, and who reads each tensor."""

import collections
import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metrix._models import onnx_proto
from metrix._models.base import Layer
from metrix._models.onnx_proto import attribute, inner_nodes, onnx
from metrix._models.onnx_session import explaining
from metrix._util.extras import require

_KINDS = {"Conv": "conv", "ConvTranspose": "conv", "Gemm": "linear", "MatMul": "linear"}
_OTHER_PRODUCTS = {"Attention", "Einsum", "FusedConv", "FusedGemm", "GRU", "LSTM", "RNN"}
_QUANTIZED = re.compile(r"QLinear|[qQ]uantize|Integer|NBits|^Q[A-Z]")
# Per-channel scales came with this operator set, and it with this version of the format.
_OPSET, _IR_VERSION = 13, 7


class FloatGraph:
    """`model` after onnxruntime's pre-processing, which folds constants and batch norms."""

    def __init__(self, model: Any, title: str) -> None:
        if found := [node.op_type for node in model.graph.node if _QUANTIZED.search(node.op_type)]:
            raise ValueError(
                f"{title} is already quantized (it has a {found[0]} node); it can be scored and "
                "compared, but calibration and quantization start from the float model"
            )
        _name_nodes(model.graph)
        order = {node.name: index for index, node in enumerate(model.graph.node)}
        self.model = _preprocessed(model, title)
        self.title = title
        graph = self.model.graph
        for node in graph.node:
            if node.op_type == "Gemm":  # Users know a layer by its name in their own file.
                node.name = node.name.partition("/MatMulAddFusion")[0]
        _name_nodes(graph)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.nodes = {node.name: node for node in graph.node}
        self.readers = _readers(graph)
        layers = filter(None, map(self._layer, graph.node))
        self.layers = tuple(sorted(layers, key=lambda layer: order.get(layer.name, len(order))))

    def constant(self, name: str) -> NDArray[Any] | None:
        tensor = self.constants.get(name)
        return None if tensor is None else np.asarray(onnx().numpy_helper.to_array(tensor))

    def remarks(self) -> tuple[str, ...]:
        layers = {layer.name for layer in self.layers}
        left: collections.Counter[str] = collections.Counter()
        for node in self.nodes.values():
            if node.op_type in _OTHER_PRODUCTS:
                left[f"{node.op_type} nodes"] += 1
            elif node.op_type in _KINDS and node.name not in layers:
                left[f"{node.op_type} nodes without a constant weight"] += 1
            for inner in inner_nodes(node):
                if inner.op_type in _KINDS:
                    left[f"{inner.op_type} nodes inside {node.op_type}"] += 1
        return tuple(f"{what} stay in float ({count})" for what, count in left.items())

    def _layer(self, node: Any) -> Layer | None:
        if node.op_type not in _KINDS or node.domain:
            return None
        left, right = (self.constant(name) for name in node.input[:2])
        if (weight := left if right is None else right) is None:
            return None
        obstacle = "its weight is on the left" if right is None else self._obstacle(node, weight)
        return Layer.of(node.name, _KINDS[node.op_type], weight, obstacle)

    def _obstacle(self, node: Any, weight: NDArray[Any]) -> str | None:
        if weight.dtype != np.float32:
            return f"its weight is {weight.dtype}"
        if node.op_type == "ConvTranspose":
            return "onnxruntime has no int8 ConvTranspose for CPUs"
        if node.op_type == "MatMul" and weight.ndim != 2:
            return "its weight is not a matrix"
        if attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
            return "its alpha or beta is not 1"
        if any(node.input[2:]):
            bias, outputs = self.constant(node.input[2]), weight.shape[output_axis(node)]
            if bias is None or bias.shape not in [(outputs,), (1, outputs)]:
                return "its bias is not one constant per channel"
        return None


def output_axis(layer: Any) -> int:
    """The axis of a layer's weight that has one entry per output channel."""
    return 0 if layer.op_type == "Conv" or attribute(layer, "transB", 0) else 1


def _readers(graph: Any) -> dict[str, list[str | None]]:
    """For each tensor, the names of the nodes that read it; None for being an output."""
    readers: dict[str, list[str | None]] = collections.defaultdict(list)
    for node in graph.node:
        for name in onnx_proto.reads(node):
            readers[name].append(node.name)
    for value in graph.output:
        readers[value.name].append(None)
    return readers


def _name_nodes(graph: Any) -> None:
    """Give each node a name of its own. ONNX asks for none, so a node may go by its output."""
    taken = {node.name for node in graph.node}
    seen = {""}
    for node in graph.node:
        if node.name in seen:
            node.name = unused_name(next(filter(None, node.output), node.op_type), taken)
        seen.add(node.name)


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, lengthened until it is not in `taken`, to which it is then added."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _preprocessed(model: Any, title: str) -> Any:
    quantization = require("onnxruntime.quantization", extra="onnx")
    # A weight that is also listed as an input could be fed, so it would never be folded.
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if opsets and opsets[0] < _OPSET:
        with explaining(f"{title} can't be converted from opset {opsets[0]} to {_OPSET}"):
            model = onnx().version_converter.convert_version(model, _OPSET)
    with (
        onnx_proto.scratch_folder() as folder,
        explaining(f"onnxruntime can't prepare {title} for quantization"),
        root_logger_kept(),
    ):
        onnx_proto.write(model, folder / "float.onnx")
        large = onnx_proto.is_large(model)
        quantization.quant_pre_process(
            str(folder / "float.onnx"),
            str(folder / "prepared.onnx"),
            skip_symbolic_shape=True,  # It needs SymPy, and the quantizer needs only types.
            save_as_external_data=large,
            all_tensors_to_one_file=large,
        )
        prepared = onnx().load(folder / "prepared.onnx")
    # onnxruntime declares every domain that it knows, and other runtimes refuse some of them.
    used = {node.domain for top in prepared.graph.node for node in [top, *inner_nodes(top)]}
    for each in [each for each in prepared.opset_import if each.domain not in used | {""}]:
        if not prepared.functions:
            prepared.opset_import.remove(each)
    return prepared


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """onnxruntime logs to the root logger, which configures itself if it has no handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)

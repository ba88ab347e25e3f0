"""A float ONNX graph, made ready for quantization: its layers, and who reads each tensor."""

import collections
import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from metrix._models.onnx import file, session
from metrix._models.onnx.file import attribute
from metrix._util.messages import explaining
from metrix.quant._layers import Layer

Constants: TypeAlias = dict[str, NDArray[Any]]

_KINDS = {"Conv": "conv", "ConvTranspose": "conv", "Gemm": "linear", "MatMul": "linear"}
_OTHER_PRODUCTS = {"Attention", "Einsum", "FusedConv", "FusedGemm", "GRU", "LSTM", "RNN"}
_QUANTIZED = re.compile(r"QLinear|[qQ]uantize|Integer|NBits|^Q[A-Z]")
# Per-channel scales need this operator set, which needs this version of the format.
_OPSET, _IR_VERSION = 13, 7


class Graph:
    """A model whose constants are held apart as arrays, so that it is cheap to copy."""

    def __init__(self, model: ModelProto, constants: Constants, title: str) -> None:
        self.model, self.constants, self.title = model, constants, title
        self.nodes = {node.name: node for node in model.graph.node}
        self.readers = _readers(model.graph)


class FloatGraph(Graph):
    """A model in float32, after onnxruntime has folded its constants and batch norms.

    Attributes:
        copies: for each matrix that repeats another, the operator that makes it, and that other.
    """

    def __init__(self, load: Callable[[], ModelProto], title: str) -> None:
        with file.scratch_folder() as folder:
            # The loaded model is dropped before onnxruntime reads it, so it is never held twice.
            self._prepare(load(), title, folder / "model.onnx")
            model, constants = _optimized(folder / "model.onnx", title)
        for node in model.graph.node:
            if node.op_type == "Gemm":  # Users know a layer by its name in their own file.
                node.name = node.name.partition("/MatMulAddFusion")[0]
        _name_nodes(model.graph)
        super().__init__(model, constants, title)
        self.copies = self._merge_copies()
        self.layers = self.in_order(filter(None, map(self._layer, model.graph.node)))

    def _prepare(self, model: ModelProto, title: str, path: Path) -> None:
        if found := [node.op_type for node in model.graph.node if _QUANTIZED.search(node.op_type)]:
            raise ValueError(
                f"{title} is already quantized (it has a {found[0]} node); it can be scored and "
                "compared, but calibration and quantization start from the float model"
            )
        _name_nodes(model.graph)
        self._order = {node.name: index for index, node in enumerate(model.graph.node)}
        _modernize(model, title)
        self.was_float16 = _widen(model)
        onnx.save_model(model, path, save_as_external_data=True)

    @functools.cached_property
    def tables(self) -> tuple[Layer, ...]:
        """The look-ups of rows in a constant float matrix."""
        return tuple(
            Layer.of(node.name, "embedding", table)
            for node in self.nodes.values()
            if node.op_type == "Gather" and not node.domain and attribute(node, "axis", 0) == 0
            if (table := self.constants.get(node.input[0])) is not None
            if table.ndim == 2 and table.dtype == np.float32
        )

    @functools.cached_property
    def parameters(self) -> tuple[Layer, ...]:
        """The float constants that are no layer's weight, named by the input that reads them."""
        weights = {
            (layer.name, int(layer.kind != "embedding")) for layer in (*self.layers, *self.tables)
        }
        return tuple(
            Layer.of(f"{node.name}:{index}", "parameter", values)
            for node in self.nodes.values()
            for index, name in enumerate(node.input)
            if (node.name, index) not in weights
            and (values := self.constants.get(name)) is not None
            if values.dtype == np.float32
        )

    def in_order(self, layers: Iterable[Layer]) -> tuple[Layer, ...]:
        """The layers in the order of the user's file."""
        return tuple(sorted(layers, key=lambda it: self._order.get(it.name, len(self._order))))

    def weight_name(self, layer: str) -> str:
        node = self.nodes[layer]
        return str(node.input[node.op_type != "Gather"])

    def original(self, constant: str) -> str:
        """The constant that this one is a copy of, or else itself."""
        return self.copies[constant][1] if constant in self.copies else constant

    def weight_key(self, layer: str) -> tuple[str, int, int]:
        """What layers with the same matrices have in common."""
        node, name = self.nodes[layer], self.weight_name(layer)
        is_transposed = name in self.copies and self.copies[name][0] == "Transpose"
        return self.original(name), output_axis(node) ^ is_transposed, attribute(node, "group", 1)

    def remarks(self) -> tuple[str, ...]:
        layers = {layer.name for layer in self.layers}
        left: collections.Counter[str] = collections.Counter()
        for node in self.nodes.values():
            if node.op_type in _OTHER_PRODUCTS:
                left[f"{node.op_type} nodes"] += 1
            elif node.op_type in _KINDS and node.name not in layers:
                left[f"{node.op_type} nodes without a constant weight"] += 1
            for inner in (inner for body in file.subgraphs(node) for inner in body.node):
                if inner.op_type in _KINDS:
                    left[f"{inner.op_type} nodes inside {node.op_type}"] += 1
        return tuple(f"{what} stay in float ({count})" for what, count in left.items())

    def _merge_copies(self) -> dict[str, tuple[str, str]]:
        """Find the copies, such as a tied output layer's, and hold each as a view."""
        tables, copies = {self.weight_name(it.name) for it in self.tables}, {}
        originals = collections.defaultdict[object, list[str]](list)
        for name in sorted(self.constants, key=lambda name: name not in tables):
            if (values := self.constants[name]).ndim != 2 or values.dtype != np.float32:
                continue
            for other in (alike := originals[frozenset(values.shape)]):
                if op_type := file.copying_operator(same := self.constants[other], values):
                    copies[name] = op_type, other
                    self.constants[name] = same if op_type == "Identity" else same.T
                    break
            else:
                alike.append(name)
        return copies

    def _layer(self, node: NodeProto) -> Layer | None:
        if node.op_type not in _KINDS or node.domain:
            return None
        left, right = (self.constants.get(name) for name in node.input[:2])
        if (weight := left if right is None else right) is None:
            return None
        obstacle = "its weight is on the left" if right is None else self._obstacle(node, weight)
        is_tied = self.weight_key(node.name) in {self.weight_key(it.name) for it in self.tables}
        return Layer.of(node.name, _KINDS[node.op_type], weight, obstacle, is_tied=is_tied)

    def _obstacle(self, node: NodeProto, weight: NDArray[Any]) -> str | None:
        if weight.dtype != np.float32:
            return f"its weight is {weight.dtype}"
        if node.op_type == "ConvTranspose":
            return "onnxruntime has no int8 ConvTranspose for CPUs"
        if node.op_type == "MatMul" and weight.ndim != 2:
            return "its weight is not a matrix"
        if attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
            return "its alpha or beta is not 1"
        if any(node.input[2:]):
            bias, outputs = self.constants.get(node.input[2]), weight.shape[output_axis(node)]
            if bias is None or bias.shape not in [(outputs,), (1, outputs)]:
                return "its bias is not one constant per channel"
            if not np.isfinite(bias).all():
                return "its bias is not finite"
        return None


def output_axis(layer: NodeProto) -> int:
    """The axis of a layer's weight that has one entry per output channel, or per row of a table."""
    return 0 if layer.op_type in ("Conv", "Gather") or attribute(layer, "transB", 0) else 1


def channel_axis(layer: NodeProto) -> int:
    """The axis of a layer's input that has its channels."""
    if layer.op_type == "MatMul":
        return -1
    return 0 if attribute(layer, "transA", 0) else 1


def _readers(graph: GraphProto) -> dict[str, list[str | None]]:
    """For each tensor, the names of the nodes that read it, and None if it is an output."""
    readers: dict[str, list[str | None]] = collections.defaultdict(list)
    for node in graph.node:
        for name in file.reads(node):
            readers[name].append(node.name)
    for value in graph.output:
        readers[value.name].append(None)
    return readers


def _name_nodes(graph: GraphProto) -> None:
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


def _modernize(model: ModelProto, title: str) -> None:
    """Bring a model from an old exporter up to what per-channel quantization needs."""
    for value in _listed_weights(model):
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if opsets and opsets[0] < _OPSET:
        with explaining(f"{title} can't be converted from opset {opsets[0]} to {_OPSET}"):
            model.CopyFrom(onnx.version_converter.convert_version(model, _OPSET))


def _listed_weights(model: ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs with a default that must become constants, and so can't be fed any more.

    An exporter that lists the layers' weights as inputs lists every constant, and none would be
    folded. A float16 default can't stay one, since it is widened and its input is not.
    """
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    listed = [value for value in model.graph.input if value.name in types]
    operands = {name for node in model.graph.node if node.op_type in _KINDS for name in node.input}
    weights = operands & types.keys()
    if model.ir_version < file.DEFAULTS_IR_VERSION or weights <= {it.name for it in listed}:
        return listed
    return [it for it in listed if it.name in weights or types[it.name] == TensorProto.FLOAT16]


def _widen(model: ModelProto) -> bool:
    """Turn float16 into float32 inside a model, and return whether there was any.

    onnxruntime's int8 kernels take only float32 scales. The inputs and outputs keep their type.
    """
    half, single, graph = TensorProto.FLOAT16, TensorProto.FLOAT, model.graph
    if not (tensors := [tensor for tensor in file.tensors(model) if tensor.data_type == half]):
        return False
    for tensor in tensors:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    inner = [value for body in file.graphs(model)[1:] for value in (*body.input, *body.output)]
    for value in inner:
        if value.type.tensor_type.elem_type == half:
            value.type.tensor_type.elem_type = single
    for body in file.graphs(model):
        body.ClearField("value_info")
    nodes = file.nodes(model)
    for each in (each for node in nodes for each in node.attribute):
        if each.name in ("to", "dtype") and each.i == half:
            each.i = single

    taken = {name for node in nodes for name in (*node.input, *node.output)}
    edges = (it for it in (*graph.input, *graph.output) if it.type.tensor_type.elem_type == half)
    wide = {value.name: unused_name(f"{value.name}_float32", taken) for value in edges}
    for names in (names for node in nodes for names in (node.input, node.output)):
        names[:] = [wide.get(name, name) for name in names]
    fed = {value.name for value in graph.input}
    for name, inside in wide.items():
        if name in fed:
            graph.node.insert(0, helper.make_node("Cast", [name], [inside], to=single))
        else:
            graph.node.append(helper.make_node("Cast", [inside], [name], to=half))
    return True


def _optimized(source: Path, title: str) -> tuple[ModelProto, Constants]:
    """The model after the optimizations that hold for every provider, and apart its constants.

    onnxruntime's `quant_pre_process` does the same, but some releases of it discard the result.
    """
    options, path = onnxruntime.SessionOptions(), source.with_stem("optimized")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights"
    )
    options.add_session_config_entry("session.disable_prepacking", "1")  # It never runs.
    session.load(source, title, session.CPU, options)
    with explaining(f"onnx can't infer the types in {title}"):
        onnx.shape_inference.infer_shapes_path(path)
    model = file.read(path, weights=False)
    constants = take_constants(model, path)
    for tensor in filter(uses_external_data, file.tensors(model)):
        file.load_weight(tensor, path)
    # onnxruntime declares every domain that it knows, and other runtimes refuse some of them.
    used = {"", *(node.domain for node in file.nodes(model))}
    for each in [each for each in model.opset_import if each.domain not in used]:
        model.opset_import.remove(each)
    return model, constants


def take_constants(model: ModelProto, path: Path = Path()) -> Constants:
    """Remove the initializers that can't be fed from the model at `path`, and return them."""
    fed, stored = {value.name for value in model.graph.input}, model.graph.initializer
    constants = {it.name: file.values(it, path) for it in stored if it.name not in fed}
    for index in reversed(range(len(stored))):
        if stored[index].name in constants:
            del stored[index]
    return constants

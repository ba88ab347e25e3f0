"""A copy of a float graph while it is being quantized, with the edits that every scheme needs."""

import contextlib
import copy
import graphlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from metrix._models.onnx import file
from metrix._util.messages import explaining
from metrix.quant._onnx.graph import Constants, FloatGraph, Graph, unused_name


class CodeNames(NamedTuple):
    """The names of an int8 weight and of its scales and zero points, which lie along `axis`."""

    values: str
    scale: str
    zero_point: str
    axis: int


class Draft:
    """The model under construction. Its constants join it at the end, if anything reads them.

    Attributes:
        graph: the float graph that it started as.
        derivable: each int8 weight that is its float weight rounded to nearest, with the name of
            that weight, and any factors that smoothing multiplied it by.
        tables: the int8 form of each embedding table that has one, by the float table's name.
    """

    def __init__(self, graph: FloatGraph) -> None:
        self.graph, self.model = graph, copy.deepcopy(graph.model)
        self.constants = dict(graph.constants)
        self.derivable: dict[CodeNames, tuple[str, NDArray[Any] | None]] = {}
        self.tables: dict[str, CodeNames] = {}
        outputs = (name for node in graph.nodes.values() for name in node.output)
        self._taken = {*graph.nodes, *graph.readers, *graph.constants, *outputs}

    def snapshot(self) -> Graph:
        _sort_nodes(self.model)
        return Graph(copy.deepcopy(self.model), dict(self.constants), self.graph.title)

    @property
    def nodes(self) -> dict[str, NodeProto]:
        return {node.name: node for node in self.model.graph.node}

    def new_name(self, like: str) -> str:
        return unused_name(like, self._taken)

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return the name of its output. The nodes are sorted at the end."""
        name = self.new_name(f"{inputs[0]}_{op_type}")
        self.model.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_node_for(self, output: str, op_type: str, *inputs: str, **attributes: Any) -> None:
        """Add a node that makes a tensor which others already read."""
        name = self.new_name(f"{output}_{op_type}")
        node = helper.make_node(op_type, inputs, [output], name, **attributes)
        self.model.graph.node.append(node)

    def add_constant(self, like: str, values: NDArray[Any]) -> str:
        self.constants[name := self.new_name(like)] = values
        return name

    def declare_float(self, tensors: Iterable[str]) -> None:
        """The quantizer passes over a tensor whose type shape inference didn't reach."""
        graph = self.model.graph
        declared = {value.name: value for value in [*graph.value_info, *graph.input, *graph.output]}
        for tensor in dict.fromkeys(tensors):
            value = declared[tensor] if tensor in declared else graph.value_info.add(name=tensor)
            value.type.tensor_type.elem_type = TensorProto.FLOAT

    def expanded(self, codes: CodeNames, rank: int) -> str:
        """Add nodes that turn `codes` into floats. onnxruntime runs them once, on loading."""
        shape = np.array([-1 if axis == codes.axis else 1 for axis in range(rank)], np.int64)
        scale = self.add_node("Reshape", codes.scale, self.add_constant("scale_shape", shape))
        return self.add_node(
            "Mul", self.add_node("Cast", codes.values, to=TensorProto.FLOAT), scale
        )

    def as_matmul(self, node: NodeProto) -> NodeProto:
        """Split a Gemm into a MatMul of its name and its bias. The caller replaces the weight."""
        if node.op_type != "Gemm":
            return node
        x, weight, *bias = filter(None, node.input)
        if file.attribute(node, "transA", 0):
            x = self.add_node("Transpose", x)
        node.op_type, node.input[:] = "MatMul", [x, weight]
        node.ClearField("attribute")
        if bias:
            result, node.output[0] = node.output[0], self.new_name(f"{node.name}_product")
            self.add_node_for(result, "Add", node.output[0], *bias)
        return node

    def rewrite(self, node: NodeProto, op_type: str, *inputs: str, **attributes: Any) -> None:
        """Make `node` another operator, with the same name and output."""
        node.CopyFrom(helper.make_node(op_type, inputs, node.output, node.name, **attributes))

    @contextlib.contextmanager
    def in_onnxruntime(self) -> Iterator[None]:
        """Surround a call of onnxruntime's quantizer."""
        # It logs to the root logger, which would configure itself if it had no handler.
        logging.root.addHandler(handler := logging.NullHandler())
        try:
            with explaining(f"onnxruntime can't quantize {self.graph.title}"):
                _sort_nodes(self.model)
                yield
        finally:
            logging.root.removeHandler(handler)

    def finished(self) -> ModelProto:
        self._share_tied_weights()
        for name, values in self.read_constants().items():
            narrow = _as_float16(values) if self.graph.was_float16 else None
            if narrow is None:
                tensor = numpy_helper.from_array(values, name)
            else:
                tensor = numpy_helper.from_array(narrow, self.new_name(f"{name}_float16"))
                self.add_node_for(name, "Cast", tensor.name, to=TensorProto.FLOAT)
            self.model.graph.initializer.append(tensor)
        _sort_nodes(self.model)
        return self.model

    def read_constants(self) -> Constants:
        graph = self.model.graph
        read = {name for node in graph.node for name in file.reads(node)}
        read.update(value.name for value in graph.output)
        return {name: values for name, values in self.constants.items() if name in read}

    def _share_tied_weights(self) -> None:
        """Derive a weight from another tensor of the file, if one has its values.

        That is so for an embedding table that is also the output layer. onnxruntime transposes
        and quantizes the table once, when it loads the model.
        """
        graph, stored = self.graph, self.read_constants()
        in_float = {graph.original(name) for name in stored}
        for codes, (weight, factors) in self.derivable.items():
            op_type, source = graph.copies.get(weight, ("Identity", weight))
            if source in self.tables:
                source = self.expanded(self.tables[source], rank=2)
            elif source not in in_float:
                continue
            source = self.add_node(op_type, source)
            if factors is not None:
                source = self.add_node("Mul", source, self.add_constant("factors", factors))
            inputs = source, codes.scale, codes.zero_point
            self.add_node_for(codes.values, "QuantizeLinear", *inputs, axis=codes.axis)
            del self.constants[codes.values]
        stored = self.read_constants()
        for name, (op_type, source) in graph.copies.items():
            if name in stored and source in stored:
                self.add_node_for(name, op_type, source)
                del self.constants[name]


def _as_float16(values: NDArray[Any]) -> NDArray[np.float16] | None:
    """A float matrix in float16, if that is exact."""
    if values.dtype != np.float32 or values.ndim < 2:
        return None
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float16)
    return narrow if np.array_equal(values, narrow) else None


def _sort_nodes(model: ModelProto) -> None:
    """Put each node after those that it reads. onnxruntime's sort misses what subgraphs read."""
    graph = model.graph
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    before = {
        index: [makers[name] for name in file.reads(node) if name in makers]
        for index, node in enumerate(graph.node)
    }
    nodes = [graph.node[index] for index in graphlib.TopologicalSorter(before).static_order()]
    graph.ClearField("node")
    graph.node.extend(nodes)

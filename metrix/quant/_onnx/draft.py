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
from metrix.quant._onnx.graph import FloatGraph, unused_name


class CodeNames(NamedTuple):
    """The names of an int8 weight and of its scales and zero points, which lie along `axis`."""

    values: str
    scale: str
    zero_point: str
    axis: int


class Draft:
    """The model under construction.

    Attributes:
        graph: the float graph that it started as.
        codes: each int8 weight of a product, with the float values that it stands for.
        tables: the int8 form of each embedding table that has one, by the float table's name.
    """

    def __init__(self, graph: FloatGraph) -> None:
        self.graph, self.model = graph, copy.deepcopy(graph.model)
        self.codes: dict[CodeNames, TensorProto] = {}
        self.tables: dict[str, CodeNames] = {}
        outputs = (name for node in graph.nodes.values() for name in node.output)
        self._taken = {*graph.nodes, *graph.readers, *graph.constants, *outputs}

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

    def add_constant(self, like: str, values: NDArray[Any]) -> str:
        name = self.new_name(like)
        self.model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def declare_float(self, tensors: Iterable[str]) -> None:
        """The quantizers pass over a tensor whose type shape inference didn't reach."""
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

    def as_matmul(self, name: str) -> NodeProto:
        """The linear layer `name`, with a Gemm split into a MatMul of that name and its bias."""
        node = self.nodes[name]
        if node.op_type != "Gemm":
            return node
        x, weight, *bias = filter(None, node.input)
        if file.attribute(node, "transA", 0):
            x = self.add_node("Transpose", x)
        if file.attribute(node, "transB", 0):
            values = numpy_helper.to_array(self.graph.constants[weight])
            weight = self.add_constant(f"{weight}_transposed", values.T)
        node.op_type, node.input[:] = "MatMul", [x, weight]
        node.ClearField("attribute")
        if bias:
            result, node.output[0] = node.output[0], self.new_name(f"{name}_product")
            inputs = [node.output[0], *bias]
            self.model.graph.node.add(op_type="Add", input=inputs, output=[result])
        return node

    @contextlib.contextmanager
    def in_onnxruntime(self) -> Iterator[None]:
        """Surround a call of one of onnxruntime's quantizers, or its import."""
        # They log to the root logger, which would configure itself if it had no handler.
        logging.root.addHandler(handler := logging.NullHandler())
        try:
            with file.explaining(f"onnxruntime can't quantize {self.graph.title}"):
                _sort_nodes(self.model)
                yield
        finally:
            logging.root.removeHandler(handler)

    def finished(self) -> ModelProto:
        self._share_tied_weights()
        self.drop_unread_constants()
        if self.graph.was_float16:
            self._narrow_float_weights()
        _sort_nodes(self.model)
        return self.model

    def _share_tied_weights(self) -> None:
        """Derive a product's weight from another tensor of the file, if one has its values.

        That is so for an embedding table that is also the output layer. onnxruntime transposes
        and quantizes the table once, when it loads the model.
        """
        graph = self.model.graph
        read = _read_names(self.model) | self.tables.keys()
        stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name in read}
        products = (node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul"))
        weights: list[tuple[str, TensorProto, CodeNames | None]] = [
            *((codes.values, weight, codes) for codes, weight in self.codes.items()),
            *((it.input[1], stored[it.input[1]], None) for it in products if it.input[1] in stored),
        ]
        for name, weight, codes in weights:
            twin = _find_twin(weight, [each for each in stored.values() if each.name != name])
            if name not in stored or name in self.tables or twin is None:
                continue
            op_type, source = twin
            if codes and source in self.tables:
                source = self.expanded(self.tables[source], rank=2)
            inputs = [self.add_node(op_type, source)]
            if codes:
                inputs += [codes.scale, codes.zero_point]
                graph.node.append(
                    helper.make_node("QuantizeLinear", inputs, [name], axis=codes.axis)
                )
            else:
                graph.node.append(helper.make_node("Identity", inputs, [name]))
            graph.initializer.remove(stored.pop(name))

    def drop_unread_constants(self) -> None:
        read, constants = _read_names(self.model), self.model.graph.initializer
        for index in reversed(range(len(constants))):
            if constants[index].name not in read:
                del constants[index]

    def _narrow_float_weights(self) -> None:
        """Store the float matrices of a float16 model in float16 again, where that is exact."""
        graph = self.model.graph
        fed = {value.name for value in graph.input}
        for tensor in graph.initializer:
            if tensor.data_type != TensorProto.FLOAT or len(tensor.dims) < 2 or tensor.name in fed:
                continue
            values = numpy_helper.to_array(tensor)
            with np.errstate(over="ignore"):
                narrow = values.astype(np.float16)
            if np.array_equal(values, narrow):
                name = self.new_name(f"{tensor.name}_float16")
                graph.node.append(
                    helper.make_node("Cast", [name], [tensor.name], to=TensorProto.FLOAT)
                )
                tensor.CopyFrom(numpy_helper.from_array(narrow, name))


def _read_names(model: ModelProto) -> set[str]:
    edges = (value.name for value in (*model.graph.input, *model.graph.output))
    return {*edges, *(name for node in model.graph.node for name in file.reads(node))}


def _find_twin(weight: TensorProto, others: list[TensorProto]) -> tuple[str, str] | None:
    """The operator that makes `weight` out of one of the `others`, and the name of that one."""
    for other in others:
        if other.data_type == weight.data_type and sorted(other.dims) == sorted(weight.dims):
            wanted, values = numpy_helper.to_array(weight), numpy_helper.to_array(other)
            for op_type, made in (("Identity", values), ("Transpose", values.T)):
                if np.array_equal(made[:1], wanted[:1]) and np.array_equal(made, wanted):
                    return op_type, other.name
    return None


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

"""Decides which nodes of a graph run on 8-bit values, and where each tensor's range comes from.

onnxruntime's int8 matrix product can give floats, but its int8 convolution gives 8 bits. So the
additions and poolings between convolutions run in 8 bits too, and need ranges of their own.
"""

import math
from collections.abc import Collection

from onnx import NodeProto

from metrix.quant._layers import Range, Ranges
from metrix.quant._onnx.graph import Graph

# These only move or pick values, so their input can share the range of their output.
_RANGE_PRESERVING = {"Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# These round their result again, so they run in 8 bits only on the way to another int8 layer.
_ARITHMETIC = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"}


class Region:
    """The `layers` of `graph`, and the nodes between them that can stay in 8 bits.

    With `inputs_only`, every layer gives floats, so there are no such nodes.
    """

    def __init__(self, graph: Graph, layers: Collection[str], *, inputs_only: bool = False) -> None:
        self._graph = graph
        self.layers = [node for name, node in graph.nodes.items() if name in layers]
        self.nodes = (
            {it.name: it for it in self.layers} if inputs_only else self._select_nodes(layers)
        )
        self.outputs_in_8_bits = [
            node.output[0]
            for node in self.nodes.values()
            if _gives_8_bits(node) and not inputs_only
        ]

    def sources(self) -> dict[str, str]:
        """The tensors, besides the layers' inputs, that need a range: by their key in `Ranges`."""
        return {_key(source): source for source in map(self._source, self.outputs_in_8_bits)}

    def tensor_ranges(self, ranges: Ranges) -> dict[str, Range]:
        """The range of each 8-bit tensor."""
        found: dict[str, Range] = {}
        for layer in self.layers:
            low, high = self._range(ranges, layer.name)
            other = found.get(layer.input[0], (low, high))
            found[layer.input[0]] = min(low, other[0]), max(high, other[1])
        for key, source in self.sources().items():
            found[source] = found.get(source) or self._range(ranges, key)
        # The quantizer removes a ReLU or a Clip, so the range must do the clipping.
        for node in self.nodes.values():
            if (ceiling := self._ceiling(node)) is not None:
                source = self._source(node.output[0])
                found[source] = 0.0, min(max(found[source][1], 0.0), ceiling)
        return found | {tensor: found[self._source(tensor)] for tensor in self.outputs_in_8_bits}

    def _range(self, ranges: Ranges, key: str) -> Range:
        if (found := ranges.get(key)) is None:
            raise ValueError(
                f"{self._graph.title} has no range for {key!r}, whose scheme needs a fixed "
                "one; pass stats from collect_statistics(model, batches)"
            )
        return found

    def _select_nodes(self, layers: Collection[str]) -> dict[str, NodeProto]:
        """Follow 8-bit values forwards, then drop the arithmetic that leads to no int8 layer."""
        fed = {layer.input[0] for layer in self.layers if layer.op_type == "Conv"}
        made: set[str] = set()
        nodes = {}
        for name, node in self._graph.nodes.items():
            reads = set(data_inputs(node))
            can_follow = self._keeps_range(node) or (
                node.op_type in _ARITHMETIC and not node.domain
            )
            if name in layers or (can_follow and reads & made and reads - made <= fed):
                nodes[name] = node
                made.update(node.output[: _gives_8_bits(node)])
        needed = set(layers)
        for name, node in reversed(nodes.items()):
            if needed.intersection(self._graph.readers[node.output[0]]):
                needed.add(name)
        made.clear()
        for name, node in list(nodes.items()):
            if name in needed or (self._keeps_range(node) and node.input[0] in made):
                made.update(node.output[: _gives_8_bits(node)])
            else:
                del nodes[name]
        return nodes

    def _keeps_range(self, node: NodeProto) -> bool:
        if node.domain or len(node.output) > 1:
            return False
        if self._ceiling(node) is not None:
            return len(self._graph.readers[node.input[0]]) == 1
        return node.op_type in _RANGE_PRESERVING

    def _ceiling(self, node: NodeProto) -> float | None:
        """The greatest output of a node that clips at zero from below; None for other nodes."""
        if node.op_type == "Relu":
            return math.inf
        if node.op_type != "Clip":
            return None
        low, high = [*node.input[1:], "", ""][:2]
        floor = self._graph.constants.get(low)
        ceiling = self._graph.constants.get(high) if high else math.inf
        if floor is None or floor != 0 or ceiling is None:
            return None
        return ceiling if isinstance(ceiling, float) else float(ceiling.item())

    def _source(self, tensor: str) -> str:
        """The tensor whose range `tensor` takes: the last of the ReLUs and poolings after it."""
        while len(readers := self._graph.readers[tensor]) == 1:
            node = self.nodes.get(readers[0] or "")
            if node is None or not self._keeps_range(node):
                break
            tensor = node.output[0]
        return tensor


def data_inputs(node: NodeProto) -> list[str]:
    """The inputs that are activations, and not weights, shapes or bounds."""
    return list(node.input if node.op_type in _ARITHMETIC else node.input[:1])


def _gives_8_bits(node: NodeProto) -> bool:
    return node.op_type not in ("Gemm", "MatMul")


def _key(tensor: str) -> str:
    return f"tensor:{tensor}"

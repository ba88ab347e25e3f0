"""Which schemes an ONNX model can be quantized with, and which quantizer writes each."""

import dataclasses
from collections.abc import Callable, Iterable

from onnx import ModelProto

from metrix.quant._kernels.formats import INT8
from metrix.quant._layers import Layer, Ranges
from metrix.quant._onnx import dynamic, qdq, weight_only
from metrix.quant._onnx.draft import Draft
from metrix.quant._onnx.graph import FloatGraph, channel_axis
from metrix.quant._onnx.weights import GraphWeights, coding
from metrix.quant._scheme import Scheme

_FORMATS = ("int8", "int4", "uint4")
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_NEEDS_RANGE = "a convolution's input needs a calibrated range"
_NO_BLOCKS = "onnxruntime has no convolution with weights in blocks"


def check(scheme: Scheme, graph: Callable[[], FloatGraph]) -> None:
    """Raise unless onnxruntime can run every layer's scheme. Only exceptions need the `graph`."""
    faults = [_fault(scheme)]
    if scheme.exceptions:
        possible = [it for it in layers(graph(), scheme) if not it.obstacle]
        own = {it.name: _as_it_applies(it, scheme) for it in possible}
        faults += [f"for {name!r}, {fault}" for name, it in own.items() if (fault := _fault(it))]
        if len({it.symmetric for it in own.values() if it.activations and not it.dynamic}) > 1:
            faults.append("its fixed ranges must all be symmetric, or none of them")
    if fault := next(filter(None, faults), None):
        raise ValueError(f"an ONNX model can't be quantized that way: {fault}")


def _as_it_applies(layer: Layer, scheme: Scheme) -> Scheme:
    """A layer's scheme, without what concerns only layers of other kinds."""
    own, (format, block_size) = scheme.for_layer(layer.name), coding(layer, scheme)
    if layer.kind == "embedding":
        return Scheme(format, None, block_size=block_size)
    return dataclasses.replace(own, weights=format, embeddings=None, block_size=block_size)


def _fault(scheme: Scheme) -> str | None:
    formats = {each.name for each in (scheme.weights, scheme.embeddings) if each}
    if others := sorted(formats - set(_FORMATS)):
        return f"its weights can be {', '.join(_FORMATS)}, but not {others[0]}"
    if scheme.activations not in (INT8, None):
        return f"its activations can be int8 or stay in float, but not {scheme.activations}"
    if formats != {"int8"} or scheme.block_size is not None:
        if scheme.activations is not None:
            return (
                "onnxruntime runs 4-bit weights and blocks only on float inputs; add "
                "activations=None"
            )
        if scheme.block_size not in _BLOCK_SIZES:
            sizes = ", ".join(map(str, _BLOCK_SIZES))
            return f"its weights need blocks of one of {sizes}, such as block_size=32"
    if scheme.symmetric and scheme.dynamic:
        return (
            "onnxruntime's dynamic ranges are never symmetric; calibrate the model, or leave out "
            "symmetric=True"
        )
    return None


def layers(graph: FloatGraph, scheme: Scheme) -> tuple[Layer, ...]:
    """The layers that `scheme` has a format for, with what keeps any of them in float."""

    def with_obstacle(layer: Layer) -> Layer:
        own = scheme.for_layer(layer.name)
        if layer.kind != "conv" or layer.obstacle:
            return layer
        if own.activations and own.dynamic:
            return dataclasses.replace(layer, obstacle=_NEEDS_RANGE)
        return dataclasses.replace(layer, obstacle=_NO_BLOCKS) if own.block_size else layer

    tables = (it for it in graph.tables if scheme.for_layer(it.name).embeddings)
    return graph.in_order([*map(with_obstacle, graph.layers), *tables])


def quantize(weights: GraphWeights, ranges: Ranges) -> ModelProto:
    """A copy of the graph's model in which the layers in `ranges` are quantized, and no others."""
    graph, scheme, draft = weights.graph, weights.scheme, Draft(weights.graph)
    chosen = [it for it in layers(graph, scheme) if it.name in ranges and not it.obstacle]
    own = {it.name: scheme.for_layer(it.name) for it in chosen if it.kind != "embedding"}
    _smooth_inputs(draft, weights, own)
    if fixed := [name for name, it in own.items() if it.activations and not it.dynamic]:
        qdq.quantize(draft, weights, fixed, ranges, symmetric=own[fixed[0]].symmetric)
    dynamic.quantize(
        draft, weights, [name for name, it in own.items() if it.activations and it.dynamic]
    )
    stored = [it for it in chosen if it.name not in own or not own[it.name].activations]
    weight_only.store(draft, weights, stored)
    return draft.finished()


def _smooth_inputs(draft: Draft, weights: GraphWeights, names: Iterable[str]) -> None:
    """Divide these layers' inputs by their factors. `weights` multiplies their weights by them."""
    nodes, made = draft.nodes, {}
    for node in (nodes[name] for name in names):
        if (factors := weights.factors(node.name)) is None:
            continue
        rank = draft.constants[node.input[1]].ndim
        later_axes = 0 if channel_axis(node) < 0 else rank - 1 - channel_axis(node)
        if (use := (node.input[0], later_axes, factors.tobytes())) not in made:
            inverse = draft.add_constant("smoothing", 1 / factors.reshape(-1, *[1] * later_axes))
            made[use] = draft.add_node("Mul", node.input[0], inverse)
        node.input[0] = made[use]

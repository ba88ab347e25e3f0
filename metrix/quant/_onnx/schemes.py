"""Which schemes an ONNX model can be quantized with, and which quantizer writes each."""

import dataclasses
import json

from onnx import ModelProto

from metrix.quant._kernels.formats import INT8, Format
from metrix.quant._layers import RANGES_KEY, Layer, Ranges
from metrix.quant._onnx import dynamic, qdq, weight_only
from metrix.quant._onnx.draft import Draft
from metrix.quant._onnx.graph import FloatGraph
from metrix.quant._scheme import Scheme

_FORMATS = ("int8", "int4", "uint4")
_BLOCK_SIZES = (16, 32, 64, 128, 256)


def check(scheme: Scheme) -> None:
    """Raise unless onnxruntime can both write and run a model of this scheme."""
    if fault := _fault(scheme):
        raise ValueError(f"an ONNX model can't be quantized that way: {fault}")


def _fault(scheme: Scheme) -> str | None:
    formats = {each.name for each in (scheme.weights, scheme.embeddings) if each}
    if others := sorted(formats - set(_FORMATS)):
        return f"its weights can be {', '.join(_FORMATS)}, but not {others[0]}"
    if scheme.activations not in (INT8, None):
        return f"its activations can be int8 or stay in float, but not {scheme.activations}"
    if scheme.smooth is not None or scheme.rounding != "nearest":
        return "SmoothQuant and GPTQ rounding are only for JAX models"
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
    obstacle = None
    if scheme.dynamic:
        obstacle = "a convolution's input needs a calibrated range"
    elif scheme.block_size is not None:
        obstacle = "onnxruntime has no convolution with weights in blocks"
    products = (
        dataclasses.replace(it, obstacle=it.obstacle or obstacle) if it.kind == "conv" else it
        for it in graph.layers
    )
    return graph.in_order([*products, *(graph.tables if scheme.embeddings else ())])


def quantize(graph: FloatGraph, scheme: Scheme, ranges: Ranges) -> ModelProto:
    """A copy of the graph's model in which the layers in `ranges` are quantized, and no others."""
    draft = Draft(graph)
    if products := [layer.name for layer in graph.layers if layer.name in ranges]:
        if scheme.activations is None:
            _store(draft, products, scheme.weights, scheme)
        elif scheme.dynamic:
            dynamic.quantize(draft, products)
        else:
            qdq.quantize(draft, products, ranges, symmetric=scheme.symmetric)
            # A report finds each layer's error by quantizing it alone with these ranges. It does
            # that asymmetrically, so a symmetric model's file leaves them out.
            if not scheme.symmetric:
                pairs = {name: list(map(float, pair)) for name, pair in ranges.items() if pair}
                draft.model.metadata_props.add(key=RANGES_KEY, value=json.dumps(pairs))
    if scheme.embeddings and (tables := [it.name for it in graph.tables if it.name in ranges]):
        if scheme.embeddings == INT8:
            weight_only.store_tables_by_row(draft, tables)
        else:
            _store(draft, tables, scheme.embeddings, scheme)
    return draft.finished()


def _store(draft: Draft, names: list[str], form: Format, scheme: Scheme) -> None:
    if scheme.block_size is None:
        weight_only.store_by_channel(draft, names)
    else:
        weight_only.store_in_blocks(draft, names, form, scheme.block_size)

"""Stores weights and embedding tables in few bits, while the layers' inputs stay in float."""

from collections.abc import Collection

import numpy as np
from onnx import TensorProto, numpy_helper

from metrix._models.onnx import file
from metrix._util.extras import require
from metrix.quant._kernels.formats import INT8, Format
from metrix.quant._onnx.draft import CodeNames, Draft
from metrix.quant._onnx.graph import output_axis

_IR_VERSION = 10  # The 4-bit types came with this version of the format.


def store_by_channel(draft: Draft, layers: Collection[str]) -> None:
    """Store these layers' weights in int8, with a scale for each output channel."""
    nodes, expanded = draft.nodes, {}
    for node in (nodes[name] for name in layers):
        if (use := (node.input[1], output_axis(node))) not in expanded:
            weight = draft.graph.constants[node.input[1]]
            codes = _add_codes(draft, weight, output_axis(node))
            draft.codes[codes], expanded[use] = weight, draft.expanded(codes, len(weight.dims))
        node.input[1] = expanded[use]


def store_tables_by_row(draft: Draft, layers: Collection[str]) -> None:
    """Store these look-ups' tables in int8, and turn only the rows that are read into floats.

    onnxruntime's own quantizers give a whole table one scale, which its largest row sets.
    """
    nodes = draft.nodes
    for node in (nodes[name] for name in layers):
        table, ids = node.input
        if table not in draft.tables:
            draft.tables[table] = _add_codes(draft, draft.graph.constants[table], 0)
        codes, last_axis = draft.tables[table], draft.add_constant("axis", np.array([-1], np.int64))
        rows = draft.add_node(
            "Cast", draft.add_node("Gather", codes.values, ids), to=TensorProto.FLOAT
        )
        scales = draft.add_node("Unsqueeze", draft.add_node("Gather", codes.scale, ids), last_axis)
        node.op_type, node.input[:] = "Mul", [rows, scales]
        node.ClearField("attribute")


def store_in_blocks(draft: Draft, layers: Collection[str], form: Format, block_size: int) -> None:
    """Have onnxruntime pack these layers' weights, for its MatMulNBits and GatherBlockQuantized."""
    op_types = {draft.as_matmul(name).op_type for name in layers}
    opsets = {each.domain: each.version for each in draft.model.opset_import}
    with draft.in_onnxruntime():
        module = require("onnxruntime.quantization.matmul_nbits_quantizer", extra="onnx")
        config = module.DefaultWeightOnlyQuantConfig(
            block_size, form.is_signed, op_types_to_quantize=tuple(op_types), bits=form.bits
        )
        others = {node.name for node in file.nodes(draft.model)} - set(layers)
        module.MatMulNBitsQuantizer(
            draft.model, algo_config=config, nodes_to_exclude=others
        ).process()
    # The quantizer raises the operator set without converting the nodes, so that is undone.
    for each in draft.model.opset_import:
        each.version = opsets.get(each.domain, each.version)
    draft.model.ir_version = max(draft.model.ir_version, _IR_VERSION)
    # It also packs a weight again for each layer that reads it, under the same name.
    constants, seen = draft.model.graph.initializer, set()
    for index in reversed(range(len(constants))):
        if (name := constants[index].name) in seen:
            del constants[index]
        seen.add(name)


def _add_codes(draft: Draft, weight: TensorProto, axis: int) -> CodeNames:
    values = numpy_helper.to_array(weight)
    others = tuple(each for each in range(values.ndim) if each != axis)
    largest = np.abs(values).max(axis=others, keepdims=True)
    scale = np.maximum(largest / np.float32(INT8.limits[1]), np.finfo(np.float32).tiny)
    return CodeNames(
        draft.add_constant(f"{weight.name}_int8", INT8.pack(INT8.round(values / scale))),
        draft.add_constant(f"{weight.name}_scales", scale.ravel()),
        draft.add_constant(f"{weight.name}_zeros", np.zeros(scale.size, np.int8)),
        axis,
    )

"""Stores weights and embedding tables in few bits, while the layers' inputs stay in float."""

import collections
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from onnx import NodeProto, TensorProto

from metrix._util.typing import HostArray
from metrix.quant._kernels.packed import PackedWeight
from metrix.quant._layers import Layer
from metrix.quant._onnx.draft import Draft
from metrix.quant._onnx.graph import output_axis
from metrix.quant._onnx.weights import GraphWeights, coding

_DOMAIN = "com.microsoft"


def store(draft: Draft, weights: GraphWeights, layers: Sequence[Layer]) -> None:
    """Store each weight once for all the layers that code it alike, a tied table among them."""
    groups, nodes = collections.defaultdict[Hashable, list[Layer]](list), draft.nodes
    tied: dict[Hashable, Hashable] = {}
    for layer in sorted(layers, key=lambda it: it.kind == "embedding"):
        alike = draft.graph.weight_key(layer.name), coding(layer, weights.scheme)
        key = alike, weights.key(layer.name)
        # A table takes the codes of its product, however those were smoothed and rounded.
        first = tied.setdefault(alike, key)
        groups[first if layer.kind == "embedding" else key].append(layer)
    for group in groups.values():
        name, (format, block_size) = group[0].name, coding(group[0], weights.scheme)
        packed = weights.for_float_inputs(name, format, block_size)
        readers = [nodes[layer.name] for layer in group]
        look_ups = [node for node in readers if node.op_type == "Gather"]
        if block_size is None:
            _store_by_channel(draft, weights, readers, packed)
        elif format.bits == 8:
            _store_int8_blocks(draft, readers, packed)
        else:
            _store_4_bit_blocks(draft, readers, packed, block_size)
        if (factors := weights.factors(name)) is not None:
            for node in look_ups:
                rows = draft.new_name(f"{node.name}_smoothed")
                inverse = draft.add_constant("smoothing", 1 / factors)
                draft.add_node_for(node.output[0], "Mul", rows, inverse)
                node.output[0] = rows


def _store_by_channel(
    draft: Draft, weights: GraphWeights, readers: list[NodeProto], packed: PackedWeight
) -> None:
    """Products get floats again on loading, and look-ups turn only the rows that they read."""
    # Look-ups come last, and need the codes in the table's own shape.
    owner, is_smoothed = readers[-1], weights.factors(readers[0].name) is not None
    codes = weights.store(draft, owner.name, packed)
    if owner.op_type == "Gather" and not is_smoothed:
        draft.tables[owner.input[0]] = codes
    floats = None
    for node in readers:
        if node.op_type == "Gather":
            ids, last_axis = node.input[1], draft.add_constant("axis", np.array([-1], np.int64))
            rows = draft.add_node("Gather", codes.values, ids)
            scales = draft.add_node(
                "Unsqueeze", draft.add_node("Gather", codes.scale, ids), last_axis
            )
            draft.rewrite(node, "Mul", draft.add_node("Cast", rows, to=TensorProto.FLOAT), scales)
        else:
            floats = floats or draft.expanded(codes, draft.constants[codes.values].ndim)
            is_turned = output_axis(node) != codes.axis
            node.input[1] = draft.add_node("Transpose", floats) if is_turned else floats


def _store_int8_blocks(draft: Draft, products: list[NodeProto], packed: PackedWeight) -> None:
    """These become floats on loading too, since MatMulNBits is slower than float with 8 bits."""
    like, blocks = products[0].input[1], np.arange(packed.shape[1]) // packed.block_size
    codes = draft.add_constant(f"{like}_int8", np.asarray(packed.codes[0]))
    scales = draft.add_constant(f"{like}_scales", np.asarray(packed.scale[0]))
    by_term = draft.add_node(
        "Gather", scales, draft.add_constant("blocks", blocks.astype(np.int32))
    )
    floats = draft.add_node("Mul", draft.add_node("Cast", codes, to=TensorProto.FLOAT), by_term)
    for node in products:
        draft.as_matmul(node).input[1] = floats


def _store_4_bit_blocks(
    draft: Draft, readers: list[NodeProto], packed: PackedWeight, block_size: int
) -> None:
    """Write onnxruntime's MatMulNBits and GatherBlockQuantized, which read the same bytes."""
    format, (_, terms, channels), like = packed.format, packed.shape, readers[0].name

    def by_channel(codes: HostArray, multiple: int) -> HostArray:
        padded = np.pad(codes[0].T, [(0, 0), (0, -codes.shape[1] % multiple)])
        return format.pack(padded).reshape(channels, -1)

    # The operators take unsigned codes, whose zero point is 8 unless they are given others.
    codes = format.unpack(np.asarray(packed.codes), packed.shape) + np.int8(8 * format.is_signed)
    blocks = by_channel(codes, block_size).reshape(channels, -1, block_size // 2)
    values = draft.add_constant(f"{like}_{format}", blocks)
    grid = [_add_scales(draft, f"{like}_scales", np.asarray(packed.scale[0]).T)]
    if packed.zero_point is not None:
        zero_points = format.unpack(np.asarray(packed.zero_point), packed.scale.shape)
        grid.append(draft.add_constant(f"{like}_zeros", by_channel(zero_points, 2)))
    if all(each.domain != _DOMAIN for each in draft.model.opset_import):
        draft.model.opset_import.add(domain=_DOMAIN, version=1)
    options = {"domain": _DOMAIN, "bits": format.bits, "block_size": block_size}
    for node in readers:
        if node.op_type != "Gather":
            x = draft.as_matmul(node).input[0]
            draft.rewrite(node, "MatMulNBits", x, values, *grid, K=terms, N=channels, **options)
            continue
        table = draft.add_node(
            "Reshape", values, draft.add_constant("shape", np.array([0, -1], np.int64))
        )
        rows = draft.add_node("GatherBlockQuantized", table, node.input[1], *grid, **options)
        # The slice drops the padding of a short last block.
        bounds = (draft.add_constant("bound", np.array([it], np.int64)) for it in (0, terms, -1))
        draft.rewrite(node, "Slice", rows, *bounds)


def _add_scales(draft: Draft, like: str, scales: HostArray) -> str:
    """Scales that are exact in bfloat16, as GPTQ's are, are stored so and widened on loading."""
    if not np.array_equal(narrow := scales.astype(jnp.bfloat16), scales):
        return draft.add_constant(like, scales)
    return draft.add_node("Cast", draft.add_constant(like, narrow), to=TensorProto.FLOAT)

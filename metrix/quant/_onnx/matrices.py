"""Every layer as a product of rows and matrices, which is the form that `Weight` describes."""

import math
from collections.abc import Hashable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from metrix._models import Mask
from metrix._models.onnx.file import attribute
from metrix._util.typing import HostArray
from metrix.quant._calibration.activations import fitted
from metrix.quant._onnx.graph import FloatGraph, channel_axis, output_axis


def as_matrices(graph: FloatGraph, layer: str) -> tuple[HostArray, HostArray]:
    """A layer's weight as `(groups, terms, channels)`, and the input channel of each term."""
    node, weight = graph.nodes[layer], graph.constants[graph.weight_name(layer)]
    by_channel, groups = weight.swapaxes(0, output_axis(node)), attribute(node, "group", 1)
    channels = np.arange(groups * by_channel.shape[1]).reshape(groups, -1)
    term_channels = channels.repeat(math.prod(weight.shape[2:]), axis=1)
    return by_channel.reshape(groups, len(by_channel) // groups, -1).mT, term_channels


def as_weight(graph: FloatGraph, layer: str, matrices: HostArray) -> HostArray:
    """Matrices in the shape of the layer's own weight."""
    if output_axis(graph.nodes[layer]):
        return np.asarray(matrices[0])
    return matrices.mT.reshape(graph.constants[graph.weight_name(layer)].shape)


def rows_key(graph: FloatGraph, layer: str) -> Hashable:
    """What layers have in common if their matrices multiply the same rows."""
    node = graph.nodes[layer]
    if node.op_type != "Conv":
        return node.input[0], channel_axis(node) == 0
    options = tuple(each.SerializeToString() for each in node.attribute)
    return node.input[0], graph.constants[node.input[1]].shape[1:], options


def as_rows(
    graph: FloatGraph,
    layer: str,
    x: HostArray,
    mask: Mask,
    sample: tuple[np.random.Generator, int] | None = None,
) -> HostArray:
    """An input with its channels last, as the `(groups, rows, terms)` that the matrices multiply.

    Values that are masked or not finite become zero, and rows of zeros are left out. `sample` asks
    for at most so many rows, at random.
    """
    node, keep = graph.nodes[layer], np.isfinite(x)
    if (kept := fitted(mask, x.shape[:-1])) is not None:
        keep &= np.asarray(kept)[..., None]
    x = windows = np.where(keep, x, 0)
    is_used = np.asarray(x.any(axis=-1))
    if node.op_type == "Conv":
        windows = _windows(graph, layer, x)
        reached = _windows(graph, layer, is_used[..., None])
        is_used = np.asarray(reached.any(axis=tuple(range(1 - x.ndim, 0))))
    places = np.flatnonzero(is_used)
    if sample:
        places = sample[0].choice(places, min(sample[1], len(places)), replace=False)
    groups, terms = attribute(node, "group", 1), math.prod(windows.shape[is_used.ndim :])
    rows: HostArray = windows[np.unravel_index(places, is_used.shape)]
    return rows.reshape(len(places), groups, terms // groups).swapaxes(0, 1)


def _windows(graph: FloatGraph, layer: str, x: HostArray) -> HostArray:
    """A view of what a convolution reads, shaped `(examples, *space, channels, *window)`."""
    node = graph.nodes[layer]
    window = np.array(graph.constants[node.input[1]].shape[2:])
    strides, dilations = (attribute(node, it, [1] * len(window)) for it in ("strides", "dilations"))
    reach = (window - 1) * dilations + 1
    pads = np.reshape(attribute(node, "pads", [0, 0] * len(window)), (2, -1))
    if (mode := attribute(node, "auto_pad", b"")).startswith(b"SAME"):
        total = np.maximum(reach - 1 - (np.array(x.shape[1:-1]) - 1) % strides, 0)
        before = (total + (mode == b"SAME_LOWER")) // 2
        pads = np.array([before, total - before])
    padded = np.pad(x, [(0, 0), *pads.T, (0, 0)])
    view = sliding_window_view(padded, tuple(reach), tuple(range(1, x.ndim - 1)))
    return view[tuple(slice(None, None, step) for step in (1, *strides, 1, *dilations))]

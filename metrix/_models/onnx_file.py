"""An ONNX file as a model. onnxruntime runs it on the CPU."""

import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metrix._models import onnx_proto, onnx_qdq, onnx_saturation
from metrix._models.activations import Activations
from metrix._models.base import Layer, Model, Ranges
from metrix._models.onnx_graph import FloatGraph
from metrix._models.onnx_region import Region
from metrix._models.onnx_session import Session, explaining
from metrix._util.files import PathLike
from metrix._util.messages import warn
from metrix.accumulators import Extremes, Histogram


class OnnxModel(Model):
    """Takes an array, a tuple of them in the graph's order, or a dict by input name.

    Gives a NumPy array, or a dict by name if the graph has several outputs. A quantized copy is
    held in `proto`, and keeps the `path` that it came from.
    """

    def __init__(self, path: PathLike, proto: Any = None) -> None:
        self._path, self._proto = Path(path).absolute(), proto
        self._title = str(path) if proto is None else f"the int8 copy of {self._path.name}"
        model = onnx_proto.read(Path(path), weights=False) if proto is None else proto
        self.inputs = onnx_proto.inputs(model, self._title)
        self._outputs = [value.name for value in model.graph.output]
        with explaining(f"{path} can't be read as an ONNX model"):
            self._weight_bytes = onnx_proto.weight_bytes(model)
            self._may_saturate = onnx_saturation.has_unsafe_weights(model)
            weights = [self._path.parent / name for name in onnx_proto.weight_files(model)]
        if missing := [file for file in weights if not file.exists()]:
            raise FileNotFoundError(f"{path} keeps its weights in {missing[0]}, which is missing")
        self.files = [self._path, *weights]
        self._ranges = onnx_proto.noted_ranges(model)

    def __repr__(self) -> str:
        return f"OnnxModel({self._title})"

    def __call__(self, inputs: Any) -> Any:
        if self._ranges is not None and any(map(_has_nan, jax.tree.leaves(inputs))):
            warn(f"{self._title} was given NaN, which int8 cannot hold; ignore those rows' answers")
        return self._answer(self._session.run(inputs, self._outputs))

    @property
    def ranges(self) -> Ranges | None:
        return self._ranges

    def layers(self, inputs: Any = None) -> tuple[Layer, ...]:
        return self._graph.layers

    def remarks(self, inputs: Any = None) -> tuple[str, ...]:
        narrow = "weights keep to 7 bits, since 8 would overflow in this processor's int8 kernels"
        return (*self._graph.remarks(), *[narrow] * onnx_saturation.kernels_saturate())

    def weight_bytes(self, inputs: Any = None) -> int:
        return self._weight_bytes

    def observe(self, inputs: Any, mask: Any = None) -> tuple[Any, dict[str, Activations]]:
        """As for any model, and under "tensor:" keys the other tensors that will need a range."""
        mask = None if mask is None else np.asarray(mask) != 0
        layers = {node.name: (node.input[0], _channel_axis(node)) for node in self._all.layers}
        others = {key: (tensor, 1) for key, tensor in self._all.sources().items()}
        answers: dict[str, list[Any]] = {name: [] for name in self._outputs}
        totals: dict[tuple[str, int], Activations] = {}
        for rows, feeds in self._observer.slices(inputs, self._outputs):
            results = self._observer.run(feeds, self._outputs)
            for name, parts in answers.items():
                parts.append(results[name])
                results[name] = parts[-1:]
            kept = mask[rows] if np.ndim(mask) else None
            watched = {*layers.values(), *others.values()}
            found = {key: _summarize(results[key[0]], key[1], kept) for key in watched}
            totals = {key: _merged(totals.get(key), each) for key, each in found.items()}
            del results  # Or two slices' tensors would be held at once.
        summaries = {name: totals[key] for name, key in layers.items()}
        summaries |= {name: _as_one_channel(totals[key]) for name, key in others.items()}
        return self._answer({name: _joined(parts) for name, parts in answers.items()}), summaries

    def quantized(self, ranges: Ranges) -> "OnnxModel":
        model = OnnxModel(self._path, onnx_qdq.quantize(self._graph, ranges))
        model.files = self.files
        return model

    def save(self, path: Any) -> None:
        target = Path(path)
        if target.exists() and any(file.exists() and target.samefile(file) for file in self.files):
            raise FileExistsError(f"{path} holds the float model; save under another name")
        onnx_proto.write(self._loaded(), target)

    def _answer(self, results: dict[str, Any]) -> Any:
        if len(self._outputs) == 1:
            return results[self._outputs[0]]
        return {name: results[name] for name in self._outputs}

    def _loaded(self) -> Any:
        return onnx_proto.read(self._path, weights=True) if self._proto is None else self._proto

    @functools.cached_property
    def _session(self) -> Session:
        if self._may_saturate and onnx_saturation.kernels_saturate():
            warnings.warn(
                f"{self._title} has 8-bit weights, which can overflow in onnxruntime on this "
                "processor, so it may do better on one with VNNI; to run it here, quantize it here",
                RuntimeWarning,
                stacklevel=2,
            )
        if self._proto is None:
            return Session(str(self._path), self.inputs, self._title)
        return onnx_proto.session(self._proto, self._title)

    @functools.cached_property
    def _graph(self) -> FloatGraph:
        return FloatGraph(self._loaded(), self._title)

    @functools.cached_property
    def _all(self) -> Region:
        """The region of every layer that can run in int8. It holds the region of any fewer."""
        return Region(self._graph, {each.name for each in self.layers() if not each.obstacle})

    @functools.cached_property
    def _observer(self) -> Session:
        """A session that also gives the tensors that need a range."""
        watched = [*(node.input[0] for node in self._all.layers), *self._all.sources().values()]
        outputs = self._graph.model.graph.output
        try:
            for tensor in dict.fromkeys(name for name in watched if name not in self._outputs):
                outputs.add(name=tensor)
            return onnx_proto.session(self._graph.model, self._title)
        finally:
            del outputs[len(self._outputs) :]


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _has_nan(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and bool((leaf != leaf).any())


def _channel_axis(layer: Any) -> int:
    if layer.op_type == "MatMul":
        return -1
    return 0 if onnx_proto.attribute(layer, "transA", 0) else 1


def _summarize(parts: list[Any], axis: int, mask: Any) -> Activations:
    parts = [np.atleast_2d(part.T if axis == 0 else part) for part in parts]
    if len({part.shape[1:] for part in parts}) > 1:  # The examples are not on the first axis.
        parts = [np.moveaxis(part, axis or 1, -1) for part in parts]
        parts, axis, mask = [part.reshape(-1, part.shape[-1]) for part in parts], 1, None
    x = _joined(parts)
    if mask is not None and x.ndim == 2 and mask.size == len(x):
        mask = mask.ravel()  # onnxruntime flattens the tokens that go into a product with a bias.
    return Activations.of(x, axis or 1, mask)


_add_histograms = jax.jit(Histogram.merge)


def _merged(total: Activations | None, summary: Activations) -> Activations:
    """Histograms share one shape, and so one program. Extremes are few, and merge on the host."""
    channels = jax.device_get(summary.channels)
    if total is None:
        return Activations(channels, summary.histogram)
    histogram = _add_histograms(total.histogram, summary.histogram)
    return Activations(total.channels.merge(channels), histogram)


def _as_one_channel(summary: Activations) -> Activations:
    """An inner tensor's second axis may differ from batch to batch."""
    low, high = summary.channels.low, summary.channels.high
    extremes = Extremes(low.min(keepdims=True), high.max(keepdims=True))
    return Activations(extremes, summary.histogram)

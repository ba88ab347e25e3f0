"""An ONNX file as a model, which onnxruntime runs."""

import copy
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from metrix._models.activations import Activations, Mask
from metrix._models.base import Inputs, Layer, Model, Outputs, Ranges
from metrix._models.onnx import file, saturation, schemes
from metrix._models.onnx.graph import FloatGraph
from metrix._models.onnx.region import Region
from metrix._models.onnx.session import CPU, Session, find_provider
from metrix._models.scheme import Scheme
from metrix._util.files import PathLike
from metrix._util.messages import warn
from metrix.accumulators import Extremes, Histogram


class OnnxModel(Model):
    """Takes an array, a tuple of them in the graph's order, or a dict by input name.

    It returns a NumPy array, or a dict by name if the graph has several outputs. A quantized copy
    is held in `proto`, and keeps the `path` that it came from.
    """

    provider: str

    def __init__(
        self, path: PathLike, provider: str = CPU, proto: ModelProto | None = None
    ) -> None:
        self._path, self.provider, self._proto = Path(path).absolute(), provider, proto
        self._title = str(path) if proto is None else f"the quantized copy of {self._path.name}"
        model = file.read(Path(path), weights=False) if proto is None else proto
        self.inputs = file.inputs(model, self._title)
        self._outputs = [value.name for value in model.graph.output]
        with file.explaining(f"{path} can't be read as an ONNX model"):
            self._weight_bytes = file.weight_bytes(model)
            weights = file.weight_files(model, self._path)
        if missing := [each for each in weights if not each.exists()]:
            raise FileNotFoundError(f"{path} keeps its weights in {missing[0]}, which is missing")
        with file.explaining(f"{path} can't be read as an ONNX model"):
            self._may_saturate = saturation.has_unsafe_weights(model, self._path)
        self.files = [self._path, *weights]
        self._ranges, self._scheme = file.noted_ranges(model), Scheme()
        self._rounds_inputs = any(
            node.op_type.endswith("QuantizeLinear") for node in model.graph.node
        )

    def __repr__(self) -> str:
        return f"OnnxModel({self._title})"

    def __call__(self, inputs: Inputs) -> Outputs:
        if self._rounds_inputs and any(map(_has_nan, jax.tree.leaves(inputs))):
            warn(f"{self._title} was given NaN, which int8 cannot hold; ignore those rows' answers")
        return self._answer(self._session.run(inputs, self._outputs))

    @property
    def ranges(self) -> Ranges | None:
        return self._ranges

    @property
    def notes(self) -> tuple[str, ...]:
        if not (self._may_saturate and self.provider == CPU and saturation.kernels_saturate()):
            return ()
        return (
            f"{self._title} has 8-bit weights, which can overflow in onnxruntime on this "
            "processor, so it may do better on one with VNNI; to run it here, quantize it here.",
        )

    def parameters(self, inputs: Inputs = None) -> tuple[Layer, ...]:
        return self._graph.parameters

    def layers(self, inputs: Inputs = None) -> tuple[Layer, ...]:
        return schemes.layers(self._graph, self._scheme)

    def remarks(self, inputs: Inputs = None) -> tuple[str, ...]:
        narrow = "weights keep to 7 bits, since 8 would overflow in this processor's int8 kernels"
        is_narrow = self._scheme.activations is not None and saturation.kernels_saturate()
        return (*self._graph.remarks(), *[narrow] * is_narrow)

    def weight_bytes(self, inputs: Inputs = None) -> int:
        return self._weight_bytes

    def observe(self, inputs: Inputs, mask: Mask = None) -> tuple[Outputs, dict[str, Activations]]:
        """The summaries include, under "tensor:" keys, the other tensors that need a range."""
        layers = {node.name: (node.input[0], _channel_axis(node)) for node in self._region.layers}
        others = {key: (tensor, 1) for key, tensor in self._region.sources().items()}
        answers: dict[str, list[Any]] = {name: [] for name in self._outputs}
        totals: dict[tuple[str, int], Activations] = {}
        for rows, feeds in self._observer.slices(inputs, self._outputs):
            results = self._observer.run(feeds, self._outputs)
            for name, parts in answers.items():
                parts.append(results[name])
                results[name] = parts[-1:]
            kept = None if mask is None else mask[rows]
            watched = {*layers.values(), *others.values()}
            found = {key: _summarize(results[key[0]], key[1], kept) for key in watched}
            totals = {key: _merged(totals.get(key), each) for key, each in found.items()}
            del results  # Otherwise two slices' tensors would be held at once.
        summaries = {name: totals[key] for name, key in layers.items()}
        summaries |= {name: _as_one_channel(totals[key]) for name, key in others.items()}
        return self._answer({name: _joined(parts) for name, parts in answers.items()}), summaries

    def with_scheme(self, scheme: Scheme) -> Model:
        schemes.check(scheme)
        model = copy.copy(self)  # It shares the graph and the sessions that are already loaded.
        model._scheme = scheme
        return model

    def quantized(self, ranges: Ranges) -> Model:
        return self._copy(self.provider, schemes.quantize(self._graph, self._scheme, ranges))

    def on(self, provider: str) -> Model:
        provider = find_provider(provider)
        return self if provider == self.provider else self._copy(provider, self._proto)

    def save(self, path: PathLike) -> None:
        target = Path(path)
        if target.exists() and any(each.exists() and target.samefile(each) for each in self.files):
            raise FileExistsError(f"{path} holds the float model; save under another name")
        file.write(self._loaded(), target)

    def _copy(self, provider: str, proto: ModelProto | None) -> Model:
        model = OnnxModel(self._path, provider, proto)
        model.files, model._scheme = self.files, self._scheme
        return model

    def _answer(self, results: dict[str, Any]) -> Outputs:
        if len(self._outputs) == 1:
            return results[self._outputs[0]]
        return {name: results[name] for name in self._outputs}

    def _loaded(self) -> ModelProto:
        return file.read(self._path, weights=True) if self._proto is None else self._proto

    @functools.cached_property
    def _session(self) -> Session:
        for note in self.notes:
            warn(note)
        # onnxruntime reads weights only from the folder that the model's file really lies in.
        folder = self._path.resolve().parent
        if self._proto is None and all(it.resolve().is_relative_to(folder) for it in self.files):
            return Session(self._path, self.inputs, self._title, self.provider)
        return Session(self._loaded(), self.inputs, self._title, self.provider)

    @functools.cached_property
    def _graph(self) -> FloatGraph:
        return FloatGraph(self._loaded(), self._title)

    @functools.cached_property
    def _region(self) -> Region:
        """The region with every possible layer in int8, which includes that of any other choice."""
        return Region(self._graph, {each.name for each in self._graph.layers if not each.obstacle})

    @functools.cached_property
    def _observer(self) -> Session:
        """A session that also gives the tensors that need a range."""
        watched = [
            *(node.input[0] for node in self._region.layers),
            *self._region.sources().values(),
        ]
        outputs = self._graph.model.graph.output
        try:
            for tensor in dict.fromkeys(name for name in watched if name not in self._outputs):
                outputs.add(name=tensor)
            inputs = file.inputs(self._graph.model, self._title)
            return Session(self._graph.model, inputs, self._title, self.provider)
        finally:
            del outputs[len(self._outputs) :]


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _has_nan(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and bool((leaf != leaf).any())


def _channel_axis(layer: NodeProto) -> int:
    if layer.op_type == "MatMul":
        return -1
    return 0 if file.attribute(layer, "transA", 0) else 1


def _summarize(parts: list[NDArray[Any]], axis: int, mask: Mask) -> Activations:
    parts = [np.atleast_2d(part.T if axis == 0 else part) for part in parts]
    if len({part.shape[1:] for part in parts}) > 1:  # The examples are not on the first axis.
        parts = [np.moveaxis(part, axis or 1, -1) for part in parts]
        parts, axis, mask = [part.reshape(-1, part.shape[-1]) for part in parts], 1, None
    return Activations.of(_joined(parts), axis or 1, mask)


_add_histograms = jax.jit(Histogram.merge)


def _merged(total: Activations | None, summary: Activations) -> Activations:
    """Merge the extremes on the host, since each count of channels would compile a program."""
    channels = jax.device_get(summary.channels)
    if total is None:
        return Activations(channels, summary.histogram)
    histogram = _add_histograms(total.histogram, summary.histogram)
    return Activations(total.channels.merge(channels), histogram)


def _as_one_channel(summary: Activations) -> Activations:
    """Pool the channels of a tensor whose second axis may differ from batch to batch."""
    low, high = summary.channels.low, summary.channels.high
    extremes = Extremes(low.min(keepdims=True), high.max(keepdims=True))
    return Activations(extremes, summary.histogram)

"""Runs the float graph, and takes what calibration needs from its layers' inputs."""

import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from metrix._models import Mask, ModelInputs, Outputs
from metrix._models.onnx.model import OnnxModel
from metrix._util.typing import HostArray
from metrix.accumulators import Extremes
from metrix.quant._calibration.activations import Activations, added
from metrix.quant._kernels.gptq import unit_length
from metrix.quant._onnx.graph import FloatGraph, channel_axis
from metrix.quant._onnx.matrices import as_rows, rows_key
from metrix.quant._onnx.observer import Observer
from metrix.quant._onnx.region import Region


class GraphWatcher:
    """The graph and its session are loaded on first use. A mask is as for `Activations.of`."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model

    @functools.cached_property
    def graph(self) -> FloatGraph:
        return FloatGraph(self._model.loaded, self._model.title)

    def unload(self) -> None:
        """Free the session and its copy of the weights, until they are next needed."""
        vars(self).pop("_observer", None)

    def summaries(self, inputs: ModelInputs, mask: Mask) -> tuple[Outputs, dict[str, Activations]]:
        """The outputs, and a summary of each layer's input and each other tensor with a range."""
        layers = {node.name: (node.input[0], channel_axis(node)) for node in self._region.layers}
        others = {key: (tensor, 1) for key, tensor in self._region.sources().items()}
        watched = {*layers.values(), *others.values()}
        answers: dict[str, list[Any]] = {name: [] for name in self._model.outputs}
        totals: dict[str, Activations] = {}
        for results, kept in self._runs(inputs, mask):
            for name, parts in answers.items():
                parts += results[name]
            found = {it: Activations.of(*_whole(results[it[0]], it[1], kept)) for it in watched}
            seen = {name: found[key] for name, key in layers.items()}
            seen |= {name: _as_one_channel(found[key]) for name, key in others.items()}
            totals = added(totals, seen)
        return self._model.answer({name: _joined(parts) for name, parts in answers.items()}), totals

    def sample_rows(self, inputs: ModelInputs, mask: Mask, count: int) -> dict[str, HostArray]:
        """As for `Quantizable.sample_rows`. Layers with one input share their rows."""
        names, random = [it.name for it in self._region.layers], np.random.default_rng(0)
        held: dict[Hashable, tuple[HostArray, HostArray]] = {}
        for key, rows in self._rows(inputs, mask, names, (random, count)):
            # The rows with the highest random ranks stay, and rows of zeros rank lowest.
            empty = np.zeros((len(rows), count, rows.shape[2]), np.float32), np.full(count, -1.0)
            earlier, ranks = held.get(key, empty)
            ranks = np.append(ranks, random.random(rows.shape[1]))
            best = np.argsort(-ranks)[:count]
            held[key] = np.concatenate([earlier, rows], axis=1)[:, best], ranks[best]
        return {name: held[rows_key(self.graph, name)][0] for name in names}

    @np.errstate(over="ignore", invalid="ignore")
    def grams(
        self, examples: Sequence[tuple[ModelInputs, Mask]], layers: Collection[str]
    ) -> dict[Hashable, HostArray]:
        """X^T X of the rows X that these layers' matrices multiply, as GPTQ takes it."""
        totals: dict[Hashable, HostArray] = {}
        graph = self.graph
        linear = {rows_key(graph, it) for it in layers if graph.nodes[it].op_type != "Conv"}
        for inputs, mask in examples:
            for key, found in self._rows(inputs, mask, layers):
                rows = unit_length(found) if key in linear else found
                gram = rows.mT @ rows
                totals[key] = np.add(totals[key], gram, out=totals[key]) if key in totals else gram
        return totals

    def _rows(
        self,
        inputs: ModelInputs,
        mask: Mask,
        layers: Collection[str],
        sample: tuple[np.random.Generator, int] | None = None,
    ) -> Iterator[tuple[Hashable, HostArray]]:
        """For each slice of the batch, the rows under each `rows_key` of these layers."""
        nodes = {rows_key(self.graph, name): self.graph.nodes[name] for name in layers}
        for results, kept in self._runs(inputs, mask):
            for key, node in nodes.items():
                x, axis, own = _whole(results[node.input[0]], channel_axis(node), kept)
                yield key, as_rows(self.graph, node.name, np.moveaxis(x, axis, -1), own, sample)

    def _runs(self, inputs: ModelInputs, mask: Mask) -> Iterator[tuple[dict[str, list[Any]], Mask]]:
        """The tensors and the mask of each slice of a batch."""
        for rows, feeds in self._observer.slices(inputs, self._model.outputs):
            results = self._observer.watch(feeds, self._model.outputs)
            yield results, None if mask is None else mask[rows]
            results.clear()  # Otherwise two slices' tensors would be held at once.

    @functools.cached_property
    def _region(self) -> Region:
        """The region with every possible layer in int8, which includes that of any other choice."""
        return Region(self.graph, {each.name for each in self.graph.layers if not each.obstacle})

    @functools.cached_property
    def _observer(self) -> Observer:
        watched = [*(it.input[0] for it in self._region.layers), *self._region.sources().values()]
        return Observer.of(self.graph, watched, self._model.provider)


def _joined(parts: list[HostArray]) -> HostArray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _whole(parts: list[HostArray], axis: int, mask: Mask) -> tuple[HostArray, int, Mask]:
    """A tensor's parts as one array, with the axis of its channels and the mask that applies."""
    parts = [np.atleast_2d(part.T if axis == 0 else part) for part in parts]
    if len({part.shape[1:] for part in parts}) > 1:  # The examples are not on the first axis.
        parts = [np.moveaxis(part, axis or 1, -1) for part in parts]
        parts, axis, mask = [part.reshape(-1, part.shape[-1]) for part in parts], 1, None
    return _joined(parts), axis or 1, mask


def _as_one_channel(summary: Activations) -> Activations:
    """Pool the channels of a tensor whose second axis may differ from batch to batch."""
    low, high = np.asarray(summary.channels.low), np.asarray(summary.channels.high)
    extremes = Extremes(low.min(keepdims=True), high.max(keepdims=True))
    return Activations(extremes, np.asarray(summary.sums)[:1].sum(keepdims=True), summary.histogram)

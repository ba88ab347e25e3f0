"""Smooths and rounds a graph's weights, with the kernels that JAX models use too."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from metrix._models import Mask, ModelInputs
from metrix._models.onnx import saturation
from metrix._util.typing import HostArray
from metrix.quant._kernels.bias_correction import bias_corrected
from metrix.quant._kernels.formats import INT8, Format, SymmetricFormat
from metrix.quant._kernels.gptq import gptq
from metrix.quant._kernels.packed import PackedWeight, WeightGrid
from metrix.quant._layers import Layer
from metrix.quant._onnx.draft import CodeNames, Draft
from metrix.quant._onnx.graph import output_axis
from metrix.quant._onnx.matrices import as_matrices, as_weight, rows_key
from metrix.quant._onnx.watcher import GraphWatcher
from metrix.quant._quantizable import Calibration
from metrix.quant._scheme import Scheme

# Gram matrices may take as much memory as the float weights do, or this much if that is more.
MIN_GRAM_BYTES = 2**26


def coding(layer: Layer, scheme: Scheme) -> tuple[Format, int | None]:
    """The format and the block size of a weight. An int8 table has one scale for each row."""
    own, format = scheme.for_layer(layer.name), layer.format(scheme)
    is_by_row = format == INT8 and (layer.kind == "embedding" or format != own.weights)
    return format, None if is_by_row else own.block_size


def integer_format() -> SymmetricFormat:
    """The codes that this processor's int8 kernels multiply without overflowing."""
    largest = saturation.SAFE_WEIGHT if saturation.kernels_saturate() else 127
    return SymmetricFormat(INT8.name, INT8.bits, largest)


@dataclasses.dataclass
class GptqCache:
    """What GPTQ has worked out for the latest examples, since a search asks for it many times."""

    examples: Sequence[tuple[ModelInputs, Mask]] = ()
    grams: dict[Hashable, HostArray] = dataclasses.field(default_factory=dict)
    weights: dict[Hashable, PackedWeight] = dataclasses.field(default_factory=dict)

    def use(self, examples: Sequence[tuple[ModelInputs, Mask]]) -> None:
        is_same = len(examples) == len(self.examples) and all(
            new[0] is old[0] and np.array_equal(np.asarray(new[1]), np.asarray(old[1]))
            for new, old in zip(examples, self.examples, strict=True)
        )
        if not is_same:
            self.examples, self.grams, self.weights = tuple(examples), {}, {}


class GraphWeights:
    """The weights of the watcher's graph under one scheme, by the names of their layers."""

    def __init__(
        self, watcher: GraphWatcher, cache: GptqCache, scheme: Scheme, calibration: Calibration
    ) -> None:
        self.graph, self.scheme = watcher.graph, scheme
        self._watcher, self._cache, self._calibration = watcher, cache, calibration
        self._products = {it.name: it for it in self.graph.layers if not it.obstacle}

    def key(self, name: str) -> Hashable:
        """What layers have in common if one set of codes, in any one format, serves them all."""
        factors = self.factors(name)
        smoothing = None if factors is None else factors.tobytes()
        return self.graph.weight_key(name), smoothing, self._rounding(name)

    def factors(self, name: str) -> HostArray | None:
        """SmoothQuant's factor for each channel of a product's input."""
        if name not in self._products or name not in self._calibration.smoothing:
            return None
        return self._calibration.factors(name, as_matrices(self.graph, name)[1].max() + 1)

    def matrices(self, name: str) -> HostArray:
        """The float matrices, smoothed."""
        matrices, by_term = as_matrices(self.graph, name)[0], self._term_factors(name)
        return matrices if by_term is None else matrices * by_term[..., None]

    def for_float_inputs(self, name: str, format: Format, block_size: int | None) -> PackedWeight:
        matrices = self.matrices(name)
        size = min(block_size or matrices.shape[1], matrices.shape[1])
        # Blocks have the scales that onnxruntime's own quantizer gives them.
        grid = WeightGrid.spanning(matrices, format, size, use_lowest=block_size is not None)
        return self._rounded(name, matrices, format, size, grid)

    def for_integer_inputs(self, name: str, scales: HostArray | None = None) -> PackedWeight:
        """The weight in `integer_format`, with these `scales` or else the finest that fit."""
        matrices, format = self.matrices(name), integer_format()
        groups, terms, _ = matrices.shape
        if scales is None:
            grid = WeightGrid.spanning(matrices, format, terms)
        else:
            grid = WeightGrid(scales.reshape(groups, 1, -1), None)
        return self._rounded(name, matrices, format, terms, grid)

    def store(
        self, draft: Draft, name: str, packed: PackedWeight, codes: CodeNames | None = None
    ) -> CodeNames:
        """Add int8 codes with a scale for each channel to `draft`, in the weight's own shape."""
        graph, weight = self.graph, self.graph.weight_name(name)
        parts = (draft.new_name(f"{weight}_{part}") for part in ("int8", "scales", "zeros"))
        codes = codes or CodeNames._make([*parts, output_axis(graph.nodes[name])])
        draft.constants[codes.values] = as_weight(graph, name, np.asarray(packed.codes))
        draft.constants[codes.scale] = np.asarray(packed.scale).ravel()
        draft.constants[codes.zero_point] = np.zeros(packed.scale.size, np.int8)
        if name in self._products and self._rounding(name) == "nearest":
            if (factors := self.factors(name)) is None:
                draft.derivable[codes] = weight, None
            elif self._products[name].kind == "linear":
                draft.derivable[codes] = weight, np.expand_dims(factors, codes.axis)
        return codes

    def _term_factors(self, name: str) -> HostArray | None:
        factors = self.factors(name)
        return None if factors is None else factors[as_matrices(self.graph, name)[1]]

    def _rounding(self, name: str) -> str:
        """The codes that a tied layer's int8 inputs multiply are made from its table on loading."""
        own, layer = self.scheme.for_layer(name), self._products.get(name)
        return own.rounding if layer and not (layer.is_tied and own.activations) else "nearest"

    def _rounded(
        self, name: str, matrices: HostArray, format: Format, block_size: int, grid: WeightGrid
    ) -> PackedWeight:
        if (rounding := self._rounding(name)) == "bias_corrected":
            term_channels = as_matrices(self.graph, name)[1]
            if (found := self._calibration.directions_by_term(name, term_channels)) is not None:
                return bias_corrected(matrices, found, format, block_size, grid)
        if rounding != "gptq" or not self._calibration.examples:
            return PackedWeight.nearest(matrices, format, block_size, grid)
        self._cache.use(self._calibration.examples)
        key = self.key(name), format, block_size, hash(np.asarray(grid.scale).tobytes())
        if key not in self._cache.weights:
            weight = self.graph.weight_key(name)
            sharers = [it for it in self._products if self.graph.weight_key(it) == weight]
            gram = np.sum([self._gram(each) for each in sharers], axis=0)
            if (by_term := self._term_factors(name)) is not None:
                gram = gram / by_term[:, None] / by_term[:, :, None]
            self._cache.weights[key] = gptq(matrices, gram, format, block_size, grid)
        return self._cache.weights[key]

    def _gram(self, name: str) -> HostArray:
        """A layer's Gram matrices. One pass also finds those of as many later layers as fit."""
        graph, cache = self.graph, self._cache
        if rows_key(graph, name) not in cache.grams:
            names = [it for it in self._products if it == name or self._rounding(it) == "gptq"]
            wanted = dict[Hashable, str]()
            held = (it.nbytes for key, it in graph.constants.items() if key not in graph.copies)
            room, start = max(sum(held), MIN_GRAM_BYTES), names.index(name)
            for each in names[start:] + names[:start]:
                if (key := rows_key(graph, each)) not in wanted:
                    groups, terms = as_matrices(graph, each)[1].shape
                    if (room := room - 4 * groups * terms**2) < 0 and wanted:
                        break
                    wanted[key] = each
            cache.grams.clear()
            cache.grams = self._watcher.grams(cache.examples, wanted.values())
        return cache.grams[rows_key(graph, name)]

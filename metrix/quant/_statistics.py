"""What a calibration pass learned about a model."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from metrix._models import Layer, Range
from metrix._models.activations import MANTISSA_BITS
from metrix._scoring._format import number
from metrix._util.files import PathLike, write_atomically, written
from metrix._util.text import printable, table
from metrix.quant import _stored
from metrix.quant._distribution import Distribution, Floats, Integers
from metrix.quant._float_scores import FloatScores
from metrix.quant._matching import difference, suggestion
from metrix.quant._ranges import PERCENTILE, check_method, choose_range
from metrix.quant._stored import check, field


class Counts(NamedTuple):
    total: int
    zeros: int
    non_finite: int


class Statistics:
    """The inputs of a model's layers, summarized. `collect_statistics` and `load` make these."""

    def __init__(
        self,
        layers: Sequence[Layer],
        seen: Mapping[str, Distribution],
        num_examples: int,
        scores: FloatScores,
        inputs: Any,
    ) -> None:
        self._layers = tuple(layers)
        # Beside the layers' inputs, it holds any other tensors that the model asked to have ranges.
        self._seen = dict(seen)
        self._num_examples = num_examples
        self._scores = scores
        # The shapes of one batch, with which a JAX model's layers can be found without data.
        self._inputs = inputs

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the layers that can run in int8, in order of execution."""
        return tuple(layer.name for layer in self._layers if layer.name in self._seen)

    @property
    def metrics(self) -> dict[str, Any]:
        """The float model's metrics on the calibration data; empty without labels.

        Bad labels raise `InvalidInputError` here, and leave the rest of the statistics good.
        """
        return self._scores.values()

    @property
    def num_examples(self) -> int:
        return self._num_examples

    def range(
        self, layer: str, method: str = "percentile", *, percentile: float = PERCENTILE
    ) -> Range:
        """The `(low, high)` that a layer's input codes should cover.

        `method` is "minmax", "percentile" (`percentile` at the top, and as much off the bottom),
        "entropy" (the least KL divergence) or "mse" (the least squared error).
        """
        return choose_range(self._with_values(layer), method, percentile)

    def channel_ranges(self, layer: str) -> tuple[Floats, Floats]:
        """The least and the greatest finite value of each input channel; NaN where it had none."""
        seen = self._of(layer)
        has_values = seen.lows <= seen.highs
        return np.where(has_values, seen.lows, np.nan), np.where(has_values, seen.highs, np.nan)

    def histogram(self, layer: str) -> tuple[Integers, Floats]:
        """Counts and edges, as from `numpy.histogram`, of the finite values other than zero.

        Bins are under 1% as wide as their values are large, and a run of empty ones is one bin.
        """
        seen = self._with_values(layer)
        if not len(seen.bins):
            return np.zeros(1, np.int64), np.zeros(2)
        starts, ends = seen.spans()
        counts = np.stack([seen.counts, np.zeros_like(seen.counts)], axis=1).ravel()[:-1]
        edges = np.stack([starts, ends], axis=1).ravel()
        keep = (counts > 0) | (np.diff(edges) > 0)
        return counts[keep], np.append(edges[:-1][keep], edges[-1])

    def counts(self, layer: str) -> Counts:
        """How many values a layer's input had: `total`, and of those `zeros` and `non_finite`."""
        seen = self._of(layer)
        return Counts(seen.finite + seen.non_finite, seen.zeros, seen.non_finite)

    def merge(self, other: "Statistics") -> "Statistics":
        """The statistics of both sets of batches, such as two workers' shares."""
        if not isinstance(other, Statistics):
            raise TypeError(f"statistics merge with statistics, not a {type(other).__name__}")
        if mismatch := difference(self._layers, other._layers):
            raise ValueError(f"cannot merge the statistics of another model: {mismatch}")
        if self._channels() != other._channels():
            raise ValueError("cannot merge the statistics of another model: its tensors differ")
        return Statistics(
            self._layers,
            {name: seen.merge(other._seen[name]) for name, seen in self._seen.items()},
            self._num_examples + other._num_examples,
            self._scores.merge(other._scores),
            larger_inputs(self._inputs, other._inputs),
        )

    def to_json(
        self,
        path: PathLike | None = None,
        *,
        method: str = "percentile",
        percentile: float = PERCENTILE,
    ) -> str:
        """Each layer's `range`, or null if it has none, also written to `path` if given.

        It is for reading. For a file that `load` opens, use `save`.
        """
        check_method(method)
        ranges = {name: self._range_or_none(name, method, percentile) for name in self.layers}
        document = _stored.header("ranges") | {"method": method, "ranges": ranges}
        return written(json.dumps(document, indent=2) + "\n", path)

    def save(self, path: PathLike) -> None:
        """Write a versioned JSON file, atomically."""
        document = _stored.header("statistics") | {
            "num_examples": self._num_examples,
            "inputs": _stored.encode_inputs(self._inputs),
            "layers": [_stored.encode_layer(it) | {"obstacle": it.obstacle} for it in self._layers],
            "mantissa_bits": MANTISSA_BITS,
            "tensors": {name: seen.encode() for name, seen in self._seen.items()},
        }
        write_atomically(path, json.dumps(document | self._scores.encode(), separators=(",", ":")))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote. A damaged, foreign or newer file raises `ValueError`."""
        return _stored.read(path, "statistics", cls._decode)

    @classmethod
    def _decode(cls, document: dict[str, Any]) -> Self:
        check(document.get("mantissa_bits") == MANTISSA_BITS, "'mantissa_bits' is not 7")
        layers = [_decode_layer(record) for record in field(document, "layers", list)]
        tensors = field(document, "tensors", dict)
        check(len({layer.name for layer in layers}) == len(layers), "two layers share a name")
        check(all(it.obstacle or it.name in tensors for it in layers), "a layer has no statistics")
        return cls(
            layers,
            {name: Distribution.decode(record) for name, record in tensors.items()},
            _stored.whole(document.get("num_examples"), "num_examples", least=1),
            FloatScores.decode(document),
            _stored.decode_inputs(document.get("inputs")),
        )

    def __repr__(self) -> str:
        return f"<Statistics of {len(self.layers)} layers on {self._num_examples} examples>"

    def __str__(self) -> str:
        rows = [("layer", "min", "max", "zeros", "not finite")]
        for name in self.layers:
            low, high = self._range_or_none(name, "minmax") or (math.nan, math.nan)
            total, zeros, non_finite = self.counts(name)
            share = f"{zeros / max(total, 1):.0%}"
            rows.append((name, f"{low:.4g}", f"{high:.4g}", share, str(non_finite)))
        lines = [f"examples: {self._num_examples}", *filter(None, [self._scores.error])]
        lines += [f"{name}: {number(it.value)}" for name, it in self._scores.entries.items()]
        return "\n".join([table(rows), *map(printable, lines)])

    def _channels(self) -> dict[str, int]:
        return {name: len(seen.lows) for name, seen in self._seen.items()}

    def _range_or_none(
        self, name: str, method: str, percentile: float = PERCENTILE
    ) -> Range | None:
        return self.range(name, method, percentile=percentile) if self._seen[name].finite else None

    def _of(self, layer: str) -> Distribution:
        if layer not in self._seen:
            raise UnknownLayerError(
                f"there is no layer {layer!r}; {suggestion(str(layer), self.layers)}"
            )
        return self._seen[layer]

    def _with_values(self, layer: str) -> Distribution:
        if not (seen := self._of(layer)).finite:
            cause = "held no finite value" if seen.non_finite else "was never reached"
            raise ValueError(f"the input of {layer!r} {cause}; calibrate on other batches")
        return seen


class UnknownLayerError(KeyError, ValueError):
    """No layer has this name."""

    __str__ = ValueError.__str__


def larger_inputs(a: Any, b: Any) -> Any:
    """One of two batches' shapes, whichever way round they are given."""

    def rank(inputs: Any) -> tuple[int, str]:
        return sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(inputs)), repr(inputs)

    return max(a, b, key=rank)


def _decode_layer(record: Any) -> Layer:
    has_obstacle = isinstance(record, dict) and record.get("obstacle") is not None
    return _stored.decode_layer(record, field(record, "obstacle", str) if has_obstacle else None)

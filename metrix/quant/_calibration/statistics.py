"""What a calibration pass learned about a model."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from metrix._models import ModelInputs
from metrix._scoring.batch import Batch
from metrix._util.files import PathLike, write_atomically, written
from metrix._util.text import number, printable, table
from metrix._util.typing import Value
from metrix.quant import _stored
from metrix.quant._calibration.activations import MANTISSA_BITS
from metrix.quant._calibration.distribution import Distribution, Floats, Integers
from metrix.quant._calibration.examples import Examples, first_few
from metrix.quant._calibration.float_scores import FloatScores
from metrix.quant._calibration.ranges import PERCENTILE, check_method, choose_range
from metrix.quant._layers import Layer, Range
from metrix.quant._matching import difference, parameter_difference, suggestion
from metrix.quant._stored import Json, check, field


class Counts(NamedTuple):
    """How many values a layer's input had, and how many of them were zero or not finite."""

    total: int
    zeros: int
    non_finite: int


class Statistics:
    """A summary of the input of each layer of a model. `collect_statistics` and `load` make these.

    A method that takes a `layer` raises an error that is both a `KeyError` and a `ValueError` if
    the name is not among `layers`.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> weight = np.eye(2, dtype="float32")
        >>> stats = quant.collect_statistics(lambda x: x @ weight, [np.float32([[-1, 0], [2, 4]])])
        >>> stats.layers, stats.num_examples, stats.range("weight", "minmax")
        (('weight',), 2, (-1.0, 4.0))
        >>> [ends.tolist() for ends in stats.channel_ranges("weight")]
        [[-1.0, 0.0], [2.0, 4.0]]
        >>> stats.merge(stats).counts("weight")
        Counts(total=8, zeros=2, non_finite=0)
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        parameters: Sequence[Layer],
        seen: Mapping[str, Distribution],
        num_examples: int,
        scores: FloatScores,
        inputs: ModelInputs,
        examples: Sequence[Batch] = (),
    ) -> None:
        self._layers, self._parameters = tuple(layers), tuple(parameters)
        # Beside the layers' inputs, it holds any other tensors that the model asked to have ranges.
        self._seen = dict(seen)
        self._num_examples = num_examples
        self._scores = scores
        # The shapes of one batch, with which a JAX model's layers can be found without data.
        self._inputs = inputs
        # The first batches, which GPTQ rounds for. They are never saved.
        self._examples = examples

    @property
    def _sample(self) -> Sequence[Batch]:
        """The batches on which a quantized model is checked."""
        return first_few(self._examples)

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the layers that can be quantized, in order of execution."""
        return tuple(layer.name for layer in self._layers if layer.name in self._seen)

    @property
    def metrics(self) -> dict[str, Value]:
        """The float model's metrics on the calibration data; empty without labels.

        Bad labels, and metrics that `merge` could not combine, raise `InvalidInputError` here. The
        rest of the statistics stay good.
        """
        return self._scores.values()

    @property
    def num_examples(self) -> int:
        """How many examples were summarized. Masked ones don't count."""
        return self._num_examples

    def range(
        self, layer: str, method: str = "percentile", *, percentile: float = PERCENTILE
    ) -> Range:
        """Choose the range that the 256 codes of a layer's input should span.

        Args:
            layer: the layer's name.
            method: "minmax" holds every finite value. "percentile" leaves the same share out at
                each end. "entropy" has the least KL divergence between the histograms before and
                after quantizing, and "mse" the least squared error from clipping and rounding.
            percentile: the top of the range for "percentile". The bottom is `100 - percentile`.

        Returns:
            `(low, high)`, within the input's extremes.

        Raises:
            ValueError: if `method` or `percentile` is invalid, or the input had no finite value.
        """
        return choose_range(self._with_values(layer), method, percentile)

    def channel_ranges(self, layer: str) -> tuple[Floats, Floats]:
        """Find the least and the greatest finite value of each channel of a layer's input.

        Args:
            layer: the layer's name.

        Returns:
            Two arrays, `(lows, highs)`, with NaN for a channel that had no finite value.
        """
        seen = self._of(layer)
        has_values = seen.lows <= seen.highs
        return np.where(has_values, seen.lows, np.nan), np.where(has_values, seen.highs, np.nan)

    def histogram(self, layer: str) -> tuple[Integers, Floats]:
        """Give the histogram of the finite values other than zero in a layer's input.

        A bin's width is under 1% of the values in it, and a run of empty bins is one bin.

        Args:
            layer: the layer's name.

        Returns:
            `(counts, edges)`, as from `numpy.histogram`.

        Raises:
            ValueError: if the input had no finite value.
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
        """Count the values in a layer's input.

        Args:
            layer: the layer's name.

        Returns:
            A named tuple of the `total`, and of those the `zeros` and the `non_finite`.
        """
        seen = self._of(layer)
        return Counts(seen.finite + seen.non_finite, seen.zeros, seen.non_finite)

    def merge(self, other: "Statistics") -> "Statistics":
        """Combine these statistics with those of other batches, such as another worker's.

        Args:
            other: statistics of the same model.

        Returns:
            New statistics, of both sets of batches.

        Raises:
            ValueError: if `other` is of another model.
        """
        if not isinstance(other, Statistics):
            raise TypeError(f"statistics merge with statistics, not a {type(other).__name__}")
        mismatch = difference(self._layers, other._layers)
        if mismatch := mismatch or parameter_difference(self._parameters, other._parameters):
            raise ValueError(f"cannot merge the statistics of another model: {mismatch}")
        if self._channels() != other._channels():
            raise ValueError("cannot merge the statistics of another model: its tensors differ")
        return Statistics(
            self._layers,
            self._parameters or other._parameters,
            {name: seen.merge(other._seen[name]) for name, seen in self._seen.items()},
            self._num_examples + other._num_examples,
            self._scores.merge(other._scores),
            larger_inputs(self._inputs, other._inputs),
            Examples([*self._examples, *other._examples]).batches,
        )

    def to_json(
        self,
        path: PathLike | None = None,
        *,
        method: str = "percentile",
        percentile: float = PERCENTILE,
    ) -> str:
        """Export each layer's `range`, for reading. For a file that `load` opens, use `save`.

        Args:
            path: a file to write the text to as well.
            method: as for `range`.
            percentile: as for `range`.

        Returns:
            JSON text, with null for a layer that has no range.

        Raises:
            ValueError: if `method` or `percentile` is invalid.
        """
        check_method(method)
        ranges = {name: self._range_or_none(name, method, percentile) for name in self.layers}
        document = _stored.header("ranges") | {"method": method, "ranges": ranges}
        return written(json.dumps(document, indent=2) + "\n", path)

    def save(self, path: PathLike) -> None:
        """Write a versioned JSON file, atomically. It holds summaries, and no inputs.

        Args:
            path: the file to write.
        """
        document = _stored.header("statistics") | {
            "num_examples": self._num_examples,
            "inputs": _stored.encode_inputs(self._inputs),
            "layers": [_stored.encode_layer(it) | {"obstacle": it.obstacle} for it in self._layers],
            "parameters": list(map(_stored.encode_layer, self._parameters)),
            "mantissa_bits": MANTISSA_BITS,
            "tensors": {name: seen.encode() for name, seen in self._seen.items()},
        }
        write_atomically(path, _stored.sealed(document | self._scores.encode()))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote.

        Args:
            path: the file to read.

        Returns:
            The statistics.

        Raises:
            ValueError: if the file is damaged, of another kind, or from a newer metrix.
        """
        return _stored.read(path, "statistics", cls._decode)

    @classmethod
    def _decode(cls, document: dict[str, Json]) -> Self:
        if document["version"] > 1:
            _stored.check_seal(document)
        check(document.get("mantissa_bits") == MANTISSA_BITS, "'mantissa_bits' is not 7")
        layers = [_decode_layer(record) for record in field(document, "layers", list)]
        tensors = field(document, "tensors", dict)
        check(len({layer.name for layer in layers}) == len(layers), "two layers share a name")
        check(all(it.obstacle or it.name in tensors for it in layers), "a layer has no statistics")
        return cls(
            layers,
            _stored.decode_parameters(document),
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


def larger_inputs(a: ModelInputs, b: ModelInputs) -> ModelInputs:
    """The larger of two batches' shapes. The answer doesn't depend on their order."""

    def rank(inputs: ModelInputs) -> tuple[int, str]:
        return sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(inputs)), repr(inputs)

    return max(a, b, key=rank)


def _decode_layer(record: object) -> Layer:
    has_obstacle = isinstance(record, dict) and record.get("obstacle") is not None
    return _stored.decode_layer(record, field(record, "obstacle", str) if has_obstacle else None)

"""The public form of what a calibration pass learned."""

import json
import math
from typing import NamedTuple, Self

import numpy as np

from metrix._util import checks
from metrix._util.files import PathLike, write_atomically, written
from metrix._util.text import number, printable, table
from metrix._util.typing import Floats, Value
from metrix.quant._calibration.distribution import Distribution, Integers
from metrix.quant._calibration.observations import Observations
from metrix.quant._calibration.ranges import METHODS, PERCENTILE, choose_range, range_or_none
from metrix.quant._layers import Range
from metrix.quant._matching import suggestion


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

    def __init__(self, found: Observations) -> None:
        self._found = found

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the layers that can be quantized, in order of execution."""
        return tuple(
            layer.name for layer in self._found.model.layers if layer.name in self._found.tensors
        )

    @property
    def metrics(self) -> dict[str, Value]:
        """The float model's metrics on the calibration data; empty without labels.

        Bad labels, and metrics that `merge` could not combine, raise `InvalidInputError` here. The
        rest of the statistics stay good.
        """
        return self._found.scores.values()

    @property
    def num_examples(self) -> int:
        """How many examples were summarized. Masked ones don't count."""
        return self._found.num_examples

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
        return self._of(layer).channel_ranges()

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
        return Statistics(self._found.merge(other._found))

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
        from metrix.quant._files import header

        checks.choice("method", method, METHODS)
        ranges = {name: range_or_none(self._of(name), method, percentile) for name in self.layers}
        document = header("ranges") | {"method": method, "ranges": ranges}
        return written(json.dumps(document, indent=2) + "\n", path)

    def save(self, path: PathLike) -> None:
        """Write a versioned JSON file, atomically. It holds summaries, and no inputs.

        Args:
            path: the file to write.
        """
        from metrix.quant._files import statistics_text

        write_atomically(path, statistics_text(self._found))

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
        from metrix.quant._files import read_statistics

        return cls(read_statistics(path))

    def __repr__(self) -> str:
        return f"<Statistics of {len(self.layers)} layers on {self.num_examples} examples>"

    def __str__(self) -> str:
        rows = [("layer", "min", "max", "zeros", "not finite")]
        for name in self.layers:
            low, high = range_or_none(self._of(name), "minmax") or (math.nan, math.nan)
            total, zeros, non_finite = self.counts(name)
            share = f"{zeros / max(total, 1):.0%}"
            rows.append((name, f"{low:.4g}", f"{high:.4g}", share, str(non_finite)))
        lines = [f"examples: {self.num_examples}", *filter(None, [self._found.scores.error])]
        lines += [f"{name}: {number(it.value)}" for name, it in self._found.scores.entries.items()]
        return "\n".join([table(rows), *map(printable, lines)])

    def _of(self, layer: str) -> Distribution:
        if layer not in self._found.tensors:
            raise UnknownLayerError(
                f"there is no layer {layer!r}; {suggestion(str(layer), self.layers)}"
            )
        return self._found.tensors[layer]

    def _with_values(self, layer: str) -> Distribution:
        if not (seen := self._of(layer)).finite:
            cause = "held no finite value" if seen.non_finite else "was never reached"
            raise ValueError(f"the input of {layer!r} {cause}; calibrate on other batches")
        return seen


class UnknownLayerError(KeyError, ValueError):
    """No layer has this name."""

    __str__ = ValueError.__str__

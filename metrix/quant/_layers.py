"""A model's layers, and the few numbers that tell their weights from any others."""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from metrix._util.typing import HostArray
from metrix.quant._kernels.formats import Format
from metrix.quant._scheme import Scheme

SUMS = 31  # A prime, so that a weight's channels spread over all the sums.
_CHUNK = SUMS * 2**12  # This many values are read at a time, so that copies stay in the cache.
# As a share of a weight's length, rounding to float16 or on another device moves it by less.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 5e-4, 3e-3
_SAMPLED = 32

Range: TypeAlias = tuple[float, float]
# The layers to quantize, each with the range of its input. None means that it has no fixed range:
# the range is dynamic, or the input stays in float.
Ranges: TypeAlias = Mapping[str, Range | None]
# For each smoothed layer, the factors that its input's channels are divided by.
Smoothing: TypeAlias = Mapping[str, Sequence[float]]
# A quantized ONNX file has its plan in its metadata, so that a report can show its layers' errors.
# A file of version 0.2 has only its ranges.
PLAN_KEY, RANGES_KEY = "metrix.plan", "metrix.ranges.v1"


class Fingerprint(NamedTuple):
    """Tells an array from any other, but for how devices round.

    Files hold these, so the way that they are made must never change.

    Attributes:
        crc32: of the values rounded to bfloat16, which a copy in that type shares.
        sums: of the values, each times a fixed random factor. The distance between two arrays'
            sums is about that between the arrays, whether values have moved or changed.
        tolerance: how far those sums may move, as a share of their length.
    """

    crc32: int
    sums: tuple[float, ...]
    tolerance: float = _TOLERANCE

    @classmethod
    def of(cls, array: HostArray) -> Self:
        tolerance = _TOLERANCE if array.dtype.itemsize > 2 else _TOLERANCE_IN_16_BITS
        values = array.ravel().view(array.real.dtype)
        # NumPy promises that this generator's numbers stay the same in every release.
        random, crc32, sums = np.random.RandomState(0), 0, np.zeros(SUMS)
        for start in range(0, values.size, _CHUNK):
            rows = _finite_rows(values[start : start + _CHUNK])
            bits = rows.astype(jnp.bfloat16).view(np.uint16).astype("<u2", copy=False)
            crc32 = zlib.crc32(bits.data, crc32)
            sums += np.einsum("r,rs->s", random.standard_normal(len(rows)), rows)
        return cls(crc32, tuple(float(f"{each:.6g}") for each in sums), tolerance)

    def matches(self, other: "Fingerprint") -> bool:
        limit = max(self.tolerance, other.tolerance) * math.hypot(*self.sums)
        return self.crc32 == other.crc32 or math.dist(self.sums, other.sums) <= limit


@np.errstate(over="ignore")
def _finite_rows(values: HostArray) -> HostArray:
    """The values in float32 rows of `SUMS`, with zeros for those that are missing or not finite."""
    rows = np.zeros((-(-values.size // SUMS), SUMS), np.float32)
    rows.ravel()[: values.size] = values
    rows[~np.isfinite(rows)] = 0
    return rows


@dataclasses.dataclass(frozen=True)
class Layer:
    """A matrix product ("linear"), convolution ("conv") or look-up ("embedding") with a weight.

    Its `fingerprint` tells the weight from another. Older files have only the `checksum`, which is
    the sum of its magnitudes, and perhaps a `sample` of evenly spaced values. If the layer cannot
    be quantized, `obstacle` says why. A layer `is_tied` if it is a product whose weight is also an
    embedding table. `terms` is the length of the axis that blocks lie along, or 0 if the backend
    checks block sizes itself.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    checksum: float
    obstacle: str | None = dataclasses.field(default=None, compare=False)
    fingerprint: Fingerprint | None = dataclasses.field(default=None, compare=False, repr=False)
    is_tied: bool = dataclasses.field(default=False, compare=False)
    terms: int = dataclasses.field(default=0, compare=False)
    sample: tuple[float, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @classmethod
    def of(
        cls, name: str, kind: str, weight: ArrayLike, obstacle: str | None = None, **details: Any
    ) -> Self:
        values = np.asarray(weight)
        flat = values.ravel()
        sizes = np.abs(flat).astype(np.float32, copy=False)
        checksum = float(np.sum(sizes, dtype=np.float64))
        if not math.isfinite(checksum):
            checksum, obstacle = 0.0, "its weight is not finite"
        places = np.linspace(0, values.size - 1, min(values.size, _SAMPLED), dtype=np.int64)
        sample = np.nan_to_num(flat[places].real.astype(np.float32), posinf=0, neginf=0)
        details |= {"sample": tuple(sample.tolist()), "fingerprint": Fingerprint.of(flat)}
        return cls(name, kind, values.shape, checksum, obstacle, **details)

    @property
    def is_table(self) -> bool:
        return self.kind == "embedding" or self.is_tied

    def format(self, scheme: Scheme) -> Format:
        """The format of this layer's weight, if it is quantized."""
        own = scheme.for_layer(self.name)
        return own.embeddings if self.is_table and own.embeddings else own.weights

    def block_size(self, scheme: Scheme, terms: int) -> int:
        """How many of its `terms` share a scale. A table in a format of its own has one per row."""
        own = scheme.for_layer(self.name)
        return min((own.block_size if self.format(scheme) == own.weights else None) or terms, terms)

    def matches(self, other: "Layer") -> bool:
        """Whether both have the same weight, but for the way that two devices round.

        Rounding n values to bfloat16 moves the checksum by about 2^-9 / sqrt(n) of itself, and
        replacing them moves it by about 1 / sqrt(n). The tolerance lies between the two. Its floor
        allows for an error that all values share, such as a rounded factor.
        """
        if self.fingerprint and other.fingerprint:
            return self.shape == other.shape and self.fingerprint.matches(other.fingerprint)
        tolerance = max(2**-6 / math.sqrt(math.prod(self.shape) or 1), 2e-4)
        close = math.isclose(self.checksum, other.checksum, rel_tol=tolerance)
        return self.shape == other.shape and close

"""A few numbers that tell an array of weights from any other, but for how devices round."""

import math
import zlib
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from metrix._util.typing import HostArray

SUMS = 31  # A prime, so that a weight's channels spread over all the sums.
_CHUNK = SUMS * 2**12  # This many values are read at a time, so that copies stay in the cache.
# As a share of a weight's length, rounding to float16 or on another device moves it by less.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 5e-4, 3e-3


class Fingerprint(NamedTuple):
    """Files hold these, so the way that they are made must never change.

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

"""The pieces from which a metric's state is built.

Each accumulator is a pytree with the same few members: `empty()` makes its identity, `of(...)`
summarizes a batch of rows, and `merge(other)` is associative and commutative. Its other members
read it on the host, in float64. Any pytree of accumulators is a state, and `merge` merges those.
"""

from metrix.accumulators._base import Accumulator, merge
from metrix.accumulators._extremes import Extremes
from metrix.accumulators._histogram import Histogram
from metrix.accumulators._moments import Comoments, Moments
from metrix.accumulators._sums import Average, Count, Sum
from metrix.accumulators._weights import Weights

__all__ = [
    "Accumulator",
    "Average",
    "Comoments",
    "Count",
    "Extremes",
    "Histogram",
    "Moments",
    "Sum",
    "Weights",
    "merge",
]

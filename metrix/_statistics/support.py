"""Which rows a metric's value rests on, which decides how wide its interval must be."""

from typing import NamedTuple, Self

import numpy as np

from metrix._util.typing import Floats, HostArray, Value


class Support(NamedTuple):
    """The parts of the data that a value is a weighted mean over, such as its classes.

    Attributes:
        rows: the weight of each part's rows. The last axis runs over the parts, and the others are
            those of the value. It must add up over the examples.
        shares: how much of the value each part decides.
    """

    rows: HostArray
    shares: Floats

    @classmethod
    def of_each(cls, rows: Value) -> Self:
        """Each entry of the value rests on its own rows."""
        return cls.of_any(np.asarray(rows)[..., None])

    @classmethod
    def of_any(cls, rows: HostArray) -> Self:
        """Any part may decide the whole value, as the rarer class does for AUROC."""
        return cls(rows, np.ones(rows.shape))

    @classmethod
    def of_mean(cls, rows: HostArray) -> Self:
        """The value is the plain mean over the parts that have rows."""
        return cls(rows, (rows > 0) / np.maximum(np.count_nonzero(rows), 1))

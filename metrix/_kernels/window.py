"""An array that lies somewhere inside a flat buffer."""

import dataclasses
import math
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array, lax

from metrix._kernels import wide


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """The array of this `shape` that starts at `buffer[offset]`.

    JAX reads host memory in place only from an aligned address, which an array seldom starts at.
    """

    buffer: Any
    offset: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.buffer.dtype
        return dtype


Source: TypeAlias = Array | wide.WordPairs | Window


def load(source: Source) -> Array:
    """The array itself. Call it where the array is used, so that XLA fuses it and makes no copy."""
    if isinstance(source, Window):
        flat = lax.dynamic_slice(source.buffer, [source.offset], [math.prod(source.shape)])
        return flat.reshape(source.shape)
    return wide.float32(source) if isinstance(source, wide.WordPairs) else source

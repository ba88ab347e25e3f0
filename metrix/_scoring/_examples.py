"""Labels and outputs on the host, from which examples can be picked."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._scoring._batch import Batch, kept_rows


@dataclasses.dataclass(frozen=True)
class Examples:
    """`entries` says how many entries in a row each array has for one example: several where
    tokens are flattened, and 0 where all examples share it. `sizes` is 0 for a masked example.

    Where outputs don't divide by examples, as with one loss for the batch, it all stays in one.
    """

    arrays: list[NDArray[Any]]
    structure: Any
    entries: list[int]
    sizes: NDArray[np.int64]
    nbytes: int

    @classmethod
    def of(cls, batch: Batch, outputs: Any) -> Self:
        sizes = kept_rows(batch).astype(np.int64)

        def entries(x: NDArray[Any]) -> int:
            return len(x) // len(sizes) if x.ndim and len(x) % len(sizes) == 0 else 0

        parts = batch.labels, outputs, batch.mask, batch.weight, batch.group
        arrays, structure = jax.tree.flatten(parts)
        nbytes = sum(x.nbytes for x in arrays)
        if all(map(entries, jax.tree.leaves(parts[:2]))):
            return cls(arrays, structure, list(map(entries, arrays)), sizes, nbytes)
        return cls(arrays, structure, [0] * len(arrays), sizes.sum(keepdims=True), nbytes)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Each part must be one that `can_follow` the one before."""
        if len(parts) == 1:
            return parts[0]
        arrays = list(map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))
        sizes, nbytes = (
            np.concatenate([part.sizes for part in parts]),
            sum(x.nbytes for x in arrays),
        )
        return dataclasses.replace(parts[0], arrays=arrays, sizes=sizes, nbytes=nbytes)

    def can_follow(self, other: Self) -> bool:
        return all(self.entries) and self._layout == other._layout

    def take(self, rows: NDArray[np.intp]) -> tuple[Batch, Any]:
        """These examples' batch, without inputs, and their outputs."""
        labels, outputs, mask, weight, group = self.structure.unflatten(
            x[(rows[:, None] * each + np.arange(each)).ravel()] if each else x
            for x, each in zip(self.arrays, self.entries, strict=True)
        )
        return Batch(None, labels, mask=mask, weight=weight, group=group), outputs

    @property
    def _layout(self) -> Any:
        return self.structure, self.entries, [(x.shape[1:], x.dtype) for x in self.arrays]

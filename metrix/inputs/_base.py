"""What every kind of input has in common."""

import abc
import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import jax.numpy as jnp
from jax import Array

from metrix._kernels import wide
from metrix.accumulators import Weights
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout, by_row

T = TypeVar("T")


class Inputs(abc.ABC):
    """A kind of input. Subclasses are frozen dataclasses, so equal kinds share their work."""

    @abc.abstractmethod
    def _layout(self, arrays: Arrays) -> Layout:
        """How a batch lines up. Raises `ValueError`, naming what would fit, if it doesn't."""

    @abc.abstractmethod
    def _rows(self, batch: "Traced", layout: Layout) -> "Rows":
        """The rows of a batch, without their weights yet."""

    def _flat(self) -> Self:
        """This kind, for a batch that has been flattened to one axis of rows."""
        return self

    @property
    def _needs_labels(self) -> bool:
        return True

    @property
    def _reads_labels(self) -> bool:
        return self._needs_labels

    @property
    def _takes_padding(self) -> bool:
        """Whether `Arrays.width` is heeded, so that rows of scores may be padded."""
        return False


@dataclasses.dataclass
class Traced:
    """A batch inside a compiled program, and what the metrics that read it have worked out."""

    arrays: Arrays
    readers: Sequence[tuple[Inputs, Layout]]
    _shared: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def unmasked(self, layout: Layout) -> Array:
        """For each row, whether the mask keeps it."""
        mask = self.arrays.mask
        return jnp.ravel(layout.spread(jnp.bool(True) if mask is None else mask.astype(bool), jnp))


class Rows(abc.ABC):
    """A batch as a flat list of rows. Those that `weights` doesn't keep may hold anything."""

    weights: Weights
    # Each row's group, for a metric that has groups.
    _group: Array

    def __init__(self, batch: Traced, layout: Layout) -> None:
        self._batch, self._layout = batch, layout

    @abc.abstractmethod
    def _faults(self) -> dict[Cause, Array]:
        """The rows with each fault that these rows can have."""

    @property
    def _entries_per_row(self) -> int:
        """How many neighbouring rows here come from one example, and so are not independent."""
        return math.prod(self._layout.rows[axis] for axis in self._layout.mask_axes)

    def _has_label(self, label: float) -> Array:
        assert self._layout.label_axes is not None
        matches = by_row(wide.equals(self._batch.arrays.labels, label), self._layout.label_axes)
        return jnp.all(matches, axis=tuple(range(1, matches.ndim)))

    def _with_weights(self, weights: Weights) -> Self:
        rows = copy.copy(self)
        rows.weights = weights
        return rows

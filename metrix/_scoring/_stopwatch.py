"""Times a model on batches, with compilation kept apart."""

import math
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax

from metrix._models import wait_for


class Stopwatch:
    """Calls a model. Its first call on each shape of inputs may compile, and is timed apart."""

    def __init__(self, model: Callable[[Any], Any]) -> None:
        self.warm_up_seconds = 0.0
        self._model = model
        self._shapes: set[Hashable] = set()
        self._seconds, self._examples = 0.0, 0
        self._spare: tuple[Any, int] | None = None

    def __call__(self, inputs: Any, examples: int) -> Any:
        leaves, structure = jax.tree.flatten(inputs)
        shape = (structure, *map(_signature, leaves))
        wait_for(inputs)  # The loader's work is not the model's.
        start = time.perf_counter()
        outputs = wait_for(self._model(inputs))
        seconds = time.perf_counter() - start
        if shape in self._shapes:
            self._seconds, self._examples = self._seconds + seconds, self._examples + examples
            self._spare = None
            return outputs
        self._shapes.add(shape)
        self.warm_up_seconds += seconds
        if not self._examples and (self._spare is None or examples > self._spare[1]):
            self._spare = inputs, examples
        return outputs

    def examples_per_second(self) -> float:
        """If no shape came twice, this runs the largest batch again to find out."""
        if self._spare is not None and not any(map(_was_donated, jax.tree.leaves(self._spare))):
            self(*self._spare)
        return self._examples / self._seconds if self._examples and self._seconds else math.nan


def _signature(leaf: Any) -> Hashable:
    return tuple(getattr(leaf, "shape", ())), str(getattr(leaf, "dtype", type(leaf)))


def _was_donated(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()

"""Times a model on batches, with compilation kept apart."""

import math
import time
from collections.abc import Hashable
from typing import Self

import jax

from metrix._data.batch import Batch
from metrix._models import ModelInputs, Outputs, wait_for
from metrix._models.base import Forward
from metrix._models.recorded.model import Recorded
from metrix._statistics.proportions import special
from metrix._util.trees import copied

_CONFIDENCE = 0.99
# An operating system may pause a process for this long, so a smaller difference shows nothing.
_LEAST_SECONDS = 0.002


class Stopwatch:
    """Calls a model. Its first call on each shape of inputs may compile, and is timed apart."""

    def __init__(self, model: Forward) -> None:
        self.warm_up_seconds = 0.0
        self.last_seconds = math.nan  # It is NaN after a call that may have compiled.
        self._model = model
        self._shapes: set[Hashable] = set()
        self._seconds, self._examples = 0.0, 0
        # The largest batch is kept until some shape comes twice, in case it must be run again.
        self._spare: tuple[ModelInputs, int] | None = None

    def __call__(self, inputs: ModelInputs, examples: int) -> Outputs:
        leaves, structure = jax.tree.flatten(inputs)
        shape = (structure, *map(_signature, leaves))
        wait_for(inputs)  # The loader may still be computing them, which must not be timed.
        start = time.perf_counter()
        outputs = wait_for(self._model(inputs))
        seconds = time.perf_counter() - start
        self.last_seconds = seconds if shape in self._shapes else math.nan
        if shape in self._shapes:
            self._seconds, self._examples = self._seconds + seconds, self._examples + examples
            self._spare = None
            return outputs
        self._shapes.add(shape)
        self.warm_up_seconds += seconds
        if not self._examples and (self._spare is None or examples > self._spare[1]):
            self._spare = inputs, examples
        return outputs

    def untimed(self, batch: Batch) -> Outputs:
        """Call the model on a copy of the inputs. It may compile, so the time counts as warm-up."""
        inputs = copied(batch.inputs)
        start = time.perf_counter()
        outputs = wait_for(self._model(inputs))
        self.warm_up_seconds += time.perf_counter() - start
        return outputs

    def examples_per_second(self) -> float:
        """The speed after warm-up. If no shape came twice, the largest batch is run again."""
        if self._spare is not None and not any(map(_was_donated, jax.tree.leaves(self._spare))):
            self(*self._spare)
        return self._examples / self._seconds if self._examples and self._seconds else math.nan


class RecordedTimes(Stopwatch):
    """Gives the times that a record holds, in place of those of reading it."""

    def __init__(self, record: Recorded) -> None:
        super().__init__(record)
        self._record, self.warm_up_seconds = record, record.header.warm_up_seconds

    def __call__(self, inputs: ModelInputs, examples: int) -> Outputs:
        self.last_seconds = self._record.seconds
        return self._record(inputs)

    def examples_per_second(self) -> float:
        return self._record.header.examples_per_second or math.nan


class PairedTimes:
    """Tests whether two models differ in speed, from their times on the same batches."""

    def __init__(self) -> None:
        self._count, self._sum, self._squares = 0, 0.0, 0.0

    def add(self, baseline: Stopwatch, candidate: Stopwatch) -> None:
        if math.isfinite(gap := candidate.last_seconds - baseline.last_seconds):
            self._count += 1
            self._sum += gap
            self._squares += gap**2

    def absorb(self, other: Self) -> None:
        self._count += other._count
        self._sum += other._sum
        self._squares += other._squares

    @property
    def is_significant(self) -> bool:
        """Student's paired test, two-sided."""
        if self._count < 2 or abs(self._sum) < _LEAST_SECONDS:
            return False
        variance = max(self._squares - self._sum**2 / self._count, 0) / (self._count - 1)
        quantile = special().stdtrit(self._count - 1, (1 + _CONFIDENCE) / 2)
        return bool(abs(self._sum) > quantile * math.sqrt(variance * self._count))


def _signature(leaf: object) -> Hashable:
    return tuple(getattr(leaf, "shape", ())), str(getattr(leaf, "dtype", type(leaf)))


def _was_donated(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()

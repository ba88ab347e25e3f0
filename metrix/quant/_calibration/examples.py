"""The calibration examples that statistics keep in memory."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from metrix._scoring.batch import Batch, num_rows, take_rows

_EXAMPLES_TO_CHECK = 16
# This is a million tokens, but only a few pictures, each of which has many positions.
_MAX_VALUES = 2**20
_MAX_BATCHES = 256


class Examples:
    """Copies of a stream's first batches, until there are enough for a check and for GPTQ."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self.batches: list[Batch] = []
        self._rows = self._values = 0
        for batch in batches:
            self.offer(batch)

    def offer(self, batch: Batch) -> None:
        has_room = self._values < _MAX_VALUES and len(self.batches) < _MAX_BATCHES
        if has_room or self._rows < _EXAMPLES_TO_CHECK:
            rows, parts = num_rows(batch), (batch.inputs, batch.labels)
            # Indexing makes a copy, so a loader may use its buffer again.
            self.batches.append(take_rows(Batch(*parts, mask=batch.mask), np.arange(rows)))
            self._rows += rows
            self._values += sum(
                int(np.prod(getattr(it, "shape", 1))) for it in jax.tree.leaves(parts)
            )


def first_few(batches: Sequence[Batch]) -> Sequence[Batch]:
    """The first batches, until they hold enough examples to check a quantized model on."""
    rows = np.cumsum([num_rows(batch) for batch in batches])
    return batches[: int(np.searchsorted(rows, _EXAMPLES_TO_CHECK)) + 1]

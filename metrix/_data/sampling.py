"""Takes some of a stream's examples."""

import numbers
from collections.abc import Iterator

import numpy as np

from metrix._data.batch import Batch, even_rows, kept_rows


def first_examples(batches: Iterator[Batch], max_examples: int | None) -> Iterator[Batch]:
    """The batches until `max_examples` unmasked rows have been given. No more are drawn."""
    if max_examples is None:
        return batches
    if not (isinstance(max_examples, numbers.Integral) and max_examples > 0):
        raise ValueError(f"max_examples must be a positive integer or None; got {max_examples!r}")
    return _cut_short(batches, max_examples)


def _cut_short(batches: Iterator[Batch], wanted: int) -> Iterator[Batch]:
    for batch in batches:
        kept = np.flatnonzero(kept_rows(batch))
        yield even_rows(batch, np.arange(kept[wanted - 1] + 1)) if len(kept) > wanted else batch
        wanted -= len(kept)
        if wanted <= 0:
            return

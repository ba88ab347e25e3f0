"""Splits a stream's examples in two, the same way on every pass."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._data.batch import (
    Batch,
    BatchLike,
    even_rows,
    kept_rows,
    num_rows,
    read_batches,
    take_rows,
)
from metrix._data.outputs import on_host
from metrix._util.trees import is_array, map_in_order, ordered
from metrix._util.typing import HostArray


@dataclasses.dataclass(frozen=True)
class Half:
    """The examples on one `side`, 0 or 1, in batches of the original size.

    A hash of its inputs decides an example's side, so a loader may shuffle, and copies of an
    example stay together. If it has a cluster, a hash of that does.
    """

    batches: Iterable[BatchLike]
    side: int

    def __iter__(self) -> Iterator[Batch]:
        waiting: Batch | None = None
        size = 0
        for given in read_batches(self.batches):
            batch = _on_host(given)
            size = max(size, num_rows(batch))
            rows = np.flatnonzero(kept_rows(batch) & (_sides(batch) == self.side))
            if not len(rows):
                continue
            if not all(getattr(x, "is_fully_replicated", 1) for x in jax.tree.leaves(given.inputs)):
                yield even_rows(given, rows, num_rows(batch))  # A model may insist on its sharding.
                continue
            part = take_rows(batch, rows)
            if waiting is not None and _layout(part) and _layout(part) == _layout(waiting):
                part = Batch(**map_in_order(_joined, vars(waiting), vars(part)))
            elif waiting is not None:
                yield waiting
            waiting = part
            if num_rows(part) >= size:
                yield take_rows(part, slice(size))
                waiting = take_rows(part, slice(size, None)) if num_rows(part) > size else None
        if waiting is not None:
            yield waiting


def _on_host(batch: Batch) -> Batch:
    return Batch(**map_in_order(lambda x: on_host(x) if is_array(x) else x, vars(batch)))


def _sides(batch: Batch) -> NDArray[np.int_]:
    digests = [hashlib.sha256() for _ in range(num_rows(batch))]
    for leaf in jax.tree.leaves(batch.inputs if batch.cluster is None else batch.cluster):
        if np.shape(leaf)[:1] == (len(digests),):
            for digest, row in zip(digests, leaf, strict=True):
                digest.update(row.tobytes())
    return np.array([digest.digest()[0] % 2 for digest in digests])


def _layout(batch: Batch) -> object:
    """A key that is equal for batches that can be joined, or None if the rows share an array."""
    leaves, structure = jax.tree.flatten(ordered(vars(batch)))
    if any(np.shape(leaf)[:1] != (num_rows(batch),) for leaf in leaves):
        return None
    return structure, [(leaf.shape[1:], leaf.dtype) for leaf in leaves]


def _joined(*parts: HostArray) -> HostArray:
    return np.concatenate(parts)

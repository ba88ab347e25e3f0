"""Splits a stream's examples into parts, the same way on every pass."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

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
from metrix._data.padding import position_mask
from metrix._util.trees import is_array, map_in_order, ordered
from metrix._util.typing import HostArray


@dataclasses.dataclass(frozen=True)
class Part:
    """The examples whose hash, from 0 to 7, is among `eighths`, in batches of the original size.

    The hash is of an example's inputs, so a loader may shuffle, and copies of an example stay
    together. Padding doesn't count, since it depends on the batch. If the example has a cluster,
    the hash is of that.
    """

    batches: Iterable[BatchLike]
    eighths: Sequence[int]

    def __iter__(self) -> Iterator[Batch]:
        waiting: Batch | None = None
        size = 0
        for given in read_batches(self.batches):
            batch = _on_host(given)
            size = max(size, num_rows(batch))
            hashes = _digests(batch, batch.inputs if batch.cluster is None else batch.cluster)
            is_inside = np.isin([each[0] % 8 for each in hashes], self.eighths)
            rows = np.flatnonzero(kept_rows(batch) & is_inside)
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


def have_common_examples(few: Iterable[Batch], batches: Iterable[BatchLike]) -> bool:
    known = {digest for each in map(_on_host, few) for digest in _digests(each, each.inputs)}
    others = map(_on_host, read_batches(batches))
    return any(known.intersection(_digests(each, each.inputs)) for each in others)


def _on_host(batch: Batch) -> Batch:
    return Batch(**map_in_order(lambda x: on_host(x) if is_array(x) else x, vars(batch)))


def _digests(batch: Batch, arrays: object) -> list[bytes]:
    digests = [hashlib.sha256() for _ in range(num_rows(batch))]
    mask = position_mask(batch)
    for leaf in jax.tree.leaves(arrays):
        if np.shape(leaf)[:1] == (len(digests),):
            is_padded = mask is not None and mask.ndim > 1 and mask.shape == leaf.shape[: mask.ndim]
            for at, (digest, row) in enumerate(zip(digests, leaf, strict=True)):
                digest.update((row[mask[at]] if mask is not None and is_padded else row).tobytes())
    return [digest.digest() for digest in digests]


def _layout(batch: Batch) -> object:
    """A key that is equal for batches that can be joined, or None if the rows share an array."""
    leaves, structure = jax.tree.flatten(ordered(vars(batch)))
    if any(np.shape(leaf)[:1] != (num_rows(batch),) for leaf in leaves):
        return None
    return structure, [(leaf.shape[1:], leaf.dtype) for leaf in leaves]


def _joined(*parts: HostArray) -> HostArray:
    return np.concatenate(parts)

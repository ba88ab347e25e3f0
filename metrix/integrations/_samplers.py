"""Finds the row that PyTorch's `DistributedSampler` repeats to give all ranks equally many."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler


class _LastRowApart:
    """A batch sampler's batches, with the sampler's last row moved to a batch of its own.

    Every rank does so, whether or not its last row is a repeat, so their shapes stay alike.
    """

    def __init__(self, batches: Any) -> None:
        self._batches, self.sampler = batches, batches.sampler
        self.batch_size = getattr(batches, "batch_size", None)
        # The number of that batch in the pass under way. `drop_last` may have dropped the row.
        self.position: int | None = None

    def __len__(self) -> int:
        return len(self._split()[0])

    def __iter__(self) -> Iterator[list[int]]:
        batches, self.position = self._split()
        return iter(batches)

    def _split(self) -> tuple[list[list[int]], int | None]:
        batches, (*_, last) = list(map(list, self._batches)), self.sampler
        for batch in reversed(batches):
            if last in batch:
                del batch[-1 - batch[::-1].index(last)]
                rest = list(filter(None, batches))
                return [*rest, [last]], len(rest)
        return batches, None


def with_repeat_apart(loader: Any) -> Any:
    """A loader of the same rows, in which a repeated one shares its batch with no other."""
    if _repeating_sampler(loader) is None or isinstance(loader.batch_sampler, _LastRowApart | None):
        return loader
    twin = copy.copy(loader)
    # A `DataLoader` refuses a new batch sampler, and may have workers that follow the old one.
    vars(twin).update(batch_sampler=_LastRowApart(loader.batch_sampler), _iterator=None)
    return twin


def is_repeat(loader: Any, batch_index: int) -> bool:
    """Whether this batch of a loader from `with_repeat_apart` is a row that another rank has."""
    if (sampler := _repeating_sampler(loader)) is None:
        return False
    last = len(sampler) - 1
    position = getattr(loader.batch_sampler, "position", last)
    is_past_end = sampler.rank + last * sampler.num_replicas >= len(sampler.dataset)
    return bool(is_past_end and batch_index == position)


def _repeating_sampler(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):
        return None
    is_batched = loader.batch_sampler is not None
    sampler = getattr(loader.batch_sampler if is_batched else loader, "sampler", None)
    repeats = isinstance(sampler, DistributedSampler) and sampler.total_size > len(sampler.dataset)
    return sampler if repeats else None

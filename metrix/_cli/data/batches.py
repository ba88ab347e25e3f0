"""Cuts examples into batches: shuffled, skipped, limited, and read ahead of the model."""

import collections
import contextlib
import dataclasses
import functools
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from metrix._cli.output import InputError, note
from metrix._data.source import Source
from metrix._scoring import Batch
from metrix._util import progress
from metrix._util.extras import MissingExtraError, require
from metrix._util.typing import HostArray

HostInputs: TypeAlias = HostArray | tuple[HostArray, ...] | dict[str, HostArray]
RowIndices: TypeAlias = NDArray[np.intp]
Item = TypeVar("Item")

_BATCHES_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A data set. Given sets of rows, `read` yields the model's inputs for each set in turn.

    Where labels were names, `named_classes` is how many classes the model must have.
    """

    count: int
    read: Callable[[Sequence[RowIndices]], Iterator[HostInputs]]
    labels: HostArray | None = None
    mask: HostArray | None = None
    files: Sequence[Path] = ()
    named_classes: int | None = None
    clusters: HostArray | None = None
    description: str = "noise"


class Loader(Source):
    """The batches that the flags pick. They can be read again, and show their progress."""

    def __init__(self, examples: Dataset, args: Namespace) -> None:
        self.examples, self._label_offset = examples, args.label_offset
        order, seed = np.arange(examples.count), args.shuffle_seed
        is_part = args.skip_batches or (args.max_examples or math.inf) < examples.count
        if seed is None and is_part and _is_sorted(examples.labels):
            note(
                f"{args.data} is sorted by label, so the examples are picked as by --shuffle-seed 0"
            )
            seed = 0
        if seed is not None:
            order = np.random.default_rng(seed).permutation(order)
        size = min(args.batch_size, len(order))
        if args.skip_batches * size >= len(order):
            raise InputError(
                f"--skip-batches {args.skip_batches} leaves none of the {len(order)} examples"
            )
        order = order[args.skip_batches * size :][: args.max_examples]
        self._order, self.description = order, examples.description
        self._rows = [order[start : start + size] for start in range(0, len(order), size)]

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Batch]:
        with progress_bar(len(self._order), "examples") as advance:
            for rows, inputs in zip(self._rows, self.examples.read(self._rows), strict=True):
                columns = self.examples.labels, self.examples.mask, self.examples.clusters
                labels, mask, cluster = (None if x is None else take(x, rows) for x in columns)
                if labels is not None and self._label_offset:
                    # A negative label marks a row to ignore, and must not become a class.
                    labels = np.where(labels < 0, labels, labels + np.int64(self._label_offset))
                yield Batch(inputs, labels, mask=mask, cluster=cluster)
                advance(len(rows))

    def example_name(self, index: int) -> str:
        row = self._order[index]
        return str(self.examples.files[row]) if self.examples.files else f"row {row}"

    def first_inputs(self) -> HostInputs:
        (inputs,) = self.examples.read(self._rows[:1])
        return inputs


def take(array: HostArray, rows: RowIndices) -> HostArray:
    """A copy of the rows, in this machine's byte order."""
    return np.asarray(array[rows], array.dtype.newbyteorder("="))


def decoded_ahead(
    decode: Callable[[Item], HostArray], batches: Iterable[Iterable[Item]], threads: int
) -> Iterator[HostArray]:
    """Each batch, decoded and stacked. The next few are decoded while the caller works."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="metrix-decode")
    waiting: collections.deque[list[Future[HostArray]]] = collections.deque()
    try:
        for batch in batches:
            waiting.append([pool.submit(decode, item) for item in batch])
            if len(waiting) > _BATCHES_AHEAD:
                yield np.stack([each.result() for each in waiting.popleft()])
        while waiting:
            yield np.stack([each.result() for each in waiting.popleft()])
    finally:
        pool.shutdown(cancel_futures=True)


def _is_sorted(labels: HostArray | None) -> bool:
    """Whether the labels rise, fall or come class by class, so that no run is a fair sample."""
    if labels is None or labels.ndim > 1 or labels[0] == labels[-1]:
        return False
    before, after = labels[:-1], labels[1:]
    is_by_class = (before != after).sum() < len(np.unique(labels)) <= len(labels) / 2
    return bool(is_by_class or (before <= after).all() or (before >= after).all())


@contextlib.contextmanager
def progress_bar(total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty() or (tqdm := _tqdm()) is None:
        yield _progress_lines(unit if total is None else f"of {total:,} {unit}")
        return
    with tqdm(total=total, unit=f" {unit}", leave=False, file=sys.stderr) as bar:
        yield bar.update


def _progress_lines(what: str) -> Callable[[int], None]:
    """What stands for the bar in a log."""
    done, said_at = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, said_at
        done += count
        if time.monotonic() - said_at >= progress.QUIET_SECONDS:
            progress.step(f"{done:,} {what}")
            said_at = time.monotonic()

    return advance


@functools.cache
def _tqdm() -> Any:
    try:
        return require("tqdm", extra="progress").tqdm
    except MissingExtraError as error:
        note(f"no progress bar: {error}")
        return None

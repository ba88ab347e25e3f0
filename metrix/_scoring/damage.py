"""Where a candidate loses against the baseline: which examples, tokens, classes and groups."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from metrix._data.batch import Batch
from metrix._scoring.fidelity import Compared, spread
from metrix._scoring.summaries import LOSS, FoldedMean, KeptPositions
from metrix._util.typing import HostArray

KEPT = 20  # So many of the worst examples, tokens and classes are reported.
_CONTEXT = 12
_MOST_WAITING = 2**14
_FIRST_POSITIONS = 16  # Each later range of positions ends four times as far on.


@dataclasses.dataclass(frozen=True)
class Example:
    """An example among `Report.worst`.

    Attributes:
        index: its place in the stream, counted from 0 over the first axis of all batches.
        loss: what it lost, in the report's `loss_unit`. A text has the sum over its tokens.
        name: its text or its file, if that is known.
        process: the rank of the process whose stream that is, after `sync=True`.
    """

    index: int
    loss: float
    name: str | None = None
    process: int = 0
    _ids: list[int] = dataclasses.field(default_factory=list, repr=False)


@dataclasses.dataclass(frozen=True)
class Token:
    """A token among `Report.worst_tokens`. Without a tokenizer, texts are lists of ids.

    Attributes:
        index: the place of its example in the stream.
        position: its own place in that example, from 0.
        loss: how many nats the candidate's loss on it is higher.
        probabilities: the baseline's and the candidate's for it.
        context: the text just before it.
        text: its own.
        process: as for an `Example`.
    """

    index: int
    position: int
    loss: float
    probabilities: tuple[float, float]
    context: str = ""
    text: str = ""
    process: int = 0
    _ids: list[int] = dataclasses.field(default_factory=list, repr=False)


@dataclasses.dataclass(frozen=True)
class Slice:
    """A class, a group or a range of positions in `Report.loss_by`.

    Attributes:
        name: its id or name, or the first and the last position.
        count: how many examples or tokens it has.
        loss: their mean loss against the baseline, in the report's `loss_unit`.
        interval: its own 95% interval. Among many slices, some look bad by chance.
    """

    name: str
    count: int
    loss: float
    interval: tuple[float, float]


class Naming(NamedTuple):
    decode: Callable[[list[int]], str] | None
    example_name: Callable[[int], str | None]


Worst = TypeVar("Worst", bound=Example | Token)


class Damage:
    """Builds up in memory that does not grow with the examples.

    Attributes:
        unit: what the losses are, or None if the outputs give none.
        flips: the share of top-1 answers that went from right to wrong, or back.
        change: the mean change in the label's probability.
    """

    def __init__(self, is_text: bool) -> None:
        self._is_text = is_text
        self.unit: str | None = None
        self.examples: list[Example] = []
        self.tokens: list[Token] = []
        self.flips, self.change = FoldedMean(LOSS), FoldedMean(LOSS)
        self._slices: dict[tuple[str, Any], FoldedMean] = collections.defaultdict(
            functools.partial(FoldedMean, LOSS)
        )
        # Batches are gathered first, since a call for each class of each batch would be slow.
        self._waiting: dict[tuple[str, bool, bool], list[Any]] = collections.defaultdict(list)
        self._num_waiting = 0

    @np.errstate(all="ignore")
    def add(self, batch: Batch, first_index: int, found: Compared) -> None:
        positions, losses, self.unit = found.positions, found.distances, found.unit
        if found.labels is not None:
            before, after = found.log_probabilities
            losses, self.unit = np.where(before == after, 0, before - after), "nats of loss"
            self.flips.add(np.not_equal(*(found.answers == found.labels)), positions)
            self.change.add(np.exp(after) - np.exp(before), positions)
        in_stream = positions._replace(examples=positions.examples + first_index)
        for kind, keys in self._keys(batch, found).items():
            form = kind, positions.weights is None, positions.clusters is None
            self._waiting[form].append((keys, losses, *in_stream))
        self._num_waiting += len(losses)
        if self._num_waiting >= _MOST_WAITING:
            self._sort_into_slices()
        # A NaN is the worst that a model can give.
        losses, ids = np.nan_to_num(losses, nan=math.inf, posinf=math.inf), self._text(batch)
        totals = np.bincount(positions.examples, losses)
        self.examples = _worst(
            self.examples,
            (
                Example(first_index + row, float(totals[row]), _ids=ids(row))
                for row in _highest(totals)
            ),
        )
        for at in _highest(losses) if self._is_text else ():
            row, before = divmod(int(positions.indices[at]), batch.labels.shape[1])
            chances = np.exp(found.log_probabilities[:, at]).tolist()
            token = Token(first_index + row, before + 1, float(losses[at]), tuple(chances))
            seen = ids(row)[: before + 2][-1 - _CONTEXT :]
            self.tokens = _worst(self.tokens, [dataclasses.replace(token, _ids=seen)])

    def finish(self, naming: Naming, process: int) -> None:
        """End the stream, and put in the names and the texts, which only this process knows."""
        self._sort_into_slices()

        def decode(ids: list[int]) -> str:
            return (naming.decode or str)([each for each in ids if each >= 0])

        def name(it: Example) -> str | None:
            text = decode(it._ids) if it._ids and naming.decode else None
            return naming.example_name(it.index) or text

        self.examples = [
            dataclasses.replace(x, name=name(x), process=process) for x in self.examples
        ]
        self.tokens = [
            dataclasses.replace(
                x, context=decode(x._ids[:-1]), text=decode(x._ids[-1:]), process=process
            )
            for x in self.tokens
        ]

    def absorb(self, other: Self) -> None:
        self.examples = _worst(self.examples, other.examples)
        self.tokens = _worst(self.tokens, other.tokens)
        self.flips.absorb(other.flips)
        self.change.absorb(other.change)
        for key, mean in other._slices.items():
            self._slices[key].absorb(mean)

    def slices(self) -> dict[str, tuple[Slice, ...]]:
        """The worst classes and groups, worst first, and the positions in order."""
        found = {}
        for kind in sorted({kind for kind, _ in self._slices}):
            means = {key: mean for (own, key), mean in self._slices.items() if own == kind}
            keys = sorted(means)
            if kind != "position":
                keys.sort(key=lambda key: -np.nan_to_num(means[key].mean, nan=math.inf))
            found[kind] = tuple(_slice(kind, key, means[key]) for key in keys[:KEPT])
        return found

    def _sort_into_slices(self) -> None:
        for (kind, *_), batches in self._waiting.items():
            keys, losses, *rest = (_joined(column) for column in zip(*batches, strict=True))
            for key in np.unique(keys).tolist():
                own = keys == key
                self._slices[kind, key].add(losses[own], KeptPositions._make(rest).among(own))
        self._waiting.clear()
        self._num_waiting = 0

    def _keys(self, batch: Batch, found: Compared) -> dict[str, HostArray]:
        keys, at = {}, found.positions.indices
        if self._is_text:
            # The ranges are 1 to 15, 16 to 63, 64 to 255, and so on.
            doublings = np.log2((at % batch.labels.shape[1] + 1) / _FIRST_POSITIONS)
            keys["position"] = np.maximum(doublings // 2 + 1, 0).astype(int)
        elif found.labels is not None:
            keys["class"] = found.labels
        if batch.group is not None:
            names, ids = np.unique(batch.group, return_inverse=True)
            if (each := spread(ids.reshape(np.shape(batch.group)), found.shape)) is not None:
                keys["group"] = names[each[at].astype(int)]
        return keys

    def _text(self, batch: Batch) -> Callable[[int], list[int]]:
        """A row's tokens, up to the last that is scored. Each label is the next position's."""

        def ids(row: int) -> list[int]:
            end = np.flatnonzero(batch.mask[row])[-1] + 2
            return list(map(int, np.roll(batch.labels[row], 1)[:end]))

        return ids if self._is_text else lambda _: []


def _slice(kind: str, key: Hashable, mean: FoldedMean) -> Slice:
    if kind == "position" and isinstance(key, int):
        end = _FIRST_POSITIONS * 4**key
        key = f"{end // 4 if key else 1} to {end - 1}"
    return Slice(str(key), mean.count, mean.mean, mean.interval())


def _joined(parts: Sequence[Any]) -> Any:
    return None if parts[0] is None else np.concatenate(parts)


def _highest(losses: HostArray) -> list[int]:
    order = np.argsort(-losses, kind="stable")[:KEPT]
    return [int(at) for at in order if losses[at] > 0]


def _worst(some: list[Worst], others: Iterable[Worst]) -> list[Worst]:
    return sorted([*some, *others], key=lambda each: -each.loss)[:KEPT]

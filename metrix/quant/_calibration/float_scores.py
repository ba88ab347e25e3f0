"""The float model's metrics, which travel with its statistics."""

import base64
import contextlib
import dataclasses
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from metrix._core import shortcuts
from metrix._core.base import EvalMetric, leaves
from metrix._core.checkpoints import file as checkpoints
from metrix._metrics.mean_of import MeanOf
from metrix._scoring import Scorer
from metrix._scoring.jackknife import can_merge
from metrix._util.text import listing
from metrix._util.typing import Value
from metrix.inputs._causes import InvalidInputError


class Entry(NamedTuple):
    """One metric's value. A plain mean has the `weight` by which it merges with another."""

    value: Value
    weight: float | None = None


@dataclasses.dataclass(frozen=True)
class FloatScores:
    """The values by name. A fault in them doesn't spoil the ranges, so `error` waits for a read.

    `metric` is what gave the values, or its checkpoint as text if they come from a file.
    """

    entries: Mapping[str, Entry]
    error: str | None = None
    metric: EvalMetric | str | None = None

    @classmethod
    def of(cls, scorer: Scorer) -> Self:
        try:
            scorer.values()
        except InvalidInputError as error:
            return cls({}, str(error))
        return cls({} if scorer.metric is None else _entries(scorer.metric), None, scorer.metric)

    def values(self) -> dict[str, Value]:
        if self.error is not None:
            raise InvalidInputError(self.error)
        return {name: entry.value for name, entry in self.entries.items()}

    def merge(self, other: Self) -> Self:
        if error := self.error or other.error:
            return type(self)({}, error)
        if not (self.entries and other.entries):
            return self if self.entries else other
        cause = "a file holds only their values"
        if self.metric is not None and other.metric is not None:
            try:
                both = shortcuts.merge(
                    [_live(self.metric, other.metric), _live(other.metric, self.metric)]
                )
            except (TypeError, ValueError, zlib.error) as failure:
                cause = str(failure)
            else:
                return type(self)(_entries(both), None, both)
        names = {**self.entries, **other.entries}
        means = {name: _mean(self.entries.get(name), other.entries.get(name)) for name in names}
        if lost := [name for name, entry in means.items() if entry is None]:
            error = (
                f"{listing(lost)} could not be merged ({cause}); collect both statistics again "
                "with the same metrics, or use metrix.score"
            )
        return type(self)({name: entry for name, entry in means.items() if entry}, error)

    def checkpoint(self) -> str | None:
        """The metric as `metrix.save` writes it, deflated and in base 64; None if it can't."""
        if not isinstance(self.metric, EvalMetric):
            return self.metric
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(TypeError):
            checkpoints.save(self.metric, path := Path(folder, "metrics"))
            return base64.b64encode(zlib.compress(path.read_bytes())).decode()
        return None


def _entries(metric: EvalMetric) -> dict[str, Entry]:
    return {
        name: Entry(value, float(it.num_inst) if _is_mean(it) and not np.ndim(value) else None)
        for it in leaves(metric, opens_subclasses=False)
        for name, value in it.get_name_value()
    }


def _is_mean(member: EvalMetric) -> bool:
    return can_merge(member) and type(member).finalize is MeanOf.finalize


def _mean(a: Entry | None, b: Entry | None) -> Entry | None:
    if a is None or b is None or a.weight is None or b.weight is None:
        return None
    if not (a.weight and b.weight):
        return a if a.weight else b
    total = a.weight + b.weight
    return Entry((a.value * a.weight + b.value * b.weight) / total, total)


def _live(metric: EvalMetric | str, other: EvalMetric | str) -> EvalMetric:
    """The metric itself. One that is made of a function is rebuilt like the `other`."""
    if isinstance(metric, EvalMetric):
        return metric
    content = zlib.decompressobj().decompress(base64.b64decode(metric), checkpoints.MAX_FILE_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "metrics")).write_bytes(content)
        return checkpoints.load(path, other if isinstance(other, EvalMetric) else None)

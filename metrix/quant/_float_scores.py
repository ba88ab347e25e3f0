"""The float model's metrics, which travel with its statistics."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from metrix._core.arguments import describe
from metrix._core.base import EvalMetric
from metrix._core.metric import Metric
from metrix._metrics.mean_of import MeanOf
from metrix._scoring import Scorer
from metrix._scoring.folds import can_merge
from metrix._util.messages import message_of, warn
from metrix._util.typing import Value
from metrix.inputs._causes import InvalidInputError
from metrix.quant._matching import listing
from metrix.quant._stored import Json, check, field, real, whole


@dataclasses.dataclass(frozen=True)
class Entry:
    """One metric's value.

    Two entries merge through their `metric` objects. A file doesn't hold those, so loaded entries
    merge only if they are means, through the `weight` of each.
    """

    value: Value
    weight: float | None = None
    metric: Metric | None = None


@dataclasses.dataclass(frozen=True)
class FloatScores:
    """The values by name. Bad labels don't spoil the ranges, so their `error` waits for a read."""

    entries: Mapping[str, Entry]
    error: str | None = None

    @classmethod
    def of(cls, scorer: Scorer) -> Self:
        try:
            return cls({k: v for member in scorer.members for k, v in _entries(member).items()})
        except InvalidInputError as error:
            return cls({}, message_of(error))

    def values(self) -> dict[str, Value]:
        if self.error is not None:
            raise InvalidInputError(self.error)
        return {name: entry.value for name, entry in self.entries.items()}

    def merge(self, other: Self) -> Self:
        if error := self.error or other.error:
            return type(self)({}, error)
        if not (self.entries and other.entries):
            return self if self.entries else other
        merged = {
            name: _merged(name, self.entries.get(name), other.entries.get(name))
            for name in {**self.entries, **other.entries}
        }
        if lost := [name for name, entry in merged.items() if entry is None]:
            warn(
                f"the merged statistics leave out {listing(lost)}: both sides must have the same "
                "metrics, and only plain means, such as accuracy, merge once they have been saved"
            )
        return type(self)({name: entry for name, entry in merged.items() if entry})

    def encode(self) -> dict[str, Json]:
        metrics = {name: _encode(entry) for name, entry in self.entries.items()}
        return {"metrics": metrics, "metrics_error": self.error}

    @classmethod
    def decode(cls, document: dict[str, Json]) -> Self:
        entries = {name: _decode(each) for name, each in field(document, "metrics", dict).items()}
        has_error = document.get("metrics_error") is not None
        return cls(entries, field(document, "metrics_error", str) if has_error else None)


def _entries(member: EvalMetric) -> dict[str, Entry]:
    metric = member if can_merge(member) else None
    is_mean = metric is not None and getattr(type(member), "finalize", None) is MeanOf.finalize
    return {
        name: Entry(
            value, float(member.num_inst) if is_mean and not np.ndim(value) else None, metric
        )
        for name, value in member.get_name_value()
    }


def _merged(name: str, a: Entry | None, b: Entry | None) -> Entry | None:
    if a is None or b is None:
        return None
    if a.metric and b.metric and describe(a.metric) == describe(b.metric):
        both = copy.deepcopy(a.metric)
        both._merge_window_of(b.metric)
        return _entries(both)[name]
    if a.weight is None or b.weight is None:
        return None
    if not (a.weight and b.weight):
        return a if a.weight else b
    total = a.weight + b.weight
    return Entry((a.value * a.weight + b.value * b.weight) / total, total)


def _encode(entry: Entry) -> dict[str, Json]:
    values = np.asarray(entry.value, np.float64)
    numbers = [x if math.isfinite(x) else str(x) for x in values.ravel().tolist()]
    return {"shape": list(values.shape), "values": numbers, "weight": entry.weight}


def _decode(record: Json) -> Entry:
    shape = [whole(size, "shape") for size in field(record, "shape", list)]
    numbers = [
        float(x) if x in ("nan", "inf", "-inf") else real(x, "values", largest=1.7e308)
        for x in field(record, "values", list)
    ]
    fits = len(shape) <= 8 and max(shape, default=0) <= len(numbers) == math.prod(shape)
    check(fits, "a metric's 'values' don't fit its 'shape'")
    weight = record.get("weight")
    check(weight is None or real(weight, "weight") >= 0, "a metric's 'weight' is negative")
    return Entry(np.reshape(numbers, shape) if shape else numbers[0], weight)

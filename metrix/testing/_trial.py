"""Feeds an example to fresh copies of a metric, and compares the values that they read."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Self, TypeAlias

import numpy as np
from hypothesis import strategies as st

from metrix._core.base import EvalMetric
from metrix._util.typing import HostArray, Value

NamedValues: TypeAlias = Mapping[str, Value] | Iterable[tuple[str, Value]]


@dataclasses.dataclass(frozen=True)
class Sample:
    """A batch as `update`'s arguments."""

    labels: HostArray | None
    preds: HostArray
    mask: HostArray | None = None
    weight: HostArray | None = None
    group: HostArray | None = None

    def __len__(self) -> int:
        return len(self.preds)

    def __getitem__(self, rows: slice | list[int] | HostArray) -> Self:
        return self.but(**{name: x[rows] for name, x in vars(self).items() if x is not None})

    def but(self, **changes: HostArray) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def keywords(self) -> dict[str, HostArray]:
        return {name: x for name, x in list(vars(self).items())[2:] if x is not None}

    def __str__(self) -> str:
        given = {"labels": self.labels, "preds": self.preds} | self.keywords
        return ", ".join(f"{name}={np.asarray(x).tolist()}" for name, x in given.items())


@dataclasses.dataclass
class Trial:
    """One example for one rule."""

    metric: EvalMetric
    sample: Sample
    data: st.DataObject
    tolerance: float

    def fed(self, samples: Iterable[Sample], metric: EvalMetric | None = None) -> EvalMetric:
        """The metric, by default a fresh one, after these batches."""
        metric = copy.deepcopy(self.metric) if metric is None else metric
        for sample in samples:
            if len(sample):
                metric.update(sample.labels, sample.preds, **sample.keywords)
        return metric

    def values(self, *samples: Sample) -> dict[str, Value]:
        return dict(self.fed(samples).get_name_value())

    def expect(self, found: NamedValues, wanted: NamedValues, fault: str, *samples: Sample) -> None:
        """Raise, showing the batches, unless two sets of named values agree."""
        found, wanted = dict(found), dict(wanted)
        if found.keys() != wanted.keys() or not all(
            self._agree(found[n], wanted[n]) for n in found
        ):
            self.fail(f"{fault}: it reads {found} in place of {wanted}", *samples)

    def fail(self, fault: str, *samples: Sample) -> None:
        shown = "".join(f"\n    {sample}" for sample in samples or [self.sample])
        raise AssertionError(f"{self.metric.name}: {fault}. The batches:{shown}")

    def _agree(self, a: Value, b: Value) -> bool:
        bound = self.tolerance
        return np.shape(a) == np.shape(b) and np.allclose(a, b, bound, bound, equal_nan=True)

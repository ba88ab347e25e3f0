"""What the laws are written with: rows, a way to feed them to fresh metrics, and a comparison."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from metrix._core.base import EvalMetric


@dataclasses.dataclass(frozen=True)
class Sample:
    """A batch as `update`'s arguments."""

    labels: Any
    preds: Any
    mask: Any = None
    weight: Any = None
    group: Any = None

    def __len__(self) -> int:
        return len(self.preds)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: x if x is None else x[rows] for name, x in vars(self).items()})

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: x for name, x in list(vars(self).items())[2:] if x is not None}

    def __str__(self) -> str:
        given = {"labels": self.labels, "preds": self.preds} | self.keywords
        return ", ".join(f"{name}={np.asarray(x).tolist()}" for name, x in given.items())


@dataclasses.dataclass
class Trial:
    """One example for one law."""

    metric: EvalMetric
    sample: Sample
    draw: Callable[[Any], Any]
    tolerance: float

    def fed(self, samples: Iterable[Sample], metric: EvalMetric | None = None) -> EvalMetric:
        """The metric, by default a fresh one, after these batches."""
        metric = copy.deepcopy(self.metric) if metric is None else metric
        for sample in samples:
            if len(sample):
                metric.update(sample.labels, sample.preds, **sample.keywords)
        return metric

    def values(self, *samples: Sample) -> dict[str, Any]:
        return dict(self.fed(samples).get_name_value())

    def expect(self, found: Any, wanted: Any, fault: str, *samples: Sample) -> None:
        """Raise, showing the batches, unless two sets of named values agree."""
        found, wanted = dict(found), dict(wanted)
        if found.keys() != wanted.keys() or not all(
            self._agree(found[n], wanted[n]) for n in found
        ):
            self.fail(f"{fault}: it reads {found} in place of {wanted}", *samples)

    def fail(self, fault: str, *samples: Sample) -> None:
        shown = "".join(f"\n    {sample}" for sample in samples or [self.sample])
        raise AssertionError(f"{self.metric.name}: {fault}. The batches:{shown}")

    def _agree(self, a: Any, b: Any) -> bool:
        bounds: dict[str, Any] = {"rtol": self.tolerance, "atol": self.tolerance, "equal_nan": True}
        return np.shape(a) == np.shape(b) and np.allclose(a, b, **bounds)

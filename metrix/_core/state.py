"""One metric's state."""

import dataclasses
from typing import Any

import jax

from metrix import accumulators
from metrix.accumulators import Count
from metrix.inputs._causes import Cause


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """`totals` is the metric's own pytree of accumulators, and `tally` counts the good rows and
    then those set aside for each `Cause`. `kind` describes the metric, so that states of different
    metrics never merge.
    """

    totals: Any
    tally: Count
    kind: str = dataclasses.field(metadata={"static": True})

    def merge(self, other: "State") -> "State":
        merged: State = accumulators.merge(self, other)
        return merged

    @property
    def has_rows(self) -> bool:
        return bool(self.tally.value[0])

    @property
    def set_aside(self) -> dict[Cause, int]:
        counts = zip(Cause, self.tally.value[1:].tolist(), strict=True)
        return {cause: int(count) for cause, count in counts if count}

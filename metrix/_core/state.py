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
    """`totals` is the metric's own pytree of accumulators. `tally` counts the good rows, then
    those set aside for each `Cause`, then all that `all_reduce` took from every process. `kind`
    describes the metric, so that states of different metrics never merge.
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
        counts = zip(Cause, self.tally.value[1:-1].tolist(), strict=True)
        return {cause: int(count) for cause, count in counts if count}

    def covers_all_processes(self) -> bool:
        if jax.process_count() == 1:
            return False
        *rows, shared = self.tally.value.tolist()
        if 0 < shared < sum(rows):
            raise ValueError(
                "this state mixes rows that all_reduce took from every process with rows of this "
                "process alone, which sync could not tell apart; pass each to merge_state by itself"
            )
        return bool(shared)

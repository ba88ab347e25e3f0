"""Sorts detections by class and score on the host, without a pass for each key that breaks ties."""

from collections.abc import Callable, Sequence

import numpy as np

from metrix._util.typing import HostArray


def best_first(
    groups: HostArray, scores: HostArray, tie_breakers: Callable[[HostArray], Sequence[HostArray]]
) -> HostArray:
    """The order by rising group, and within one by falling score.

    Args:
        groups: whole numbers below 2**31.
        scores: float32.
        tie_breakers: from the places of some tied detections, further keys by which they rise.
    """
    bits = scores.view(np.int32).astype(np.int64)
    keys = (groups.astype(np.int64) << 32) - np.where(bits < 0, -(2**31) - bits, bits)
    order: HostArray = keys.argsort()
    keys = keys[order]
    is_tied = np.zeros(len(keys) + 1, bool)
    is_tied[1:-1] = keys[1:] == keys[:-1]
    if len(ties := np.flatnonzero(is_tied[1:] | is_tied[:-1])):
        tied = order[ties]
        order[ties] = tied[np.lexsort([*tie_breakers(tied)[::-1], keys[ties]])]
    return order

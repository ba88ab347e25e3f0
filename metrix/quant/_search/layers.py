"""The search for the few layers that must stay in float."""

import bisect
import heapq
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

from metrix.quant._layers import Ranges


def without(ranges: Ranges, layers: Collection[str]) -> Ranges:
    """The ranges that leave these layers in float. Those of tensors that are no layer stay."""
    return {name: each for name, each in ranges.items() if name not in layers}


def fewest(
    ranked: Iterable[str], harm: Callable[[frozenset[str]], float], limit: float
) -> frozenset[str]:
    """Find few of the `ranked` layers that bring the `harm` within `limit` if they are in float.

    `ranked` has the most harmful first, and is read only as far as needed. If the limit can't be
    met, this gives the choice with the least harm. `harm` should remember its answers.
    """
    supply, order, tried = iter(ranked), list[str](), [0]

    def harm_of_first(count: int) -> float:
        return harm(frozenset(order[:count]))

    while harm_of_first(len(order)) > limit:
        order += islice(supply, len(order) or 1)
        if len(order) == tried[-1]:
            return frozenset(order[: min(tried, key=harm_of_first)])
        tried.append(len(order))
    too_few = [-1, *tried][-2]
    enough = bisect.bisect_left(
        range(len(order)), True, too_few + 1, key=lambda count: harm_of_first(count) <= limit
    )
    # A layer can disturb the outputs much and a metric little, so each is tried quantized again.
    chosen = frozenset(order[:enough])
    for name in reversed(order[:enough]):
        if harm(chosen - {name}) <= limit:
            chosen -= {name}
    return chosen


def worst_first(names: list[str], severity: Callable[[list[str]], float]) -> Iterator[str]:
    """The layers by the harm that each does alone, without trying them all.

    A group does about as much harm as its members together, so the worst group is halved until it
    is one layer.
    """
    groups = [(0.0, names)]
    while groups:
        _, group = heapq.heappop(groups)
        if len(group) == 1:
            yield group[0]
            continue
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            heapq.heappush(groups, (-severity(half), half))

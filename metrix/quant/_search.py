"""Finds few layers to return to float, in few passes over the data."""

from collections.abc import Callable, Sequence


def fewest(
    ranked: Sequence[str], drop: Callable[[frozenset[str]], float], max_drop: float
) -> frozenset[str]:
    """Layers whose `drop` in float is within `max_drop`, and of which none could be spared alone.

    `ranked` has the most harmful first. One layer always stays in int8. If the budget can't be met,
    this gives the choice with the least drop. `drop` should remember its answers.
    """

    def drop_of_first(count: int) -> float:
        return drop(frozenset(ranked[:count]))

    tried = [0]
    while drop_of_first(tried[-1]) > max_drop:
        if tried[-1] == len(ranked) - 1:
            return frozenset(ranked[: min(tried, key=drop_of_first)])
        tried.append(min(max(2 * tried[-1], 1), len(ranked) - 1))
    too_few, enough = [-1, *tried][-2:]
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (
            (middle, enough) if drop_of_first(middle) > max_drop else (too_few, middle)
        )

    # A layer can disturb the outputs much, and the metric little.
    chosen = frozenset(ranked[:enough])
    for name in reversed(ranked[:enough]):
        if drop(chosen - {name}) <= max_drop:
            chosen -= {name}
    return chosen

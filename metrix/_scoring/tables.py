"""The cells of a report, which the terminal and the page both show."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from metrix._scoring.verdict import Difference
from metrix._util.text import number

HEADINGS = ("metric", "baseline", "candidate", "delta", "95% interval", "p", "lost", "won")
_MOST_VALUES = 20  # A metric with more values than this gets one row, which says so.


class Fact(NamedTuple):
    """A figure that is not a metric, such as the candidate's speed."""

    name: str
    value: str
    detail: str


def rows(metrics: Mapping[str, Difference]) -> Iterator[tuple[list[str], Difference | None]]:
    """The cells under `HEADINGS` for each value, with its difference if that is a single number."""
    for name, each in metrics.items():
        if np.size(each.delta) > _MOST_VALUES:
            yield [name, *[f"{np.size(each.delta):,} values"] * 2, *[""] * 5], None
            continue
        for at in np.ndindex(np.shape(each.delta)):
            fields = each.baseline, each.candidate, each.delta, *each.interval, each.p_value
            baseline, candidate, delta, low, high, p = (float(np.asarray(f)[at]) for f in fields)
            # A difference and its interval share one notation, so that they are easy to compare.
            scale = max(abs(delta), abs(low), abs(high))
            change, least, most = (number(each, "+", scale) for each in (delta, low, high))
            cells = [
                name + (str(list(at)) if at else ""),
                number(baseline),
                number(candidate),
                change,
                f"[{least}, {most}]",
                "<0.001" if p < 0.001 else f"{p:.3f}",
                *("" if count is None else f"{count:,}" for count in (each.lost, each.won)),
            ]
            yield cells, None if at else each

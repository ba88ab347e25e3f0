"""The cells of a report, which the terminal and the page both show."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from metrix._statistics.verdict import Difference
from metrix._util.text import interval, number

HEADINGS = ("metric", "baseline", "candidate", "delta", "95% interval", "p", "lost", "won")
FIGURE_TITLES = {
    "agreement": ("top-1 agreement", "of answers are the same"),
    "kl_divergence": ("KL divergence", "nats, on average"),
    "cosine": ("cosine", "of the outputs, on average"),
}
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
        names = each._entry_names
        for at in np.ndindex(np.shape(each.delta)):
            fields = each.baseline, each.candidate, each.delta, *each.interval, each.p_value
            baseline, candidate, delta, low, high, p = (float(np.asarray(f)[at]) for f in fields)
            # A difference and its interval share one notation, so that they are easy to compare.
            scale = max(abs(delta), abs(low), abs(high))
            place = f"[{names[at[0]]}]" if np.shape(each.delta) == (len(names),) else str(list(at))
            cells = [
                name + (place if at else ""),
                number(baseline),
                number(candidate),
                number(delta, "+", scale),
                interval((low, high), "+", scale),
                "<0.001" if p < 0.001 else f"{p:.3f}",
                *("" if count is None else f"{count:,}" for count in (each.lost, each.won)),
            ]
            yield cells, None if at else each


def figure(name: str, value: float) -> str:
    """One of the figures in `FIGURE_TITLES`. Only equal outputs read as perfect."""
    if name == "kl_divergence":
        return f"{value:.3g}"
    value = min(value, 0.9999) if value < 1 else value
    return f"{value:.2%}" if name == "agreement" else f"{value:.4f}"


def ratio(value: float, above: str, below: str, level: str) -> str:
    factor = max(value, 1 / value)
    return level if factor < 1.005 else f"{factor:.2f}x {above if value > 1 else below}"


def size(count: float | None) -> str:
    if count is None:
        return "unknown"
    unit = min((len(str(count := round(count))) - 1) // 3, 3)
    return f"{count / 1000**unit:.4g} {('B', 'kB', 'MB', 'GB')[unit]}"

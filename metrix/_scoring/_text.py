"""A report in words and figures, for the terminal and for the page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from metrix._scoring._format import number, rate
from metrix._scoring._verdict import Difference, Verdict
from metrix._util.text import printable

if TYPE_CHECKING:
    from metrix._scoring._report import Report

HEADINGS = ("metric", "baseline", "candidate", "delta", "95% interval", "p", "lost", "won")
_MOST_VALUES = 20  # A metric with more values than this gets one row, which says so.


class Fact(NamedTuple):
    name: str
    value: str
    detail: str


def report(report: "Report", verdict: Verdict | None) -> str:
    lines = [f"{report.num_examples:,} examples"]
    if report.metrics:
        lines += ["", *table([HEADINGS, *(cells for cells, _ in rows(report.metrics))])]
    lines += ["", *(f"{name:<16} {value} ({detail})" for name, value, detail in facts(report))]
    if closing := [*report.notes, *([f"{verdict}: {verdict.reason}"] if verdict else [])]:
        lines += ["", *closing]
    return "\n".join(map(printable, lines))


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned lines. Columns that hold nothing under the first row are left out."""
    columns = [list(map(printable, each)) for each in zip(*rows, strict=True) if any(each[1:])]
    padded = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def rows(metrics: Mapping[str, Difference]) -> Iterator[tuple[list[str], Difference | None]]:
    """The cells under `HEADINGS` for each value, with its difference if that is a single number."""
    for name, each in metrics.items():
        if np.size(each.delta) > _MOST_VALUES:
            yield [name, *[f"{np.size(each.delta):,} values"] * 2, *[""] * 5], None
            continue
        for at in np.ndindex(np.shape(each.delta)):
            fields = each.baseline, each.candidate, each.delta, *each.interval, each.p_value
            baseline, candidate, delta, low, high, p = (float(np.asarray(f)[at]) for f in fields)
            # One notation for a difference and its interval, so that they can be read together.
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


def facts(report: "Report") -> Iterator[Fact]:
    if report.agreement is not None:
        yield Fact("top-1 agreement", _percent(report.agreement), "of answers are the same")
    if report.kl_divergence is not None:
        yield Fact("KL divergence", f"{report.kl_divergence:.3g}", "nats, on average")
    if report.snr_db is not None:
        detail = "the outputs are equal" if report.snr_db == math.inf else "of the outputs"
        snr_db = report.snr_db
        if report.logit_snr_db is not None and snr_db != math.inf:
            detail = f"of logits less each row's mean; {snr_db:.1f} dB of the raw outputs"
            snr_db = report.logit_snr_db
        yield Fact("signal to noise", f"{snr_db:.1f} dB", detail)
    before, after = report.weight_bytes
    if before and after:
        change = _ratio(before / after, "smaller", "larger", "the same size")
        yield Fact("weights", change, f"{_size(before)} to {_size(after)}")
    if math.isfinite(report.speedup):
        change = _ratio(report.speedup, "faster", "slower", "the same")
        change = change if report.speedup_is_significant else "no clear difference"
        rates = " to ".join(map(rate, report.examples_per_second))
        yield Fact("candidate speed", change, f"{rates} examples/s")
    warm_up = report.warm_up_seconds
    yield Fact("warm-up", f"{warm_up.candidate:.2f} s", f"baseline {warm_up.baseline:.2f} s")


def _percent(share: float) -> str:
    return f"{min(share, 0.9999) if share < 1 else share:.2%}"


def _ratio(ratio: float, above: str, below: str, level: str) -> str:
    factor = max(ratio, 1 / ratio)
    return level if factor < 1.005 else f"{factor:.2f}x {above if ratio > 1 else below}"


def _size(count: int) -> str:
    unit = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**unit:.4g} {('B', 'kB', 'MB', 'GB')[unit]}"
